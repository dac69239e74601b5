"""Where a model's parts are, from TransformerLens' architecture adapters, and copies of that structure."""

import copy
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from isri.engine import sites
from isri.engine.layers import Quantised, folded, is_bitsandbytes
from isri.errors import InputError

# Packing is only right where tokens meet in softmax attention and nowhere else, so each family is tested, then listed.
FAMILIES = ("llama", "mistral", "gemma2", "qwen2", "qwen3", "gpt2", "gpt_neox", "nemotron")
_LOADING_MARKS = (
    "hf_quantizer",
    "hf_device_map",
    "is_quantized",
    "quantization_method",
    "is_loaded_in_4bit",
    "is_loaded_in_8bit",
)


def check_family(config: Any, name: str) -> None:
    if config.model_type not in FAMILIES:
        raise InputError(f"{name} is a {config.model_type!r} model; isri runs {', '.join(FAMILIES)}.")


@dataclass(frozen=True)
class Anatomy:
    """Module paths in a `transformers` model."""

    embeddings: list[str]
    blocks: str
    outputs: dict[str, str]  # from a hook name to the module, within a block, whose output it is
    projections: dict[str, str]  # from "attn.q", "mlp.in" and so on to the module within a block

    @classmethod
    def of(cls, model: Any) -> Anatomy:
        from transformer_lens.factories.architecture_adapter_factory import ArchitectureAdapterFactory
        from transformer_lens.model_bridge.sources import build_bridge_config_from_hf

        config = build_bridge_config_from_hf(model.config, type(model).__name__, "isri", model.dtype)
        mapping = ArchitectureAdapterFactory.select_architecture_adapter(config).component_mapping
        block = mapping["blocks"]
        parts = block.submodules
        outputs = {hook: parts[block.hook_aliases[hook].split(".")[0]].name for hook in (sites.ATTENTION, sites.MLP)}
        outputs |= {hook: parts[hook.split(".")[0]].name for hook in sites.NORMS}
        present = dict(model.get_submodule(block.name)[0].named_modules())
        projections = {
            f"{part}.{role}": path
            for part in ("attn", "mlp")
            for role, inner in parts[part].submodules.items()
            if hasattr(present.get(path := f"{parts[part].name}.{inner.name}"), "weight") and "norm" not in role
        }
        embeddings = [mapping[name].name for name in ("embed", "pos_embed") if name in mapping]
        return cls(embeddings, block.name, outputs, projections)


def head_matrices(projection: Any, heads: int) -> Tensor:
    """An attention output projection as [head, d_head, d_model]."""
    weight = projection.weight if isinstance(projection, Conv1D) else projection.weight.T
    return weight.unflatten(0, (heads, -1))


def structural_copy(model: Any, *, trainable: bool = False) -> Any:
    """New modules and frozen parameters over the same storage, without the original's hooks.

    Moving, converting or rigging the copy leaves the original as it was. With `trainable`, parameters that
    require gradients stay the same objects, so an optimiser of the original trains the copy too.
    """
    memo: dict[int, Any] = {id(buffer): buffer for buffer in model.buffers()}
    for parameter in model.parameters():
        shared = trainable and parameter.requires_grad
        memo[id(parameter)] = parameter if shared else nn.Parameter(parameter.detach(), requires_grad=False)
    for module in model.modules():
        if is_bitsandbytes(module):
            memo[id(module)] = Quantised(module, model.get_output_embeddings().weight.dtype)
        for name, value in vars(module).items():
            if "_hooks" in name and isinstance(value, dict):
                memo[id(value)] = OrderedDict()
    copied = copy.deepcopy(model, memo).eval()
    for module in copied.modules():  # marks that would make transformers and PEFT look for bitsandbytes' own layers
        for name in _LOADING_MARKS:
            vars(module).pop(name, None)
    return copied


def dense(model: Any, device: Any = None) -> Any:
    """A structural copy, of a model or a part, that `transformers` can run and save: all its layers are ordinary."""
    model = structural_copy(model)
    for path, module in list(model.named_modules()):
        if (layer := folded(module)) is not module:
            model.set_submodule(path, layer.to(device))
    if hasattr(model, "config"):
        vars(model.config).pop("quantization_config", None)
    return model.to(device)


def unbridged(bridge: Any) -> Any:
    """A plain `transformers` model over the weights of a TransformerBridge, which wraps and renames its modules."""
    if bridge.compatibility_mode:
        raise InputError("This TransformerBridge is in compatibility mode, which rewrites weights; pass one without.")
    if any(point.fwd_hooks for point in bridge.hook_dict.values()):
        raise InputError("This TransformerBridge has hooks attached, which isri would not run; remove them first.")
    wrapped = bridge.original_model
    with torch.device("meta"):
        plain = type(wrapped)(copy.deepcopy(wrapped.config))
    found: dict[int, Any] = {}
    for path, module in plain.named_modules():
        own = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
        for name, _ in own:
            source = wrapped
            for step in path.split("."):
                source = getattr(getattr(source, "original_component", source), step)
            value = getattr(getattr(source, "original_component", source), name)
            setattr(module, name, found.setdefault(value.data_ptr(), value))
    return plain
