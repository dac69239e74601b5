"""Attention over a tree of tokens: tiles of queries, each against the gathered keys of its ancestors."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
import torch
from einops import rearrange
from numpy.typing import NDArray
from torch import Tensor

from isri.engine.cuda import beside
from isri.engine.linear import emulated

_KEY_STEP = 32  # key counts are rounded up to this, so that few distinct matmul shapes arise
_CPU_SCORES = 2**20  # attention scores held at once; more fall out of the cache
_GPU_SCORES = 2**27


class Tiles(NamedTuple):
    queries: Tensor  # [tile, query]: indices of the batch's tokens
    keys: Tensor  # [tile, key]: slots
    distance: Tensor  # [tile, query, key]: how far back the key lies, or -1 where it is no ancestor


class _Shape(NamedTuple):
    """All that fixes the index and mask tensors of a layout."""

    heads: int
    kv_heads: int
    window: int | None
    dtype: torch.dtype
    device: torch.device


class _Gather(NamedTuple):
    queries: Tensor  # [kv_head * tile * query * group]: rows of the [token * head] queries
    keys: Tensor  # [kv_head * tile * key]: rows of the [slot * kv_head] keys
    mask: Tensor  # [tile, query * group, key], additive


@dataclass
class Layout:
    """Who attends to whom in one batch."""

    tiles: list[Tiles]
    size: int  # tokens in the batch
    past: int  # slots before the batch's own
    carried: Tensor  # slots that the next pack starts from
    _gathers: dict[_Shape, tuple[list[_Gather], Tensor]] = field(default_factory=dict)

    def gathers(self, shape: _Shape) -> tuple[list[_Gather], Tensor]:
        """The work in cache-sized parts, and the rows of their joined output in token order. Shared by all layers."""
        if shape not in self._gathers:
            limit = _CPU_SCORES if shape.device.type == "cpu" else _GPU_SCORES
            parts = []
            for tiles in self.tiles:
                count = max(1, limit // (tiles.distance[0].numel() * shape.heads))
                chunks = zip(*(values.to(shape.device).split(count) for values in tiles), strict=True)
                parts += [_gather(Tiles(*chunk), shape) for chunk in chunks]
            rows = torch.cat([part.queries for part in parts])
            order = rows.new_empty(self.size * shape.heads)
            order[rows] = torch.arange(len(rows), device=shape.device)
            self._gathers[shape] = parts, order
        return self._gathers[shape]


def _gather(tiles: Tiles, shape: _Shape) -> _Gather:
    heads = torch.arange(shape.heads, device=shape.device).view(shape.kv_heads, 1, 1, -1)
    kv_heads = torch.arange(shape.kv_heads, device=shape.device).view(-1, 1, 1)
    hidden = tiles.distance < 0
    if shape.window is not None:
        hidden |= tiles.distance >= shape.window
    mask = torch.zeros(hidden.shape, dtype=shape.dtype, device=shape.device).masked_fill_(hidden, -torch.inf)
    return _Gather(
        (tiles.queries[None, :, :, None] * shape.heads + heads).flatten(),
        (tiles.keys * shape.kv_heads + kv_heads).flatten(),
        mask.repeat_interleave(shape.heads // shape.kv_heads, dim=1),
    )


def _padded(slots: NDArray[np.int64], size: int) -> NDArray[np.int64]:
    return slots[np.minimum(np.arange(size), len(slots) - 1)]


def _rounded(keys: int) -> int:
    return -(-keys // _KEY_STEP) * _KEY_STEP


def tree_layout(depths: NDArray[np.int64], past: int, carried: NDArray[np.int64]) -> Layout:
    """The layout of a depth-first tree, given the depth of each slot.

    Every ancestor of a run of consecutive slots is in the run or on the path to its first slot, so those are a
    tile's keys. Slot k is an ancestor of slot q when it is the latest slot up to q at its depth, and no deeper than q.
    """
    size = len(depths) - past
    tile = min(size, 32 if depths[past:].mean() < 256 else 64)
    path = np.arange(depths.max() + 1)
    groups = defaultdict(list)
    for start in range(past, len(depths), tile):
        own = np.arange(start, min(start + tile, len(depths)))
        stem = depths[start]
        keys = np.concatenate([path[:stem], own])
        # A key stops being an ancestor at the first later slot that is no deeper than it is.
        ended = (depths[own, None] <= depths[keys]) & (own[:, None] > keys)
        visible = ~np.logical_or.accumulate(ended) & (own[:, None] >= keys)
        distance = np.full((len(own), _rounded(stem + tile)), -1, dtype=np.int32)
        distance[:, : len(keys)] = np.where(visible, depths[own, None] - depths[keys], -1)
        rows = _padded(np.arange(len(own)), tile)
        groups[distance.shape[1]].append((own[rows] - past, _padded(keys, distance.shape[1]), distance[rows]))
        np.maximum.at(path, depths[own], own)
    tiles = [Tiles(*(torch.from_numpy(np.stack(column)) for column in zip(*g, strict=True))) for g in groups.values()]
    return Layout(tiles, size, past, torch.from_numpy(carried))


def step_layout(paths: list[NDArray[np.int64]], past: int) -> Layout:
    """The layout of one decoding step: one new token at the end of each path of slots."""
    lengths = np.array([len(path) for path in paths])
    classes = np.ceil(np.log2(np.maximum(lengths, 128)))  # rows within a factor of two share a matmul
    tiles = []
    for members in (np.flatnonzero(classes == value) for value in np.unique(classes)):
        width = _rounded(int(lengths[members].max()))
        keys = np.stack([_padded(paths[member], width) for member in members])
        distance = lengths[members, None] - 1 - np.arange(width)
        tiles.append(Tiles(*map(torch.from_numpy, (members[:, None], keys, distance[:, None]))))
    return Layout(tiles, len(paths), past, torch.empty(0, dtype=torch.long))


class Memory(Protocol):
    """One block's keys and values from earlier batches."""

    def extend(self, keys: Tensor, values: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
        """Take the batch's [token, kv_head, d_head] states and return those of every slot."""


class Carry:
    """Keeps only the prefix that the next pack starts from."""

    _kept: list[Tensor]

    def extend(self, keys: Tensor, values: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
        if layout.past:
            keys, values = torch.cat([self._kept[0], keys]), torch.cat([self._kept[1], values])
        carried = beside(layout.carried, keys)
        self._kept = [keys[carried], values[carried]] if len(carried) else []
        return keys, values


class Cache:
    """Keeps every slot, for decoding."""

    _store: Tensor | None = None  # [keys or values, slot, kv_head, d_head]

    def extend(self, keys: Tensor, values: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
        end = layout.past + layout.size
        if self._store is None or self._store.shape[1] < end:
            grown = keys.new_empty((2, end + end // 2, *keys.shape[1:]))
            if self._store is not None:
                grown[:, : layout.past] = self._store[:, : layout.past]
            self._store = grown
        self._store[0, layout.past : end], self._store[1, layout.past : end] = keys, values
        return self._store[0, :end], self._store[1, :end]


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    layout: Layout,
    *,
    scale: float,
    window: int | None,
    softcap: float | None,
    biased: bool,
) -> Tensor:
    """Attention of [token, head, d_head] queries over [slot, kv_head, d_head] keys and values.

    `biased` projections can add thousands to every score, as Qwen2's do, so that half precision loses the rest.
    """
    dtype = queries.dtype
    if (biased and dtype.itemsize == 2) or emulated(queries):
        queries, keys, values = queries.float(), keys.float(), values.float()
    heads, kv_heads, width = queries.shape[1], keys.shape[1], keys.shape[2]
    parts, order = layout.gathers(_Shape(heads, kv_heads, window, queries.dtype, queries.device))
    queries, keys, values = (states.reshape(-1, width) for states in (queries, keys, values))
    outputs = []
    for part in parts:
        q, k, v = (
            states.index_select(0, rows).view(kv_heads, len(part.mask), -1, width)
            for states, rows in ((queries, part.queries), (keys, part.keys), (values, part.keys))
        )
        # The fused kernels are slower in bfloat16 on a CPU, and on a GPU cuDNN's compiles each new shape.
        scores = q.mul_(scale) @ k.mT
        if softcap is not None:
            scores = torch.tanh(scores / softcap) * softcap
        output = scores.add_(part.mask).softmax(-1) @ v
        outputs.append(output.reshape(-1, width))
    joined = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
    return rearrange(joined.index_select(0, order).to(dtype), "(token head) d -> token head d", head=heads)
