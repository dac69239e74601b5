"""Models described by name, so that any process can load them."""

from dataclasses import dataclass

from isri.engine.loading import Source, portable_name
from isri.engine.model import Model, Steers
from isri.engine.pair import Bindable, Check, PairSource
from isri.engine.placement import Placement
from isri.engine.room import stored_bits
from isri.errors import InputError


def _name(model: Model) -> str:
    if model.source is None or model.source.loaded is not None or model.source.given_tokenizer is not None:
        raise InputError(f"Other machines load {model.name} by name, so give it as a hub name or a folder.")
    return portable_name(model.source.name)


@dataclass(frozen=True)
class Recipe:
    """One model, perhaps with steering, or a pair with a patch."""

    first: str
    second: str | None
    patch: Bindable | None
    placement: Placement
    steering: Steers | None = None

    def __post_init__(self) -> None:
        if (self.second is None) != (self.patch is None):
            raise InputError("Give one model, or give PRETRAINED FINETUNED with --patch FILE or --layer N.")
        if self.steering is not None and self.second is not None:
            raise InputError("Steering goes with one model; give it without a second model or a patch.")

    @classmethod
    def of(cls, model: Model, patched: Model | None = None) -> Recipe:
        """How to load an unedited model again, or a pair's finetuned model and its patched form."""
        weights = model.weights
        placement = Placement(weights.precision, None, "auto" if weights.spread else None, stored_bits(weights.config))
        own, used = Source.find(_name(model)).tokenizer().name_or_path, model.tokenizer.name_or_path
        if portable_name(own) != portable_name(used):
            raise InputError(f"{model.name} is using the tokenizer of {used}; load it by itself for a cluster.")
        if patched is None and not model.interventions:
            return cls(_name(model), None, None, placement)
        if patched is None or patched.origin is None or patched.origin[0].finetuned is not model:
            raise InputError("On a cluster, evaluate one unpatched model, or pair.finetuned and pair.patched(patch).")
        return cls(_name(patched.origin[0].pretrained), _name(model), patched.origin[1], placement)

    @property
    def labels(self) -> list[str]:
        if self.steering is not None:
            return ["unsteered", "steered"]
        return [self.first] if self.second is None else ["finetuned", "patched"]

    def load(self, check: Check | None = None) -> dict[str, Model]:
        if self.patch is None:
            source = Source.find(self.first)
            if check is not None:
                check(source.tokenizer(), source.config.max_position_embeddings)
            model = Model.load(source, **vars(self.placement))
            return dict(zip(self.labels, [model, *(map(model.steered, filter(None, [self.steering])))], strict=True))
        pair = PairSource.find(self.first, self.second).checked(check).load(self.placement, self.patch)
        return dict(zip(self.labels, (pair.finetuned, pair.patched(self.patch)), strict=True))
