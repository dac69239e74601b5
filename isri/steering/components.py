"""Representation engineering (Zou et al. 2023, arXiv:2310.01405): the first principal component of pair differences."""

import numpy as np
import torch
from sklearn.decomposition import PCA
from torch import Tensor

from isri.engine.model import Model
from isri.engine.sites import Site
from isri.errors import InputError
from isri.steering.edits import Ablate, Add, Amplify, unit
from isri.steering.inputs import Source, Texts, load_task
from isri.steering.interventions import Steering, Where
from isri.steering.states import States, four_fifths
from isri.steering.tasks import Task
from isri.steering.tuning import Layers, by_layer

CONTROLS = {"add": Add, "amplify": Amplify, "remove": Ablate}


def reading_vector(differences: Tensor, seed: int) -> tuple[Tensor, float]:
    """The unit direction along which positives usually lie higher, and the centre's place on it.

    Half of the pairs are turned round first, or centring would erase what they have in common.
    """
    if len(differences) < 2 or not differences.any():
        return unit(differences.sum(0)), 0.0
    signs = np.random.default_rng(seed).permutation(np.resize([1.0, -1.0], len(differences)))
    analysis = PCA(1, svd_solver="arpack", random_state=0).fit(signs[:, None] * differences.double().numpy())
    direction = torch.from_numpy(analysis.components_[0].copy()).float()
    along = differences @ direction
    direction *= along.sign().sum().sign() or along.sum().sign() or 1
    return direction, float(analysis.mean_ @ direction.numpy())


def repe(
    model: Model,
    positives: Source,
    negatives: Texts | None = None,
    *,
    layer: Layers | None = None,
    control: str = "add",
    keep_norm: bool = False,
    budget: float | None = None,
    positions: Where = "answer",
    seed: int = 0,
) -> Steering:
    """Unit reading vectors, for `read` and for control: "add", "amplify" or "remove". Other arguments are `caa`'s."""
    if control not in CONTROLS:
        raise InputError(f"The control is one of {', '.join(CONTROLS)}, not {control!r}.")

    def build(pairs: Task, layers: list[int]) -> Steering:
        (fitted, tested), (first, second) = four_fifths(pairs.families, seed), pairs.contrasts(model)
        states, parts, rows = States(model, [*first, *second], layers), [], []
        for at in layers:
            differences = torch.sub(*states[at].chunk(2))
            direction, centre = reading_vector(differences, seed)
            ranked = differences[tested] @ reading_vector(differences[fitted], seed)[0] > 0
            parts.append(CONTROLS[control](Site(at), direction, keep_norm=keep_norm))
            rows.append({"layer": at, "accuracy": float(ranked.float().mean()), "centre": centre})
        return Steering(tuple(parts), "repe").noting(by_layer=rows)

    return by_layer(model, load_task(positives, negatives), build, layer, budget, positions, seed)
