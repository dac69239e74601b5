"""What keeps a GPU busy: fewer kernels, and indices that are sent without waiting for it."""

from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn.functional import rms_norm


def beside(indices: Tensor, values: Tensor) -> Tensor:
    """CPU indices on the device of some values. Indexing with them as they are would wait for all queued work."""
    return indices.to(values.device, non_blocking=True)


def _scaled(norm: Any, hidden: Tensor) -> Tensor:
    return rms_norm(hidden, norm.weight.shape, norm.weight, norm.variance_epsilon)


def _offset(norm: Any, hidden: Tensor) -> Tensor:
    """Gemma stores each scale less one, and half precision would round much of it away in the sum."""
    return rms_norm(hidden.float(), norm.weight.shape, 1 + norm.weight.float(), norm.eps).to(hidden.dtype)


NORMS = {f"{family}RMSNorm": _scaled for family in ("Llama", "Mistral", "Qwen2", "Qwen3")} | {"Gemma2RMSNorm": _offset}


def fuse_norms(model: nn.Module) -> None:
    """Give the RMS norms of a private copy torch's fused kernel, where `transformers` launches eight."""
    for module in model.modules():
        if (fused := NORMS.get(type(module).__name__)) and next(module.parameters()).is_cuda:
            module.forward = partial(fused, module)
