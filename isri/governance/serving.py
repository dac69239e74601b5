"""`Profiles`: a store's corrections on one model, composed for each request."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from isri.engine.generation import Decoding
from isri.engine.journal import digest
from isri.engine.mixing import AddByVariant
from isri.engine.model import Model
from isri.engine.packing import Request
from isri.engine.sites import Site
from isri.engine.text import Prompt, encode_turns
from isri.errors import InputError, Refused
from isri.governance.composition import Profile, Receipt, Vectors, compose
from isri.governance.detection import Detector
from isri.governance.keys import checked_name
from isri.governance.state import State, Version
from isri.governance.store import Store, correction_name
from isri.governance.words import Domain
from isri.probing.cases import Case
from isri.steering.interventions import Steering, vector


class Payload(NamedTuple):
    """What a version is sealed with."""

    vectors: Vectors
    seen: list[str]  # the digests of the pairs that they were fitted on
    held_out: list[Case]


class Reply(NamedTuple):
    text: str
    receipt: Receipt


def described(model: Model) -> dict[str, Any]:
    """The identity covers the weights as they run, so an adapter and quantisation too, and the tokenizer."""
    tokens = sorted(model.tokenizer.get_vocab().items()), model.tokenizer.chat_template
    shape = {"layers": model.layers, "width": model.width, "dtype": model.weights.precision}
    return {"name": model.name, "identity": digest(model.weights.fingerprint, tokens)} | shape


def _checked(prompt: Any) -> Prompt:
    def is_turn(turn: Any) -> bool:
        return isinstance(turn, dict) and all(isinstance(turn.get(key), str) for key in ("role", "content"))

    if not (prompt and (isinstance(prompt, str) or (isinstance(prompt, list | tuple) and all(map(is_turn, prompt))))):
        raise InputError(
            "A prompt is some text, or a list of messages that each have a role and text as their content."
        )
    return prompt


def as_steering(vectors: Vectors) -> Steering:
    return vector(torch.stack(list(vectors.values())), list(vectors))


class Profiles:
    """Each call reads what is new in the log first, so a withdrawal holds from the next request on."""

    def __init__(self, store: Store, model: Model) -> None:
        if model.interventions:
            raise InputError("Profiles go on a model that is neither patched nor steered.")
        self.store, self.model, self.about = store, model, described(model)
        self._payloads: dict[int, Payload] = {}
        self._detector = Detector(model, {})
        self._defined: list[int] = []

    def __repr__(self) -> str:
        return f"Profiles({self.store!r}, {self.model.name!r})"

    def payload(self, version: Version) -> Payload:
        if (number := version.entry["number"]) not in self._payloads:
            found = self.store.log.unseal(version.entry)
            vectors = dict(zip(version.entry["layers"], torch.tensor(found["vectors"]), strict=True))
            self._payloads[number] = Payload(vectors, found["seen"], found["held_out"])
        return self._payloads[number]

    def vectors(self, version: Version) -> Vectors:
        return self.payload(version).vectors

    def check_fresh(self, version: Version) -> None:
        named = f"version {version.number} of {version.correction}"
        if version.model != self.about["identity"]:
            made = version.entry["model"]
            raise Refused(
                "Stale vector",
                f"{named} was made for {made['name']} ({made['identity'][:8]}), and this is "
                f"{self.model.name} ({self.about['identity'][:8]}). `isri profile refresh` extracts it again.",
            )
        if version.stale:
            raise Refused("Stale vector", f"{named} was retired by a retraining. A rollback brings it back.")

    def steering(self, correction: str, version: int | None = None) -> Steering:
        """One correction alone, to study: by default its live version or else its newest. No policy holds for it."""
        with self.store.log.reading() as state:
            found = state.version(correction := correction_name(correction), version)
            found = found if version else state.current(correction, self.about["identity"]) or found
        self.check_fresh(found)
        vectors, seen, _ = self.payload(found)
        return as_steering(vectors).for_model(self.model).noting(seen=sorted(seen))

    def domains(self, prompts: Sequence[Prompt]) -> list[dict[str, str]]:
        """For each prompt, the delegated domains that it is "inside", or for which that is "uncertain"."""
        with self.store.log.reading() as state:
            return self._domains(state, prompts)

    def _domains(self, state: State, prompts: Sequence[Prompt | None]) -> list[dict[str, str]]:
        if (defined := [entry["number"] for entry in state.domains.values()]) != self._defined:
            forms = {name: Domain(**{key: e[key] for key in Domain.model_fields}) for name, e in state.domains.items()}
            self._detector, self._defined = Detector(self.model, forms), defined
        return self._detector([_checked(prompt) if prompt else "" for prompt in prompts])

    def composed(self, requests: Sequence[tuple[str, Prompt | None]]) -> list[Profile]:
        """Each request's profile. Without a prompt, it is the tenant's outside every delegated domain."""
        with self.store.log.reading() as state:
            matches = self._domains(state, [prompt for _, prompt in requests])
            kinds = [(checked_name(t), tuple(found.items())) for (t, _), found in zip(requests, matches, strict=True)]
            known = {
                kind: compose(state, self.about["identity"], kind[0], dict(kind[1]), self.vectors)
                for kind in set(kinds)
            }
        return [known[kind] for kind in kinds]

    def receipt(self, tenant: str, prompt: Prompt) -> Receipt:
        return self.composed([(tenant, prompt)])[0].receipt

    def under(self, vectors: Vectors) -> Model:
        return self.model.steered(as_steering(vectors)) if vectors else self.model

    def model_for(self, tenant: str, prompt: Prompt | None = None) -> Model:
        """The model as it would answer this prompt or, without one, any outside the delegated domains."""
        return self.under(self.composed([(tenant, prompt)])[0].vectors)

    def mixed(self, profiles: Sequence[Profile]) -> tuple[Model, list[int]]:
        """One model for rows under all of these profiles, and the variant that each one's rows are to name."""
        distinct = {profile.versions: profile.vectors for profile in profiles}
        variants, nothing, edits = {key: n for n, key in enumerate(distinct)}, torch.zeros(self.model.width), []
        for layer in sorted({layer for vectors in distinct.values() for layer in vectors}):
            table = torch.stack([vectors.get(layer, nothing) for vectors in distinct.values()])
            edits.append(AddByVariant(Site(layer), table.to(self.model.weights.devices[layer])))
        return self.model.edited(*edits), [variants[profile.versions] for profile in profiles]

    def generate(
        self,
        requests: Sequence[tuple[str, Prompt]],
        max_new_tokens: int = 64,
        *,
        temperature: float | None = None,
        seed: int = 0,
    ) -> list[Reply]:
        """Answer (tenant, message or conversation) requests in one batch, each under its own profile."""
        if not all(isinstance(request, tuple | list) and len(request) == 2 for request in requests):
            raise InputError("Each request is a tenant and a prompt.")
        prompts = encode_turns(self.model.tokenizer, [_checked(prompt) for _, prompt in requests], today=True)
        for ids in prompts:  # before the domains are looked for, which takes as long as the prompt is
            self.model.check_length(len(ids), max_new_tokens)
        profiles = self.composed(requests)
        model, variants = self.mixed(profiles)
        rows = [Request(ids, variant=variant) for ids, variant in zip(prompts, variants, strict=True)]
        texts = model.complete(rows, Decoding(max_new_tokens, temperature or 0.0, seed))
        return [Reply(text, profile.receipt) for text, profile in zip(texts, profiles, strict=True)]
