"""Writing a patched model as files that `transformers` loads by itself."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from peft import PeftModel

from isri.engine.adapters import applied, untie_if_apart
from isri.engine.anatomy import dense, structural_copy
from isri.engine.loading import with_rows_from
from isri.engine.model import Model
from isri.engine.pair import Pair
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
