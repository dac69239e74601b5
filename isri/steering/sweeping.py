"""A task's score at every layer and strength, from one pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import pandas as pd

from isri.engine.model import Model
from isri.engine.scoring import divergences
from isri.errors import InputError
from isri.probing.statistics import Estimate
from isri.report import steering_plots
from isri.report.charts import Chart
from isri.report.result import Plotted, plain
from isri.steering.inputs import Source, unseen_task
from isri.steering.interventions import Steering
from isri.steering.tuning import validation_texts

_TEXTS = 16


@dataclass(frozen=True, eq=False, repr=False)
class Sweep(Plotted):
    measure: str
    before: Estimate
    cells: pd.DataFrame  # layer, strength, score, ci_low, ci_high, left, coverage and, if asked for, kl

    def headline(self) -> str:
        best = self.cells.loc[self.cells["left"].idxmin()]
        return (
            f"Unsteered, {self.measure} is {self.before}. It is nearest its goal, at {best['score']:+.2f}, "
            f"with strength {best['strength']:g} at block {best['layer']:.0f}. "
            "The best of many flatters itself: judge it on other pairs."
        )

    def table(self) -> pd.DataFrame:
        return self.cells

    def to_dict(self) -> dict[str, Any]:
        return plain(vars(self))

    def chart(self) -> Chart:
        return steering_plots.grid(
            self.to_dict()["cells"], "layer", "strength", "score", self.measure, self.before.value
        )


def sweep(
    model: Model,
    steering: Steering,
    task: Source,
    strengths: Sequence[float] = (-2, -1, 1, 2),
    *,
    kl: bool = False,
    seed: int = 0,
) -> Sweep:
    """Each layer of some steering alone, times each strength.

    It is scored on the pairs that it was not fitted on. `kl` adds each cell's cost on chat text.
    """
    if not len(strengths):
        raise InputError("A sweep needs at least one strength.")
    task = unseen_task(steering, task)
    cells = list(product([steering.at(layer) for layer in steering.layers], strengths))
    models = [model.steered(part * strength) for part, strength in cells]
    before, *marks = task.marks([model, *models])
    rows = []
    for (part, strength), found in zip(cells, marks, strict=True):
        score = found.mean(found.values)
        figures = {"score": score.value, "ci_low": score.low, "ci_high": score.high, "left": found.left.mean()}
        rows.append({"layer": part.layer, "strength": strength} | figures | {"coverage": found.coverage})
    costs = (
        {"kl": divergences(model, models, validation_texts(model, seed, _TEXTS), "Comparing on chat text").mean(1)}
        if kl
        else {}
    )
    return Sweep(task.measure, before.mean(before.values), pd.DataFrame(rows).assign(**costs))
