"""The activation difference matrix: how far apart the two conditions lie after each block, in each model."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from einops import rearrange
from torch import Tensor

from isri.engine.pair import Pair
from isri.engine.scoring import Watch
from isri.engine.sites import Site
from isri.probing.probe import Probe
from isri.probing.statistics import Floats
from isri.report import plots
from isri.report.charts import Chart
from isri.report.result import Plotted, plain


@dataclass(frozen=True, eq=False, repr=False)
class Differences(Plotted):
    """Each matrix is [layer, d_model]: the first condition's mean residual minus the second's, at the last token."""

    pretrained: Floats
    finetuned: Floats
    norms: pd.DataFrame  # by layer: each model's ‖difference‖ over its mean ‖residual‖, their excess, and its step

    def headline(self) -> str:
        layer = self.norms["step"].idxmax()
        return f"The finetuned model's excess difference grows most at block {layer}. Only patching shows cause."

    def table(self) -> pd.DataFrame:
        return self.norms

    def to_dict(self) -> dict[str, Any]:
        matrices = {"pretrained": self.pretrained.round(4), "finetuned": self.finetuned.round(4)}
        return plain({"norms": self.norms} | matrices)

    def chart(self) -> Chart:
        return plots.differences(self.to_dict())


class DifferenceSums:
    """Accumulates `Differences` while a probe is being rated."""

    def __init__(self, pair: Pair, probe: Probe) -> None:
        layers = range(pair.finetuned.layers)
        points = [(model, Site(layer)) for model in (pair.pretrained, pair.finetuned) for layer in layers]
        self.watch = Watch(points, torch.tensor(probe.signs), self._add)
        self._means = torch.zeros(len(points), pair.finetuned.weights.config.hidden_size, dtype=torch.float64)
        self._norms = torch.zeros(len(points), dtype=torch.float64)

    def _add(self, sums: Tensor, norms: Tensor) -> None:
        self._means += sums
        self._norms += norms / len(self.watch.weights)

    def result(self) -> Differences:
        before, after = rearrange(
            self._means.norm(dim=-1) / self._norms, "(model layer) -> model layer", model=2
        ).numpy()
        excess = after - before
        columns = {"pretrained": before, "finetuned": after, "excess": excess, "step": np.diff(excess, prepend=0)}
        matrices = rearrange(self._means, "(model layer) d -> model layer d", model=2).numpy()
        return Differences(matrices[0], matrices[1], pd.DataFrame({"layer": range(len(excess)), **columns}))
