"""`Model`: an immutable view of shared weights under a tuple of interventions."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import Tensor

from isri.engine.generation import Decoding, written
from isri.engine.journal import Journal, digest
from isri.engine.loading import Source
from isri.engine.packing import Ids, Request
from isri.engine.placement import Placement
from isri.engine.room import check_room
from isri.engine.scoring import activations
from isri.engine.sites import HOOKS, Intervention, Restore, Site
from isri.engine.text import Prompt, check_length, encode
from isri.engine.weights import Weights
from isri.errors import InputError

if TYPE_CHECKING:
    from isri.engine.pair import Pair


def check_layer(layer: int, layers: int) -> None:
    if not 0 <= layer < layers:
        raise InputError(f"Layer {layer} is out of range: the model has layers 0 to {layers - 1}.")


def stop_ids(model: Any, tokenizer: Any) -> frozenset[int]:
    """The tokens that end an answer, by the tokenizer and by the model's generation settings."""
    configured = model.generation_config.eos_token_id
    listed = configured if isinstance(configured, list) else [configured]
    return frozenset(token for token in (*listed, tokenizer.eos_token_id) if token is not None)


class Steers(Protocol):
    def edits(self, model: Model, positions: str | Collection[int] | None = None) -> Sequence[Intervention]: ...


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A language model, plain, patched or steered. Whatever takes a model takes any of them."""

    weights: Weights
    tokenizer: Any
    stop_ids: frozenset[int]
    context: int
    interventions: tuple[Intervention | Restore, ...] = ()
    source: Source | None = None  # where the weights came from
    origin: tuple[Pair, Any] | None = None  # the pair and patch that this model is, if it is nothing more
    journal: Journal = field(default_factory=Journal)  # where finished parts of work on this model are kept

    @classmethod
    def load(
        cls,
        model: Any,
        *,
        tokenizer: Any = None,
        dtype: Any = None,
        device: Any = None,
        device_map: Any = None,
        bits: int | None = None,
    ) -> Model:
        """Load a hub name, a folder or a PEFT adapter, or take a loaded `transformers` model or TransformerBridge."""
        source = model if isinstance(model, Source) else Source.find(model, tokenizer)
        tokenizer, placement = source.tokenizer(), Placement(dtype, device, device_map, bits)
        check_room(source.name, source.loads, placement)
        return replace(cls.of(source.load(placement), tokenizer, source.name), source=source)

    @classmethod
    def of(cls, model: Any, tokenizer: Any, name: str, *, trainable: bool = False) -> Model:
        weights = Weights(model, name, trainable=trainable)
        return cls(weights, tokenizer, stop_ids(model, tokenizer), model.config.max_position_embeddings)

    @property
    def name(self) -> str:
        kinds = {"steered" if edit.donor is None else "patched" for edit in self.interventions}
        return self.weights.shown + (f" ({', '.join(sorted(kinds))})" if kinds else "")

    @property
    def layers(self) -> int:
        return self.weights.config.num_hidden_layers

    @property
    def width(self) -> int:
        return self.weights.config.hidden_size

    @property
    def output(self) -> tuple[Model, Site]:
        """The point that is unembedded: the last block's residual."""
        return self, Site(self.layers - 1)

    @property
    def token_budget(self) -> int:
        """Tokens per pack: on CPU what keeps activations in the cache, on a GPU what keeps it busy."""
        return int((640 if self.weights.device.type == "cpu" else 8192) * self.weights.room)

    @property
    def identity(self) -> str:
        """A hash of all that decides this model's outputs: weights, settings, precision and interventions."""
        weights = self.weights
        settings = weights.config.to_json_string(), weights.precision, weights.device.type, sorted(self.stop_ids)
        return digest(weights.checksum, settings, self.interventions)

    def __repr__(self) -> str:
        return f"Model({self.name!r}, {self.layers} layers, {self.weights.dtype}, {self.weights.device})"

    def edited(self, *interventions: Intervention | Restore) -> Model:
        """This model with more interventions. Those at one site apply in order."""
        for edit in interventions:
            check_layer(edit.site.layer, self.layers)
            if edit.site.hook not in HOOKS:
                raise InputError(f"No activation passes {edit.site}; the sites of a block are {', '.join(HOOKS)}.")
        return replace(self, interventions=self.interventions + interventions, origin=None)

    def steered(self, steering: Steers, *more: Steers, positions: str | Collection[int] | None = None) -> Model:
        """This model under what the functions of `isri.steering` return, by default at the positions of each."""
        for each in (steering, *more):
            if not hasattr(each, "edits"):
                hint = "wrap a tensor with isri.steering.vector(tensor, layer), and apply a patch with pair.patched"
                raise InputError(f"A {type(each).__name__} does not steer; {hint}.")
        return self.edited(*(edit for each in (steering, *more) for edit in each.edits(self, positions)))

    def check_length(self, prompt: int, answer: int) -> None:
        check_length(prompt, answer, self.context)

    def check_reach(self, longest: int) -> None:
        """Refuse an edit that would never fire in inputs of at most this many tokens."""
        for edit in self.interventions:
            if not isinstance(edit, Restore) and isinstance(edit.positions, tuple) and min(edit.positions) >= longest:
                start = min(edit.positions)
                raise InputError(f"The edit at {edit.site} starts at position {start}, past the end of every input.")

    def encode(self, prompts: Sequence[Prompt], *, chat: bool | None = False, today: bool = False) -> list[list[int]]:
        """With `chat=None`, in the chat template if there is one."""
        chat = bool(self.tokenizer.chat_template) if chat is None else chat
        return encode(self.tokenizer, prompts, chat=chat, today=today)

    def text(self, ids: Ids) -> str:
        return self.tokenizer.decode(list(ids), skip_special_tokens=True)

    def logits(self, ids: Tensor) -> Tensor:
        """[batch, pos, vocab] logits of [batch, pos] token ids. Each row counts as a prompt."""
        if ids.ndim != 2 or ids.is_floating_point() or not ids.numel():
            raise InputError(f"Expected a [batch, pos] tensor of token ids, not {ids.dtype} {list(ids.shape)}.")
        if ids.min() < 0 or ids.max() >= self.weights.vocabulary:
            raise InputError(f"Token ids must lie between 0 and {self.weights.vocabulary - 1}.")
        self.check_reach(ids.shape[1])
        [rows] = activations([self.output], ids.tolist())
        with torch.no_grad():
            return self.weights.unembed(torch.cat(rows)).unflatten(0, ids.shape)

    def complete(self, prompts: Sequence[Ids | Request], decoding: Decoding, label: str | None = None) -> list[str]:
        """The new text after each row of ids."""
        rows = written(self, prompts, decoding, label)
        texts = {tuple(ids): self.text(ids) for ids in set(rows)}
        return [texts[tuple(ids)] for ids in rows]

    def generate(
        self,
        prompts: Sequence[Prompt],
        max_new_tokens: int = 64,
        *,
        temperature: float | None = None,
        chat: bool = False,
        seed: int = 0,
    ) -> list[str]:
        """The new text after each prompt: greedy unless given a temperature, in the chat template with `chat`."""
        decoding = Decoding(max_new_tokens, temperature or 0.0, seed)
        encoded = self.encode([prompts] if isinstance(prompts, str) else prompts, chat=chat, today=True)
        self.check_reach(max(map(len, encoded), default=self.context) + max_new_tokens - 1)
        return self.complete(encoded, decoding)

    def lens(self) -> Any:
        """A new TransformerBridge over the same weights, with this model's interventions live."""
        from isri.engine.lens import bridge_of

        return bridge_of(self)
