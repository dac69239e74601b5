"""Writing a patched model as files that `transformers` and `peft` load by themselves."""

import copy
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from peft import PeftModel

from isri.engine.adapters import applied, untie_if_apart
from isri.engine.anatomy import dense, structural_copy
from isri.engine.loading import Source, portable_name, with_rows_from
from isri.engine.model import Model
from isri.engine.pair import Pair
from isri.engine.placement import Placement
from isri.engine.room import stored_bits
from isri.errors import InputError
from isri.training.lora import Lora

# Settings that change what a block computes. One checkpoint has room for only one value of each.
_SHARED = ("rope_parameters", "sliding_window", "rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon", "layer_types")


def unquantised(model: Model) -> Model:
    """The model as its files hold it, on the CPU, if it was quantised on loading; that loss is not to be exported."""
    source = model.source
    if not stored_bits(model.weights.config) or source is None or stored_bits(source.config):
        return model
    return replace(Model.load(source, dtype=model.weights.dtype, device="cpu"), tokenizer=model.tokenizer)


def merged(lora: Lora, finetuned: Model) -> Any:
    """The finetuned model's network with the LoRA in it."""
    if (whole := unquantised(finetuned)) is finetuned:
        return lora.merged().weights.plain
    with tempfile.TemporaryDirectory() as scratch:
        lora.save(Path(scratch))
        return applied(PeftModel.from_pretrained(structural_copy(whole.weights.plain), scratch))


def stitched(pair: Pair, layer: int) -> Any:
    """The pretrained model up to and including a block, and the finetuned one after it: the whole-residual patch."""
    donor, recipient = unquantised(pair.pretrained).weights, unquantised(pair.finetuned).weights
    for key in _SHARED:
        if (first := getattr(donor.config, key, None)) != (second := getattr(recipient.config, key, None)):
            raise InputError(f"The models cannot be stitched: they differ in {key}, {first} against {second}.")
    model = dense(recipient.plain, "cpu")
    lower = with_rows_from(donor.plain, model)
    for path in (*recipient.anatomy.embeddings, *(f"{recipient.anatomy.blocks}.{n}" for n in range(layer + 1))):
        part = dense(lower.get_submodule(path), "cpu").to(recipient.dtype)
        if path in recipient.anatomy.embeddings:  # the pretrained table may have more rows of padding
            part.weight.data = part.weight.data[: len(model.get_submodule(path).weight)]
        model.set_submodule(path, part)
    untie_if_apart(model)
    return model


def save_checkpoint(network: Any, tokenizer: Any, folder: Path) -> None:
    dense(network, "cpu").save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def placement_like(model: Model, adapter: bool) -> Placement:
    """Where a model that was saved from this one is measured. An adapter keeps the base that it was trained on."""
    weights, bits = model.weights, stored_bits(model.weights.config) if adapter else None
    return Placement(
        weights.dtype, None if weights.spread else weights.device, "auto" if weights.spread else None, bits
    )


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
