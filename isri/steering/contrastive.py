"""Contrastive Activation Addition (Rimsky et al. 2023, arXiv:2312.06681), and ablation of the same direction."""

from dataclasses import replace

from isri.engine.model import Model
from isri.steering.edits import Ablate, unit
from isri.steering.inputs import Source, Texts, load_task
from isri.steering.interventions import Steering, Where, vector
from isri.steering.states import mean_difference
from isri.steering.tasks import Task
from isri.steering.tuning import Layers, by_layer


def mean_vectors(model: Model, task: Task, layers: list[int]) -> Steering:
    return replace(vector(mean_difference(model, *task.contrasts(model), layers), layers), method="caa")


def ablating(steering: Steering) -> Steering:
    """Steering that removes, at every position, the directions that this one writes."""
    parts = tuple(Ablate(part.site, unit(part.vector), positions="all") for part in steering.parts)
    return replace(steering, parts=parts, method="ablation")


def caa(
    model: Model,
    positives: Source,
    negatives: Texts | None = None,
    *,
    layer: Layers | None = None,
    budget: float | None = None,
    positions: Where = "answer",
    seed: int = 0,
) -> Steering:
    """The positives' mean residual minus the negatives', at their last tokens.

    Give two lists of texts, or one task, probe or file of pairs. With a `layer` (one, several, or "all") the vector
    is left at strength 1, unless a KL `budget` is given too. Without one, layer and strength are chosen.
    """
    task = load_task(positives, negatives)
    return by_layer(model, task, lambda pairs, at: mean_vectors(model, pairs, at), layer, budget, positions, seed)


def ablation(
    model: Model,
    positives: Source,
    negatives: Texts | None = None,
    *,
    layer: Layers | None = None,
    budget: float | None = None,
    positions: Where = "all",
    seed: int = 0,
) -> Steering:
    """h ← h − ⟨h, u⟩u, with u the direction of `caa`, whose arguments it takes."""

    def build(pairs: Task, layers: list[int]) -> Steering:
        return ablating(mean_vectors(model, pairs, layers))

    return by_layer(model, load_task(positives, negatives), build, layer, budget, positions, seed)
