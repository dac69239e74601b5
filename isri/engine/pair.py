"""`Pair`: a pretrained model and its finetune, given the same token ids."""

import gc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, Protocol

from isri.engine.journal import Journal
from isri.engine.loading import Source, with_rows_from
from isri.engine.model import Model, check_layer
from isri.engine.placement import Placement
from isri.engine.room import Load, Loads, check_room
from isri.engine.sites import Intervention, Restore
from isri.errors import InputError

Check = Callable[[Any, int], object]  # sees the tokenizer and the context length before any weights load
_SHAPE = {
    "model_type": "architecture",
    "hidden_size": "width",
    "num_hidden_layers": "depth",
    "num_attention_heads": "number of heads",
}


class Bindable(Protocol):
    @property
    def layer(self) -> int: ...

    @property
    def models(self) -> Mapping[str, Any]:
        """The weights that it is tied to, if any."""

    def interventions(self, pair: Pair) -> Sequence[Intervention | Restore]: ...


def _check_vocabularies(pretrained: Any, finetuned: Any) -> None:
    """Ordinary tokens must have the same ids. Special tokens may have been added or renamed."""
    special = {*pretrained.added_tokens_decoder, *finetuned.added_tokens_decoder}
    before, after = ({index: token for token, index in t.get_vocab().items()} for t in (pretrained, finetuned))
    for index in sorted((before.keys() | after.keys()) - special):
        if before.get(index) != after.get(index):
            tokens = f"{before.get(index)!r} in the pretrained model and {after.get(index)!r} in the finetuned one"
            raise InputError(f"The models differ in vocabulary: token {index} is {tokens}.")


@dataclass(frozen=True)
class PairSource:
    """Two models that are known to fit together, before their weights load."""

    pretrained: Source
    finetuned: Source
    tokenizer: Any

    @classmethod
    def find(cls, pretrained: Any, finetuned: Any, tokenizer: Any = None) -> PairSource:
        first, second = Source.find(pretrained), Source.find(finetuned, tokenizer)
        for key, word in _SHAPE.items():
            if (a := getattr(first.config, key)) != (b := getattr(second.config, key)):
                raise InputError(f"The models differ in {word}: {a} in {first.name}, {b} in {second.name}.")
        tokenizer = second.tokenizer()
        try:
            own = first.tokenizer()
        except InputError:  # a loaded model, or a folder of weights alone, brings no vocabulary to compare
            own = tokenizer
        _check_vocabularies(own, tokenizer)
        return cls(first, second, tokenizer)

    @property
    def context(self) -> int:
        return min(source.config.max_position_embeddings for source in (self.pretrained, self.finetuned))

    def checked(self, check: Check | None, layer: int | None = None) -> PairSource:
        check_layer(layer or 0, self.finetuned.config.num_hidden_layers)
        if check is not None:
            check(self.tokenizer, self.context)
        return self

    def _shared(self, placement: Placement) -> bool:
        first, second = placement.sides()
        return self.finetuned.builds_on(self.pretrained) and first.target == second.target

    def loads(self, placement: Placement, blocks: int | None = None) -> list[Load]:
        first, second = placement.sides()
        return ([] if self._shared(placement) else self.pretrained.loads(first, blocks)) + self.finetuned.loads(second)

    @property
    def _adds_tokens(self) -> bool:
        return self.finetuned.vocabulary > self.pretrained.vocabulary

    def _turn(self, side: int, placement: Placement) -> list[Load]:
        if side == 0 and self.finetuned.base and self._adds_tokens:  # an adapter lends its rows only when loaded whole
            return self.loads(placement)
        sides = placement.sides()
        return self.pretrained.loads(sides[0], 1) + (self.pretrained, self.finetuned)[side].loads(sides[side])

    @property
    def turns(self) -> list[Loads]:
        """What a scan in turn holds: each model, beside the pretrained one's embeddings and first block."""
        return [partial(self._turn, side) for side in (0, 1)]

    def check_room(self, placement: Placement, blocks: int | None = None) -> None:
        both = f"{self.pretrained.name} with {self.finetuned.name}"
        check_room(both, partial(self.loads, blocks=blocks), placement, self.turns)

    def model(self, side: Source, network: Any) -> Model:
        return replace(Model.of(network, self.tokenizer, side.name), source=side)

    def donor(self, placement: Placement) -> Model:
        """The pretrained model by itself, as it would be in the pair."""
        first, second = placement.sides()
        network = self.pretrained.load(first)
        if self._adds_tokens:
            known = (self.pretrained, network) if self._shared(placement) else None
            network = with_rows_from(network, self.finetuned.load(second, None if self.finetuned.base else 1, known))
        return self.model(self.pretrained, network)

    def load(self, placement: Placement, patch: Bindable | None = None) -> Pair:
        """Given a patch, only the pretrained blocks that it needs stay in memory."""
        first, second = placement.sides()
        layers, shared = self.finetuned.config.num_hidden_layers, self._shared(placement)
        check_layer(patch.layer if patch else 0, layers)
        whole = patch is None or shared or self.pretrained.loaded is not None or self.pretrained.base is not None
        blocks = None if whole or patch is None or patch.layer + 1 == layers else patch.layer + 1
        self.check_room(placement, blocks)

        @cache
        def fingerprint() -> str:
            check_room(f"reading all of {self.pretrained.name} for its fingerprint", self.turns[0], placement)
            return self.donor(placement).weights.fingerprint

        if blocks and patch and patch.models:  # it will be asked for, and there is most room for it now
            fingerprint()
            gc.collect()
        network = self.pretrained.load(first, blocks)
        finetuned = self.finetuned.load(second, known=(self.pretrained, network) if shared else None)
        donor = self.model(self.pretrained, with_rows_from(network, finetuned))
        if blocks:
            donor.weights.stand_for(fingerprint)
        return Pair(donor, self.model(self.finetuned, finetuned))


@dataclass(frozen=True, eq=False)
class Pair:
    """Both models use the finetuned model's tokenizer and chat template."""

    pretrained: Model
    finetuned: Model

    @classmethod
    def load(
        cls,
        pretrained: Any,
        finetuned: Any,
        *,
        tokenizer: Any = None,
        dtype: Any = None,
        device: Any = None,
        device_map: Any = None,
        bits: int | None = None,
        patch: Bindable | None = None,
    ) -> Pair:
        """Load two models, each given as for `Model.load`. A mismatched pair is refused before any weights load.

        `device` may name one for each model. With `patch`, the pretrained model holds only the blocks that it needs.
        """
        placement = Placement(dtype, device, device_map, bits)
        return PairSource.find(pretrained, finetuned, tokenizer).load(placement, patch)

    def keeping(self, folder: str | Path | None) -> Pair:
        """This pair, with the finished parts of all work on it kept in a folder, and taken from there when found."""
        journal = Journal(None if folder is None else Path(folder))
        return Pair(replace(self.pretrained, journal=journal), replace(self.finetuned, journal=journal))

    def patched(self, patch: Bindable) -> Model:
        """The finetuned model under a patch."""
        model = self.finetuned.edited(*patch.interventions(self))
        return replace(model, context=min(self.pretrained.context, self.finetuned.context), origin=(self, patch))

    def restored(self, layers: Sequence[int]) -> Model:
        """The finetuned model with the pretrained weights back in some blocks."""
        return self.finetuned.edited(*(Restore(layer, self.pretrained) for layer in layers))

    def reversed(self) -> Pair:
        """The pair with its roles swapped, for patching the finetuned model's states into the pretrained one."""
        return Pair(self.finetuned, self.pretrained)
