"""Two hashes of a network's weights: one that says which model it is, and one that says what exactly it computes."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
import xxhash
from torch import Tensor

from isri.engine.layers import Quantised, folded

_HASHED_AT_ONCE = 2**22  # weights; copies of this size reuse memory, and larger ones wait for new pages


def _hashed(tensors: Iterable[tuple[str, Tensor]], dtype: torch.dtype | None = None) -> str:
    digest = xxhash.xxh3_128()
    for name, tensor in tensors:
        digest.update(f"{name}{tuple(tensor.shape)}".encode())
        for part in tensor.detach().flatten().split(_HASHED_AT_ONCE):
            digest.update(part.to(dtype or part.dtype).cpu().view(torch.uint8).numpy())
    return digest.hexdigest()


def fingerprint(network: Any) -> str:
    """Of the merged weights, rounded to bfloat16, so that it holds at any precision. Users' files store it."""

    def merged() -> Iterator[tuple[str, Tensor]]:
        for name, weight in sorted(network.state_dict().items()):
            path, _, kind = name.rpartition(".")
            yield name, folded(network.get_submodule(path)).weight if kind == "weight" else weight

    return _hashed(merged(), torch.bfloat16)


def checksum(network: Any) -> str:
    """Of the numbers as they are held, with an adapter's factors apart. Nothing is rounded."""

    def held() -> Iterator[tuple[str, Tensor]]:
        yield from network.state_dict().items()
        yield from ((name, factor) for name, factor in network.named_buffers() if ".isri_" in name)
        for path, layer in network.named_modules():
            if isinstance(layer, Quantised):
                yield path, layer.held.dense(layer.weight.dtype)

    return _hashed(held())
