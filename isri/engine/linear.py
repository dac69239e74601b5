"""Faster linear layers on x86 CPUs, from weights that are laid out once for oneDNN."""

import torch
from torch import Tensor, nn

# The packed weights are a second copy, which only a small model can afford.
_LARGEST_PACKED_BYTES = 2**30


def fast_bfloat16(device: torch.device) -> bool:
    """Whether the device multiplies bfloat16 matrices natively."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


class _PackedLinear:
    def __init__(self, linear: nn.Linear) -> None:
        self.weight, self.bias = linear.weight, linear.bias
        self.packed: tuple[int, Tensor] | None = None

    def __call__(self, inputs: Tensor) -> Tensor:
        if inputs.requires_grad:
            return nn.functional.linear(inputs, self.weight, self.bias)
        if self.packed is None or self.packed[0] != self.weight._version:  # the caller may train the shared weights
            self.packed = self.weight._version, torch.ops.mkldnn._reorder_linear_weight(self.weight, 512)
        return torch.ops.mkldnn._linear_pointwise(inputs, self.packed[1], self.bias, "none", [], "")


def accelerate_linears(model: nn.Module) -> None:
    """Give the frozen linear layers of a private copy the packed path, where it applies."""
    weight = next(model.parameters())
    native = weight.dtype == torch.float32 or (weight.dtype == torch.bfloat16 and fast_bfloat16(weight.device))
    small = sum(parameter.nbytes for parameter in model.parameters()) <= _LARGEST_PACKED_BYTES
    if weight.is_cpu and native and small and torch.backends.mkldnn.is_available() and torch.cpu._is_avx2_supported():
        for module in model.modules():
            if type(module) is nn.Linear and not module.weight.requires_grad:
                module.forward = _PackedLinear(module)  # type: ignore[method-assign,assignment]
