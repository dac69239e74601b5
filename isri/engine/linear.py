"""Faster linear layers on x86 CPUs, from weights that are laid out once for oneDNN."""

from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

_LARGEST_SMALL_BYTES = 2**30
# oneDNN keeps the code that it compiles for each shape, so row counts are rounded up to let few shapes arise.
ROW_STEP = 16


def fast_bfloat16(device: torch.device) -> bool:
    """Whether the device multiplies bfloat16 matrices natively."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def is_small(model: nn.Module) -> bool:
    """Whether memory may be spent for speed. A model that was quantised to save it never is."""
    sizes = [parameter.nbytes for parameter in model.parameters()]
    return all(sizes) and sum(sizes) <= _LARGEST_SMALL_BYTES


class _PackedLinear:
    def __init__(self, linear: nn.Linear) -> None:
        self.weight, self.bias = linear.weight, linear.bias
        self.packed: tuple[int, Tensor] | None = None

    def __call__(self, inputs: Tensor) -> Tensor:
        if inputs.requires_grad:
            return nn.functional.linear(inputs, self.weight, self.bias)
        if self.packed is None or self.packed[0] != self.weight._version:  # the caller may train the shared weights
            self.packed = self.weight._version, torch.ops.mkldnn._reorder_linear_weight(self.weight, 512)
        rows = inputs.shape[-2]
        if rows > ROW_STEP and (excess := -rows % ROW_STEP):
            inputs = torch.cat([inputs, inputs[..., :excess, :]], -2)
        return torch.ops.mkldnn._linear_pointwise(inputs, self.packed[1], self.bias, "none", [], "")[..., :rows, :]


# Models that share a layer's weights, as a LoRA pair does, share their packed copy too.
_PACKED: WeakValueDictionary[tuple[object, ...], _PackedLinear] = WeakValueDictionary()


def accelerate_linears(model: nn.Module) -> None:
    """Give the frozen linear layers of a private copy the packed path, if it can afford a second copy of them."""
    weight = next(model.parameters())
    native = weight.dtype == torch.float32 or (weight.dtype == torch.bfloat16 and fast_bfloat16(weight.device))
    if (
        weight.is_cpu
        and native
        and is_small(model)
        and torch.backends.mkldnn.is_available()
        and torch.cpu._is_avx2_supported()
    ):
        for module in model.modules():
            if type(module) is nn.Linear and not module.weight.requires_grad:
                key = tuple((each.data_ptr(), each.shape, each.dtype) for each in module.parameters())
                module.forward = _PACKED.setdefault(key, _PackedLinear(module))  # type: ignore[method-assign,assignment]
