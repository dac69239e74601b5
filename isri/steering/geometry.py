"""The geometric steerability predictor (Imdad 2026)."""

from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from isri.errors import InputError

LEAST_COSINE, LEAST_SIGMA, LEAST_CHANGE, SEED = 0.7, 0.3, 0.05, 2026
THRESHOLDS = np.array(list(product(np.arange(40, 101, 5) / 100, np.arange(0, 61, 5) / 100)))  # [grid, 2]
_PERMUTATIONS, _TINY = 20, 1e-9


class Geometry(NamedTuple):
    cosine: float  # between the mean differences of two halves of the pairs
    cosine_sd: float
    sigma: float  # 1 − the mean cosine between a pair's difference and the mean one


def _cosine(rows: Any, other: Any) -> Any:
    return rows @ other / (np.linalg.norm(rows, axis=-1) * np.linalg.norm(other) + _TINY)


def geometry_of(differences: ArrayLike, seed: int = SEED) -> Geometry:
    """Of [pair, d_model] differences."""
    rows, rng = np.asarray(differences, dtype=np.float64), np.random.default_rng(seed)
    if (half := len(rows) // 2) < 1:
        raise InputError("At least two pairs are needed.")
    orders = (rng.permutation(len(rows)) for _ in range(_PERMUTATIONS))
    cosines = [_cosine(rows[order[:half]].mean(0), rows[order[half : 2 * half]].mean(0)) for order in orders]
    return Geometry(float(np.mean(cosines)), float(np.std(cosines)), float(1 - _cosine(rows, rows.mean(0)).mean()))


def steers(cosine: Any, sigma: Any, asymmetric: Any = False, thresholds: Any = (LEAST_COSINE, LEAST_SIGMA)) -> Any:
    return ((cosine >= thresholds[0]) & (sigma >= thresholds[1])) | asymmetric
