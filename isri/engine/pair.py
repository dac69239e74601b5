"""`Pair`: a pretrained model and its finetune, given the same token ids."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from isri.engine.loading import Source, with_rows_from
from isri.engine.model import Model
from isri.engine.sites import Intervention, Restore
from isri.errors import InputError

_SHAPE = {
    "model_type": "architecture",
    "hidden_size": "width",
    "num_hidden_layers": "depth",
    "num_attention_heads": "number of heads",
}


class Bindable(Protocol):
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

    def load(self, dtype: Any = None, device: Any = None) -> Pair:
        first = self.pretrained.load(dtype, device)
        second = self.finetuned.load(dtype, device, known=(self.pretrained, first))
        donor = Model.of(with_rows_from(first, second), self.tokenizer, self.pretrained.name)
        recipient = Model.of(second, self.tokenizer, self.finetuned.name)
        return Pair(replace(donor, source=self.pretrained), replace(recipient, source=self.finetuned))


@dataclass(frozen=True, eq=False)
class Pair:
    """Both models use the finetuned model's tokenizer and chat template."""

    pretrained: Model
    finetuned: Model

    @classmethod
    def load(
        cls, pretrained: Any, finetuned: Any, *, tokenizer: Any = None, dtype: Any = None, device: Any = None
    ) -> Pair:
        """Load two models, each given as for `Model.load`. A mismatched pair is refused before any weights load."""
        return PairSource.find(pretrained, finetuned, tokenizer).load(dtype, device)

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
