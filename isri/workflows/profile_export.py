"""A tenant's corrections, written into its adapter."""

from collections.abc import Sequence
from pathlib import Path

from isri.engine.generation import Decoding, written
from isri.engine.model import Model
from isri.engine.packing import Ids, Request
from isri.engine.scoring import divergences
from isri.engine.text import encode_turns
from isri.errors import ExportError, InputError
from isri.files import filling, output_folder
from isri.governance.composition import summed
from isri.governance.corrections import held_out, usable_cases
from isri.governance.gate import Check, Gate, helps, recorded
from isri.governance.keys import checked_name
from isri.governance.records import Listing
from isri.governance.serving import Profiles, described
from isri.governance.state import TENANT
from isri.probing import statistics
from isri.probing.conversations import Conversations
from isri.training.adapters import adapter_source, reloaded, save_adapter
from isri.training.finetuning import imitate

_BLOCKS_BELOW, _ANSWER_TOKENS = 3, 32
_MOST_LEAK = 0.25  # in others' domains: the adapter's KL, as a share of what the vectors would cause there


def _own_answers(model: Model, prompts: Sequence[Ids]) -> list[Request]:
    answers = written(model, prompts, Decoding(_ANSWER_TOKENS))
    return [Request(prompt, [[*ids, min(model.stop_ids)]]) for prompt, ids in zip(prompts, answers, strict=True)]


def _spares(model: Model, saved: Model, steered: Model, requests: list[Request]) -> Check:
    exported, unchecked = map(statistics.mean, divergences(model, [saved, steered], requests))
    result = f"KL {exported:.4f}, where the vectors would cause {unchecked.value:.4f}"
    return Check("others' domains", result, exported.value <= _MOST_LEAK * unchecked.value, exported)


def export_profile(
    profiles: Profiles, tenant: str, out: str | Path, *, steps: int = 200, data: str | Path | None = None, seed: int = 0
) -> Listing:
    """Distil the tenant's own live corrections into its adapter, or into a new one, which has to pass the gate too.

    Weights cannot be withheld from a request. So the adapter is taught to change nothing in others' domains.
    """
    tenant, model, log = checked_name(tenant), profiles.model, profiles.store.log
    profiles.store.check_signer(tenant)
    adapter_source(model)
    used = profiles.composed([(tenant, None)])[0].versions
    if not (own := [each for each in used if each.scope == TENANT]):
        raise InputError(f"{tenant} has no live correction of its own on {model.name}.")
    with log.reading() as state:
        closed = [text for entry in state.domains.values() if entry["owner"] != tenant for text in entry["examples"]]
        gate = Gate(state.policy, data)
    folder, (vectors, _) = output_folder(out, empty=True), summed(own, profiles.vectors)
    judged = [held_out(profiles, each) for each in own]
    fitted = [
        usable_cases(profiles, tenant, v.entry["name"])[0].without(c.digests())
        for v, c in zip(own, judged, strict=True)
    ]
    chat = Conversations.built_in().fitting(seed).requests(model.tokenizer, model.context)
    steered, asked = profiles.under(vectors), encode_turns(model.tokenizer, closed)
    lessons = [(steered, [request for cases in fitted for request in cases.quiz(model).requests]), (steered, chat)]
    lessons += [(model, _own_answers(model, asked[::2]))] if closed else []
    lora = imitate(model, lessons, range(max(0, min(vectors) - _BLOCKS_BELOW), max(vectors) + 1), steps, seed)
    with filling(folder) as scratch:
        save_adapter(lora, model, scratch)
        saved = reloaded(scratch, model, adapter=True)
        checks = [helps(cases, model, saved) for cases in judged]
        checks += gate.categories([held_out(profiles, each) for each in used if each not in own], [model], saved)
        checks += gate.capability(model, saved)
        checks += [_spares(model, saved, steered, _own_answers(model, asked[1::2]))] if closed else []
        if (record := recorded(checks))["failures"]:
            raise ExportError(f"The adapter fails the gate ({'; '.join(record['failures'])}), so it was not kept.")
        about = described(saved) | {"name": str(folder)}
        log.append(tenant, "export", versions=[[each.correction, each.number] for each in own], model=about, **record)
    return Listing("checks", record["checks"], ("check", "result", "passed"), f"Wrote the adapter {folder}.")
