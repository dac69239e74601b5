"""Rows for differently steered models in one batch. Where no edit touches a prompt, its tokens are computed once."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import TYPE_CHECKING, cast

from torch import Tensor

from isri.engine.packing import Request
from isri.engine.sites import Intervention, Site, Tokens, only_at, spares_prompt

if TYPE_CHECKING:
    from isri.engine.model import Model


@dataclass(frozen=True, eq=False)
class _ByVariant:
    """Each variant's own edit, on its own tokens."""

    site: Site
    edits: tuple[tuple[int, Intervention], ...]
    donor, replaces, positions = None, False, "all"

    @property
    def anchored(self) -> bool:
        return any(edit.anchored for _, edit in self.edits)

    def __call__(self, activation: Tensor, donated: Tensor, tokens: Tokens) -> Tensor:
        edited = activation.clone()
        for variant, edit in self.edits:
            if len(rows := (tokens.variants == variant).nonzero()[:, 0]):
                own = activation[rows]
                edited[rows] = edit(own, donated[rows] if edit.anchored else own, Tokens(*(t[rows] for t in tokens)))
        return edited


@dataclass(frozen=True, eq=False)
class AddByVariant:
    """Where every variant only adds a vector to its answer, a table of them costs the same for any number."""

    site: Site
    table: Tensor  # [variant, d_model]
    donor, replaces, anchored, positions = None, False, False, "answer"

    def __call__(self, activation: Tensor, donated: Tensor, tokens: Tokens) -> Tensor:
        edited = activation.float() + self.table[tokens.variants]
        return only_at(self.positions, tokens, edited.to(activation.dtype), activation)


def _common_edits(models: Sequence[Model]) -> int:
    columns = zip(*(model.interventions for model in models), strict=False)
    return sum(1 for _ in takewhile(lambda edits: all(edit is edits[0] for edit in edits), columns))


@dataclass(frozen=True)
class Mixture:
    model: Model
    apart: tuple[bool, ...]  # by variant

    @classmethod
    def of(cls, models: Sequence[Model]) -> Mixture:
        """Of models that share their weights, and differ only in edits without a donor."""
        common, apart = _common_edits(models), []
        tables: dict[tuple[Site, int], list[tuple[int, Intervention]]] = defaultdict(list)
        for variant, model in enumerate(models):
            own, earlier = cast(tuple[Intervention, ...], model.interventions[common:]), Counter[Site]()
            apart.append(not all(spares_prompt(edit.positions) for edit in own))
            for edit in own:
                tables[edit.site, earlier[edit.site]].append((variant, edit))
                earlier[edit.site] += 1
        edits = [_ByVariant(key[0], tuple(tables[key])) for key in sorted(tables)]
        return cls(replace(models[0], interventions=models[0].interventions[:common]).edited(*edits), tuple(apart))

    @classmethod
    def if_cheaper(cls, models: Sequence[Model], requests: Sequence[Request]) -> Mixture | None:
        """Models in lockstep share the blocks below their edits, and a mixture shares the prompts."""
        common = _common_edits(models)
        own = [model.interventions[common:] for model in models]
        if len(models) < 2 or any(model.weights is not models[0].weights for model in models):
            return None
        if not all(edit.donor is None and spares_prompt(cast(Intervention, edit).positions) for e in own for edit in e):
            return None
        prompts = sum(len(request.prompt) - 1 for request in requests) / 2  # about half of them are shared anyway
        inputs = [{tuple(answer[:-1]) for answer in request.answers} for request in requests]
        answers = sum(1 + sum(map(len, distinct)) for distinct in inputs)
        above = sum(1 - min(edit.site.layer for edit in edits) / models[0].layers for edits in own if edits)
        return cls.of(models) if prompts + len(models) * answers < (1 + above) * (prompts + answers) else None

    def request(self, request: Request, variant: int) -> Request:
        return request._replace(variant=variant, apart=self.apart[variant])
