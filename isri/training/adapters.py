"""Saving a LoRA as an adapter that `peft` loads by itself, and loading what was saved."""

import copy
import tempfile
from pathlib import Path

from peft import PeftModel

from isri.engine.anatomy import structural_copy
from isri.engine.loading import Source, portable_name
from isri.engine.model import Model
from isri.engine.placement import Placement
from isri.engine.room import stored_bits
from isri.errors import InputError
from isri.training.lora import Lora


def placement_like(model: Model, adapter: bool) -> Placement:
    """Where a model that was saved from this one is measured. An adapter keeps the base that it was trained on."""
    weights, bits = model.weights, stored_bits(model.weights.config) if adapter else None
    return Placement(
        weights.dtype, None if weights.spread else weights.device, "auto" if weights.spread else None, bits
    )


def reloaded(folder: str | Path, like: Model, adapter: bool) -> Model:
    return Model.load(folder, **vars(placement_like(like, adapter)))


def adapter_source(model: Model) -> Source:
    """Where the model that an exported adapter builds on can be found again."""
    if model.source is None or model.source.loaded is not None:
        raise InputError("An adapter must name its base, so the finetuned model has to be loaded by name or folder.")
    return model.source


def save_adapter(lora: Lora, finetuned: Model, folder: Path) -> None:
    """The LoRA alone or, where the finetune is itself one, a single adapter that holds both."""
    source = adapter_source(finetuned)
    finetuned.tokenizer.save_pretrained(folder)
    if source.base is None:
        lora.save(folder)
        return
    with tempfile.TemporaryDirectory() as scratch:
        lora.save(Path(scratch))
        both = PeftModel.from_pretrained(structural_copy(finetuned.weights.plain), source.name, "finetune")
        both.load_adapter(scratch, "patch")
    own = both.peft_config["finetune"]
    if own.peft_type != "LORA" or own.use_dora or own.modules_to_save or own.bias != "none":
        raise InputError(f"{source.name} is more than a plain LoRA, so it cannot share an adapter; export it merged.")
    for name, config in both.peft_config.items():  # a pattern and a list of names cannot be joined, two lists can
        adapted = (path for path, module in both.get_base_model().named_modules() if name in getattr(module, "r", ()))
        both.peft_config[name] = copy.copy(config)
        both.peft_config[name].target_modules = set(adapted)
    both.add_weighted_adapter(["patch", "finetune"], [1.0, 1.0], "default", combination_type="cat")
    both.peft_config["default"].base_model_name_or_path = portable_name(source.base.name)
    both.save_pretrained(folder, selected_adapters=["default"], save_embedding_layers=False)
