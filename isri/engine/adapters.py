"""PEFT adapters applied to a model without touching, and with little copying of, the weights that they build on."""

import logging
import re
from typing import Any

import torch
from safetensors import safe_open

from isri.engine.layers import Quantised, attach
from isri.errors import InputError

# PEFT imports bitsandbytes wherever it is installed, which then asks for a kernel that isri would not use.
logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)

# Merged layers run faster, and are private copies. Past this share of the model, the base is shared instead.
LARGEST_MERGED_SHARE = 1 / 6


def too_many_to_merge(changed: int, parameters: int) -> bool:
    return changed > LARGEST_MERGED_SHARE * parameters


def _low_rank(layer: Any) -> list[tuple[torch.Tensor, torch.Tensor, float]] | None:
    """The factors of each active adapter, if the layer is no more than a LoRA on a matrix."""
    names = [name for name in layer.active_adapters if name in getattr(layer, "lora_A", ())]
    if not names or layer.merged or any(name in layer.lora_variant or layer.lora_bias[name] for name in names):
        return None
    downs, ups = ([factors[name].weight.detach() for name in names] for factors in (layer.lora_A, layer.lora_B))
    factors = zip(downs, ups, (layer.scaling[name] for name in names), strict=True)
    return [(down.clone(), up.clone(), scale) for down, up, scale in factors] if downs[0].ndim == 2 else None


def _merge(layer: Any) -> None:
    base = layer.get_base_layer()
    if isinstance(base, Quantised):
        raise InputError("Only a plain LoRA can be applied to quantised weights; load the model without quantising.")
    dtype = base.weight.dtype
    for name, weight in list(base.named_parameters(recurse=False)):
        setattr(base, name, torch.nn.Parameter(weight.detach().clone(), requires_grad=False))
    updates = dict(base.named_buffers())
    layer.double().merge()  # see `folded` for why in float64
    layer.float().to(dtype)
    base._buffers.update(updates)


def applied(wrapped: Any) -> Any:
    """The `transformers` model that a PEFT model, itself a structural copy, stands for."""
    from peft.tuners.tuners_utils import BaseTunerLayer

    layers = [layer for layer in wrapped.modules() if isinstance(layer, BaseTunerLayer)]
    changed = sum(layer.get_base_layer().weight.numel() for layer in layers)
    many = too_many_to_merge(changed, sum(weight.numel() for weight in wrapped.parameters()))
    head = wrapped.get_base_model().get_output_embeddings()
    for layer in layers:
        base = layer.get_base_layer()
        if layer is not head and (many or isinstance(base, Quantised)) and (factors := _low_rank(layer)):
            for update in factors:
                attach(base, *update)
        else:
            _merge(layer)
    model = wrapped.unload()
    vars(model).pop("peft_config", None)
    untie_if_apart(model)
    return model


def untie_if_apart(model: Any) -> None:
    """Record that the embedding and unembedding are no longer one matrix, or saving would lose one of them."""
    if model.get_input_embeddings().weight.data_ptr() != model.get_output_embeddings().weight.data_ptr():
        model.config.tie_word_embeddings = False
        model.all_tied_weights_keys = {}


def whole_weights(adapter_file: str) -> dict[str, list[int]]:
    """The shape of each tensor of an adapter, by the name that it would have in the model."""
    with safe_open(adapter_file, "pt") as file:
        keys = file.keys()
        return {re.sub(r"^base_model\.model\.|\.base_layer", "", key): file.get_slice(key).get_shape() for key in keys}


def make_room(model: Any, adapter_file: str) -> None:
    """Some adapters carry whole weights, which PEFT writes in place. Those get their own storage, at that size."""
    shapes = whole_weights(adapter_file)
    for name, weight in list(model.named_parameters(remove_duplicate=False)):
        if name in shapes and weight is model.get_input_embeddings().weight and shapes[name][0] != len(weight):
            model.resize_token_embeddings(shapes[name][0], mean_resizing=False)
    for name, weight in model.named_parameters(remove_duplicate=False):
        if name in shapes:
            weight.data = weight.data.clone()
