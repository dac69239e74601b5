"""Choosing a layer and a strength: on validation pairs, and under a budget of KL on chat text."""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import product

import numpy as np

from isri.engine.model import Model, check_layer
from isri.engine.packing import Request
from isri.engine.scoring import divergences
from isri.engine.sites import indices
from isri.errors import InputError
from isri.probing.controls import LEAST_SHARE_KEPT
from isri.probing.conversations import Conversations
from isri.probing.ratings import exact
from isri.probing.statistics import Floats
from isri.progress import notice
from isri.steering.interventions import Steering, Where
from isri.steering.states import typical_norms
from isri.steering.tasks import Task

BUDGET = 0.05  # nats a token
Layers = int | Iterable[int] | str
_DEPTHS = (0.25, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
_SCREENING_TEXTS, _VALIDATION_PAIRS, _GUARDED_TOGETHER = 6, 100, 4


def at_depths(model: Model, depths: Iterable[float]) -> list[int]:
    return sorted({max(0, round(depth * model.layers) - 1) for depth in depths})


def checked_layers(model: Model, layer: Layers) -> list[int]:
    layers = list(range(model.layers) if isinstance(layer, str) and layer == "all" else indices(layer, "layer"))  # type: ignore[arg-type]
    check_layer(layers[-1], model.layers)
    return layers


def checked_budget(budget: float | None) -> float:
    if budget is not None and not 0 < budget < math.inf:
        raise InputError(f"The KL budget must be above 0, not {budget}.")
    return budget or BUDGET


def validation_texts(model: Model, seed: int, count: int = 60) -> list[Request]:
    return Conversations.built_in().split(seed)[0].head(count).requests(model.tokenizer, model.context)


def share_within(cost: Callable[[float], float], limit: float) -> float:
    """A share of some strength, as near 1 as a few tries find, whose KL is within a limit. KL grows as its square."""
    share = 1.0
    while not (found := cost(share)) <= limit:
        if share < 1e-9:
            raise InputError(f"No strength keeps the KL within {limit:g}; at next to none it is {found:.3g}.")
        share *= 0.98 * math.sqrt(limit / found) if math.isfinite(found) else 0.5
    return share


def affordable(model: Model, edited: Callable[[float], Model], budget: float, seed: int) -> float:
    texts = validation_texts(model, seed)
    return share_within(lambda share: float(divergences(model, [edited(share)], texts).mean()), budget)


def _strongest(model: Model, candidates: Sequence[Steering], texts: list[Request], budget: float) -> Floats:
    """About the factor at which each spends the budget, or reaches its bound: 1, or the residual's own size."""
    layers = sorted({layer for candidate in candidates for layer in candidate.layers})
    norms = typical_norms(model, [text.whole for text in texts], layers)
    bounded = np.array([candidate.parts[0].bounded for candidate in candidates])
    sizes = [max(abs(p.strength) * float(p.vector.norm()) / norms[p.site.layer] for p in c.parts) for c in candidates]
    ceilings = np.where(bounded, 1, 1 / np.maximum(sizes, 1e-12))
    factors = np.where(bounded, 1, ceilings / 4)
    for _ in range(2):
        models = [model.steered(candidate * factor) for candidate, factor in zip(candidates, factors, strict=True)]
        costs = np.nan_to_num(divergences(model, models, texts).mean(1), nan=16 * budget)
        factors = np.minimum(ceilings, factors * np.sqrt(budget / np.maximum(costs, 1e-12)))
    return factors


def _best(model: Model, options: Sequence[Steering], task: Task) -> tuple[int, bool, list[float]]:
    """The option that leaves least and is sound, if any is; whether it is; and what the model and each one leave."""
    models = [model.steered(option) for option in options]
    before, *marks = task.marks([model, *models])
    left = [float(found.left.mean()) for found in marks]
    order, figures = np.argsort(left, kind="stable"), [float(before.left.mean()), *left]
    answering = [int(index) for index in order if not task.costs(before, marks[index])]
    for start in range(0, len(answering), _GUARDED_TOGETHER):
        some = answering[start : start + _GUARDED_TOGETHER]
        if task.controls is None:
            return some[0], True, figures
        gap, *gaps = (found.gaps.mean() for found in exact([model, *(models[i] for i in some)], task.controls))
        for index, kept in zip(some, gaps, strict=True):
            if abs(gap) < task.controls.telling_gap or kept / gap >= LEAST_SHARE_KEPT:
                return index, True, figures
    return int(order[0]), False, figures


def tuned(model: Model, candidates: Sequence[Steering], task: Task, budget: float, seed: int) -> Steering:
    """The candidate and the strength that do best on a task within the budget, at no cost on it or its controls."""
    task, texts = task.sample(_VALIDATION_PAIRS, seed), validation_texts(model, seed, _SCREENING_TEXTS)
    factors = _strongest(model, candidates, texts, budget)
    bounded = candidates[0].parts[0].bounded
    lines = [c * f * sign for c, f in zip(candidates, factors, strict=True) for sign in ((1,) if bounded else (1, -1))]
    coarse = list(product(lines, (1,) if bounded else (1, 0.5, 0.25)))
    line = lines[0] if len(lines) == 1 else coarse[_best(model, [line * share for line, share in coarse], task)[0]][0]
    line *= affordable(model, lambda share: model.steered(line * share), budget, seed)
    steps = 4 if bounded else 8
    options = [line * (step / steps) for step in range(1, steps + 1)]
    index, sound, (before, *left) = _best(model, options, task)
    index = index if sound else 0
    if not sound or left[index] >= before:
        notice(f"{line.method}: no strength within a KL of {budget:g} helped soundly on the validation pairs.")
    curve = [{"strength": each.parts[0].strength, "left": value} for each, value in zip(options, left, strict=True)]
    return options[index].noting(budget=budget, validation={"before": before, "after": left[index], "curve": curve})


def fitted(
    model: Model,
    task: Task,
    build: Callable[[Task], Sequence[Steering]],
    budget: float | None,
    positions: Where | None,
    seed: int,
) -> Steering:
    """Without a budget, the one candidate that is built on all the pairs. With one, a fifth of them chooses."""

    def candidates(pairs: Task) -> list[Steering]:
        return [found.at_positions(positions).for_model(model) for found in build(pairs)]

    task, origin = task.for_fitting(), {"task": task.name, "seed": seed, **task.options}
    if budget is None:
        found = candidates(task)[0]  # of which only a gate has read the controls
        return found.noting(
            **origin, seen=sorted((task if found.parts[0].anchored else task.without_controls()).digests())
        )
    budget, (training, validation) = checked_budget(budget), task.split(seed, 0.8)
    validation.check(model, seed)
    return tuned(model, candidates(training), validation, budget, seed).noting(**origin, seen=sorted(task.digests()))


def by_layer(
    model: Model,
    task: Task,
    build: Callable[[Task, list[int]], Steering],
    layer: Layers | None,
    budget: float | None,
    positions: Where | None,
    seed: int,
) -> Steering:
    """`fitted`, for a method that gives a part for each layer. Without a layer, that is chosen too."""
    layers = at_depths(model, _DEPTHS) if layer is None else checked_layers(model, layer)

    def candidates(pairs: Task) -> list[Steering]:
        whole = build(pairs, layers)
        return [whole.at(each) for each in layers] if layer is None else [whole]

    return fitted(model, task, candidates, checked_budget(budget) if layer is None else budget, positions, seed)
