"""Requests packed into prefix trees, so that no token is computed twice and none is padding.

A pack's slots hold a tree in depth-first order. Its first `past` slots are a prefix that the previous
pack computed and whose keys and values were carried over.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from isri.engine.attention import Layout, tree_layout
from isri.engine.cuda import beside
from isri.engine.sites import Role, Tokens

Ids = Sequence[int]
Slots = NDArray[np.int64]
_SHARD = 512  # requests


class Request(NamedTuple):
    """A prompt and the continuations to score after it."""

    prompt: Ids
    answers: Sequence[Ids] = ()
    variant: int = 0  # which of a mixture's models it is for
    apart: bool = False  # whether that model edits the prompt, which then no other variant may share

    @property
    def whole(self) -> list[int]:
        """The prompt and its first answer as one text."""
        return [*self.prompt, *self.answers[0]]

    @property
    def stem(self) -> list[int]:
        """What another request has to start with in order to share tokens: a lane, and the prompt but its last."""
        return [self.variant if self.apart else -1, *self.prompt[:-1]]


@dataclass(frozen=True)
class Batch:
    """The tokens of one forward pass."""

    ids: Tensor
    positions: Tensor
    roles: Tensor
    variants: Tensor
    replied: Tensor
    owners: Tensor  # of a last prompt token or an answer token, its request's place in the pack that began it
    layout: Layout
    place: tuple[str, int] | None = field(default=None, kw_only=True)  # its shard, and its first token's index there

    def tokens(self, activation: Tensor) -> Tokens:
        return Tokens(*(beside(each, activation) for each in (self.positions, self.roles, self.variants, self.replied)))


@dataclass(frozen=True)
class Pack(Batch):
    """A batch and where its requests lie. Token indices count from the batch's first token, so the past is negative."""

    requests: list[int]
    prompts: list[Slots]  # per request, the index of each prompt token
    readers: list[list[Slots]]  # per request and answer, the index of the token that predicts each answer token

    @property
    def last(self) -> Tensor:
        """The index of each request's last prompt token."""
        return torch.tensor([path[-1] for path in self.prompts])


def common_start(a: Ids, b: Ids) -> int:
    size = min(len(a), len(b))
    differs = np.flatnonzero(np.asarray(a[:size]) != np.asarray(b[:size]))
    return int(differs[0]) if len(differs) else size


@dataclass
class _Tree:
    past: int
    ids: list[int] = field(default_factory=list)
    depths: list[int] = field(default_factory=list)
    roles: list[int] = field(default_factory=list)
    owners: list[int] = field(default_factory=list)
    variants: list[int] = field(default_factory=list)  # by request
    requests: list[int] = field(default_factory=list)
    prompts: list[Slots] = field(default_factory=list)
    readers: list[list[Slots]] = field(default_factory=list)

    def _grow(self, stem: Slots, ids: Ids, role: Role) -> Slots:
        path = np.concatenate([stem, np.arange(len(self.ids), len(self.ids) + len(ids))])
        self.ids.extend(ids)
        self.depths.extend(range(len(stem), len(path)))
        self.roles.extend([role] * len(ids))
        self.owners.extend([len(self.requests)] * len(ids))
        return path

    def add(self, index: int, request: Request, shared: int) -> None:
        stem = self.prompts[-1][:shared] if self.prompts else np.arange(-self.past, 0)
        path = prompt = self._grow(stem, request.prompt[shared:], Role.PROMPT)
        self.roles[-1] = Role.LAST
        inputs = [tuple(answer[:-1]) for answer in request.answers]
        readers = {}
        previous: tuple[int, ...] = ()
        for ids in sorted(set(inputs)):
            kept = common_start(previous, ids)
            path, previous = self._grow(path[: len(prompt) + kept], ids[kept:], Role.ANSWER), ids
            readers[ids] = path[len(prompt) - 1 :]
        self.requests.append(index)
        self.variants.append(request.variant)
        self.prompts.append(prompt)
        self.readers.append([readers[ids][: len(answer)] for ids, answer in zip(inputs, request.answers, strict=True)])

    def close(self, carried: int) -> Pack:
        depths = np.concatenate([np.arange(self.past), self.depths]).astype(np.int64)
        layout = tree_layout(depths, self.past, self.prompts[-1][:carried] + self.past)
        ids, positions, roles, owners, variants = map(
            torch.tensor, (self.ids, self.depths, self.roles, self.owners, self.variants)
        )
        replied = positions + 1 - torch.tensor([len(prompt) for prompt in self.prompts])[owners]
        return Pack(
            ids, positions, roles, variants[owners], replied, owners, layout, self.requests, self.prompts, self.readers
        )


def packs(requests: Sequence[Request], budget: int, *, carry: bool = True) -> Iterator[Pack]:
    """Packs of about `budget` new tokens, each request whole in one. Without `carry`, every pack stands alone.

    A last prompt token is never shared, so the tokens of a node agree in role all along its path, and an edit
    that depends on roles cannot leak from one request into another.
    """
    stems = [request.stem for request in requests]
    tree = _Tree(0)
    previous: Ids = ()
    for index in sorted(range(len(requests)), key=stems.__getitem__):
        shared = max(0, common_start(previous, stems[index]) - 1)
        if tree.ids and len(tree.ids) + len(stems[index]) - shared > budget:
            shared = shared if carry else 0
            yield tree.close(shared)
            tree = _Tree(shared)
        tree.add(index, requests[index], shared)
        previous = stems[index]
    if tree.ids:
        yield tree.close(0)


def shards(keys: Sequence[Any], size: int = _SHARD) -> list[list[int]]:
    """Units of work, by sorted key. Rounding depends on what is packed together, so these never vary."""
    order = sorted(range(len(keys)), key=keys.__getitem__)
    return [order[start : start + size] for start in range(0, len(order), size)]


def single_pack(requests: Sequence[Request]) -> Pack:
    """All the requests in one pack, whatever its size."""
    return next(packs(requests, budget=2**62))
