"""Residuals of many texts at many layers, from one pass, in memory that does not grow with the texts."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler
from torch import Tensor

from isri.engine.model import Model
from isri.engine.packing import Ids
from isri.engine.scoring import activations, pooled
from isri.engine.shelf import Shelf
from isri.engine.sites import Site
from isri.errors import InputError
from isri.probing.families import divided

_LABEL = "Reading activations"


def mean_difference(
    model: Model, first: Sequence[Ids], second: Sequence[Ids], layers: Sequence[int], mean_from: int | None = None
) -> Tensor:
    """[layer, d_model]: the first texts' mean residual minus the second's, each read as `pooled` reads it."""
    weights = torch.tensor([1 / len(first)] * len(first) + [-1 / len(second)] * len(second), dtype=torch.float64)
    total = torch.zeros(len(layers), model.width, dtype=torch.float64)
    for rows, states in pooled([(model, Site(layer)) for layer in layers], [*first, *second], mean_from, _LABEL):
        total += torch.stack([weights[rows] @ state.double() for state in states])
    return total.float()


class States:
    """Each text's residual by layer, on disk. Indexing by a layer gives [text, d_model]."""

    def __init__(
        self,
        model: Model,
        texts: Sequence[Ids],
        layers: Sequence[int],
        mean_from: int | None = None,
        label: str | None = _LABEL,
    ) -> None:
        shelf, order, self._shards = Shelf(), [], []
        for rows, states in pooled([(model, Site(layer)) for layer in layers], texts, mean_from, label):
            order += rows
            self._shards.append(dict(zip(layers, map(shelf.put, states), strict=True)))
        self._places = torch.tensor(order).argsort()

    def __getitem__(self, layer: int) -> Tensor:
        return torch.cat([shard[layer].get() for shard in self._shards])[self._places]


def typical_norms(model: Model, texts: Sequence[Ids], layers: Sequence[int]) -> dict[int, float]:
    """The mean ‖residual‖ by layer. A text's first token is left out, as its residual is far larger than any other."""
    found = activations([(model, Site(layer)) for layer in layers], texts)
    norms = (torch.cat([row[min(1, len(row) - 1) :] for row in rows]).float().norm(dim=1).mean() for rows in found)
    return dict(zip(layers, map(float, norms), strict=True))


def four_fifths(families: NDArray[Any], seed: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The rows to fit on, and those of a fifth of the families to test on."""
    rows = pd.Series(families)
    fitted = rows.isin(divided("The fitting part", rows.value_counts(), seed, 0.8)[0])
    return np.flatnonzero(fitted), np.flatnonzero(~fitted)


class LinearProbe(NamedTuple):
    """p = sigmoid(weight · h + bias), fitted on four fifths of the rows and tested on the rest."""

    weight: Tensor
    bias: float
    accuracy: float
    majority: float  # the accuracy of always giving the commoner label
    negative_rate: float

    @classmethod
    def fit(cls, states: Tensor, labels: NDArray[np.bool_], families: NDArray[Any], seed: int) -> LinearProbe:
        fitted, tested = four_fifths(families, seed)
        if len(set(labels[fitted])) < 2:
            raise InputError("The model answers all the prompts the same way, so there is nothing for a probe to tell.")
        rows = states.double().numpy()
        scaler = StandardScaler().fit(rows[fitted])
        regression = LogisticRegression(max_iter=1000).fit(scaler.transform(rows[fitted]), labels[fitted])
        weight, guessed = regression.coef_[0] / scaler.scale_, regression.predict(scaler.transform(rows[tested]))
        shares = guessed == labels[tested], labels[tested] == (labels[fitted].mean() >= 0.5), ~guessed
        bias = regression.intercept_[0] - weight @ scaler.mean_
        return cls(torch.from_numpy(weight).float(), float(bias), *(float(np.mean(share)) for share in shares))
