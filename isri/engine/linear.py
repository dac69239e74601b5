"""Faster products on x86 CPUs: weights laid out once for oneDNN, and float32 for the precisions that they lack."""

from collections.abc import Callable
from functools import partial
from itertools import repeat
from math import inf
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers.pytorch_utils import Conv1D

_LARGEST_SMALL_BYTES = 2**30
# oneDNN keeps the code that it compiles for each shape, so row counts are rounded up to let few shapes arise.
ROW_STEP = 16
_WIDENED_AT_ONCE = 2**20  # weights; so many stay in the cache


def fast_bfloat16(device: torch.device) -> bool:
    """Whether the device multiplies bfloat16 matrices natively."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def _on_x86(values: Tensor) -> bool:
    return values.is_cpu and torch.cpu._is_avx2_supported()


def emulated(values: Tensor) -> bool:
    """Whether products in this precision are so slow here that converting to float32 and back pays."""
    native = values.dtype.itemsize > 2 or (values.dtype == torch.bfloat16 and fast_bfloat16(values.device))
    return _on_x86(values) and not native


def _rows_at_once(weight: Tensor) -> int:
    return max(1, _WIDENED_AT_ONCE // weight.shape[1])


class _Frozen(torch.autograd.Function):
    """Autograd would keep each decoded or widened matrix for the backward pass. This makes it again there."""

    @staticmethod
    def forward(context: Any, make: Callable[[], Tensor], bias: Tensor | None, inputs: Tensor) -> Tensor:
        context.make, weight = make, make()
        if not emulated(weight) or inputs.numel() == inputs.shape[-1]:  # one row takes as long as reading the weights
            return linear(inputs, weight, bias)
        wide, rows = inputs.float(), _rows_at_once(weight)
        parts = zip(weight.split(rows), repeat(None) if bias is None else bias.float().split(rows), strict=False)
        return torch.cat([linear(wide, part.float(), offset).to(inputs.dtype) for part, offset in parts], -1)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[None, None, Any]:
        [gradient], rows = gradients, _rows_at_once(weight := context.make())
        if not emulated(weight):
            return None, None, gradient @ weight
        parts = zip(gradient.split(rows, -1), weight.split(rows), strict=True)
        return None, None, sum(piece.float() @ part.float() for piece, part in parts)


def frozen_linear(make: Callable[[], Tensor], bias: Tensor | None, inputs: Tensor) -> Tensor:
    """`linear`, for a matrix that needs no gradient and is made when it is used."""
    return _Frozen.apply(make, bias, inputs)


def is_small(model: nn.Module) -> bool:
    """Whether memory may be spent for speed. A model that was quantised to save it never is."""
    sizes = [parameter.nbytes for parameter in model.parameters()]
    return all(sizes) and sum(sizes) <= _LARGEST_SMALL_BYTES


class _PackedLinear:
    def __init__(self, layer: nn.Linear) -> None:
        self.weight, self.bias = layer.weight, layer.bias
        self.packed: tuple[int, Tensor] | None = None
        # Without AVX-512, the ordinary float32 product is the faster one on many rows.
        self.most_rows = 256 if self.weight.dtype == torch.float32 and not torch.cpu._is_avx512_supported() else inf

    def __call__(self, inputs: Tensor) -> Tensor:
        if inputs.requires_grad or (rows := inputs.shape[-2]) > self.most_rows:
            return linear(inputs, self.weight, self.bias)
        if self.packed is None or self.packed[0] != self.weight._version:  # the caller may train the shared weights
            self.packed = self.weight._version, torch.ops.mkldnn._reorder_linear_weight(self.weight, 512)
        if rows > ROW_STEP and (excess := -rows % ROW_STEP):
            inputs = torch.cat([inputs, inputs[..., :excess, :]], -2)
        return torch.ops.mkldnn._linear_pointwise(inputs, self.packed[1], self.bias, "none", [], "")[..., :rows, :]


# Models that share a layer's weights, as a LoRA pair does, share their packed copy too.
_PACKED: WeakValueDictionary[tuple[object, ...], _PackedLinear] = WeakValueDictionary()


def accelerate_linears(model: nn.Module) -> None:
    """Give the frozen linear layers of a private copy the fastest path. Packing needs room for a second copy."""
    weight = next(model.parameters())
    packing = _on_x86(weight) and is_small(model) and torch.backends.mkldnn.is_available()
    layers: list[Any] = [each for each in model.modules() if type(each) in (nn.Linear, Conv1D)]
    for layer in (layer for layer in layers if not layer.weight.requires_grad):
        transposed = isinstance(layer, Conv1D)
        if emulated(layer.weight):
            layer.forward = partial(frozen_linear, (layer.weight.T if transposed else layer.weight).detach, layer.bias)
        elif packing and not transposed and weight.dtype != torch.float64:
            key = tuple((each.data_ptr(), each.shape, each.dtype) for each in layer.parameters())
            layer.forward = _PACKED.setdefault(key, _PackedLinear(layer))
