"""Linear layers that hold less than a dense matrix of their own: quantised ones, and shared ones with a LoRA beside."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers.pytorch_utils import Conv1D

from isri.engine.linear import frozen_linear


class _Codes:
    """A bitsandbytes layer's weights. Its own modules repack them on first use, in a form that passes no gradient."""

    def __init__(self, module: Any) -> None:
        if getattr(getattr(module.weight, "quant_state", None), "packing_format_for_cpu", False):
            module = copy.deepcopy(module)
        state = module.state_dict()  # which undoes any such repacking, in place and with some rounding
        self.codes, self.scales = state["weight"], state.get("SCB")
        self.state = copy.deepcopy(getattr(module.weight, "quant_state", None))
        self.transposed = getattr(module, "source_cls", None) is Conv1D

    def __deepcopy__(self, memo: Any) -> _Codes:
        return self

    def dense(self, dtype: torch.dtype) -> Tensor:
        from bitsandbytes import functional

        if self.state is None:
            return functional.int8_vectorwise_dequant(self.codes, self.scales).to(dtype)
        return functional.dequantize_4bit(self.codes, self.state).to(dtype)


class Quantised(nn.Linear):
    """Only the weights are quantised: LLM.int8's activation outliers would make a row depend on its neighbours."""

    def __init__(self, module: Any, dtype: torch.dtype) -> None:
        super().__init__(module.in_features, module.out_features, bias=False, device="meta")
        self.held = _Codes(module)
        self.weight = nn.Parameter(torch.empty(0, dtype=dtype, device=self.held.codes.device), requires_grad=False)
        if module.bias is not None:
            self.bias = nn.Parameter(module.bias.detach().to(dtype), requires_grad=False)

    def forward(self, inputs: Tensor) -> Tensor:
        return frozen_linear(partial(self.held.dense, inputs.dtype), self.bias, inputs)


def is_bitsandbytes(module: Any) -> bool:
    return type(module).__module__.startswith("bitsandbytes.") and isinstance(module, nn.Linear)


def attach(module: Any, down: Tensor, up: Tensor, scale: float) -> None:
    """Make the layer stand for its weight plus `scale * up @ down`. Only `rig` and `folded` act on that."""
    scales = torch.full((len(down),), scale, dtype=torch.float64, device=down.device)
    for name, values, axis in (("isri_down", down, 0), ("isri_up", up, 1), ("isri_scales", scales, 0)):
        joined = torch.cat([getattr(module, name), values], axis) if hasattr(module, name) else values
        module.register_buffer(name, joined, persistent=False)


def _with_update(forward: Callable[[Tensor], Tensor], down: Tensor, up: Tensor, inputs: Tensor) -> Tensor:
    output = forward(inputs)
    return torch.addmm(output.flatten(0, -2), linear(inputs, down).flatten(0, -2), up.T).view_as(output)


def rig(model: nn.Module) -> None:
    """Make the layers of a private copy compute their attached updates."""
    module: Any
    for module in model.modules():
        if hasattr(module, "isri_down"):
            factors = (
                factor.to(module.weight.dtype) for factor in (module.isri_down, module.isri_up * module.isri_scales)
            )
            module.forward = partial(_with_update, module.forward, *factors)


def folded(module: Any) -> Any:
    """An ordinary layer for a quantised or updated one; any other module as it is."""
    quantised, updated = isinstance(module, Quantised), hasattr(module, "isri_down")
    if not (quantised or updated):
        return module
    transposed, dtype = module.held.transposed if quantised else isinstance(module, Conv1D), module.weight.dtype
    weight = module.held.dense(dtype) if quantised else module.weight.T if transposed else module.weight
    if updated:  # in float64 the sum rounds alike on every machine and at every precision, so fingerprints agree
        weight = (
            weight.double().addmm_(module.isri_up * module.isri_scales, module.isri_down.double()).float().to(dtype)
        )
    with torch.device("meta"):
        layer = Conv1D(*weight.shape) if transposed else nn.Linear(*weight.shape[::-1])
    layer.weight = nn.Parameter((weight.T if transposed else weight).contiguous(), requires_grad=False)
    layer.bias = module.bias
    return layer
