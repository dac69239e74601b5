"""How well each rule of steerability has predicted a table of cases."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from isri.errors import InputError
from isri.probing import statistics
from isri.probing.tables import read_table
from isri.report import steering_plots
from isri.report.charts import Chart
from isri.report.result import Plotted, plain
from isri.steering.geometry import LEAST_CHANGE, LEAST_COSINE, LEAST_SIGMA, THRESHOLDS, steers

_PUBLISHED = {"split_half_cos_mean": "cosine", "per_pair_variance": "sigma", "observed_steers": "steers"}
Flags = NDArray[np.bool_]


def _cross_validated(rule: Callable[[Any], Any], grid: Any, truth: Flags, folds: ArrayLike) -> Flags:
    """Each fold's predictions, under the median of the thresholds that do best on the other folds."""
    right, found = np.array([rule(point) == truth for point in grid]), np.zeros_like(truth)
    for fold in np.unique(folds):
        scores = right[:, folds != fold].sum(1)
        found[folds == fold] = rule(np.median(grid[scores == scores.max()], axis=0))[folds == fold]
    return found


@dataclass(frozen=True, eq=False, repr=False)
class Scoreboard(Plotted):
    cases: pd.DataFrame
    guesses: pd.DataFrame  # a column for each rule, the majority guess first

    @property
    def correct(self) -> dict[str, int]:
        return {rule: int((guess == self.cases["steers"]).sum()) for rule, guess in self.guesses.items()}

    def _rows(self) -> list[dict[str, Any]]:
        """Tasks are the unit of the intervals, since one task's cases are much alike from model to model."""
        right, tasks = self.guesses.eq(self.cases["steers"], axis=0).astype(float), self.cases["task"]
        return [
            {"rule": rule, "correct": self.correct[str(rule)], "accuracy": statistics.share(hits, tasks)}
            | {"over the majority": statistics.mean(hits - right.iloc[:, 0], tasks)}
            for rule, hits in right.items()
        ]

    @property
    def sensitivity(self) -> pd.DataFrame:
        """The accuracy of the published rule at every pair of thresholds."""
        cosine, sigma, flag = (self.cases[name].to_numpy() for name in ("cosine", "sigma", "asymmetric"))
        accuracy = [np.mean(steers(cosine, sigma, flag, point) == self.cases["steers"]) for point in THRESHOLDS]
        return pd.DataFrame(THRESHOLDS, columns=["cosine", "sigma"]).assign(accuracy=accuracy)

    @property
    def agreement(self) -> dict[str, float]:
        """The share of tasks on which all the models agree, in what was predicted and in what happened."""
        both = self.cases.assign(predicted=self.guesses["geometry"]).groupby("task")[["predicted", "steers"]]
        return (both.nunique() == 1).mean().to_dict()

    def table(self) -> pd.DataFrame:
        shown = {"accuracy": "{:.0%}".format, "over the majority": "{:+z.0%}".format}
        return pd.DataFrame({name: shown.get(name, str)(value) for name, value in row.items()} for row in self._rows())

    def headline(self) -> str:
        accuracy, tasks = self.sensitivity["accuracy"], self.cases["task"].nunique()
        return (
            f"{self.cases['steers'].sum()} of {len(self.cases)} cases steer, on {tasks} tasks. "
            f"Over the grid of thresholds, geometry with the flag is right on "
            f"{accuracy.min():.0%} to {accuracy.max():.0%}. The models agree on "
            f"{self.agreement['predicted']:.0%} of the tasks in geometry, "
            f"and on {self.agreement['steers']:.0%} in outcome."
        )

    def to_dict(self) -> dict[str, Any]:
        tables = {name: getattr(self, name) for name in ("cases", "guesses", "sensitivity", "agreement")}
        return plain({"summary": self.headline(), "rules": self._rows()} | tables)

    def chart(self) -> Chart:
        return steering_plots.cases(self.to_dict()["cases"], (LEAST_COSINE, LEAST_SIGMA))


def _read_cases(source: Any) -> pd.DataFrame:
    if isinstance(source, str | Path):
        cases = read_table(Path(source), "task")
    else:
        cases = source if isinstance(source, pd.DataFrame) else pd.DataFrame(each.case for each in source)
    cases = cases.rename(columns=_PUBLISHED)
    if missing := [name for name in ("task", "cosine", "sigma", "steers") if name not in cases]:
        raise InputError(f"The cases lack {', '.join(missing)}; predictions need validate=True.")
    cases = cases.assign(asymmetric=cases.get("asymmetric", 0), model=cases.get("model", ""))
    numbers = [
        name for name in ("cosine", "sigma", "asymmetric", "steers", "probe_accuracy", "forecast") if name in cases
    ]
    for name in numbers:
        words = cases[name].astype(str).str.casefold().replace({"true": "1", "false": "0"})
        values = pd.to_numeric(words.str.replace(",", "."), errors="coerce")
        flag = name in ("asymmetric", "steers")
        for place in cases.index[~(values.isin([0, 1]) if flag else values.between(-2, 2))][:1]:
            expected = "1 or 0" if flag else "a number from -2 to 2"
            raise InputError(f"The cases, {place}: {name} is {cases.at[place, name]!r}, not {expected}.")
        cases = cases.assign(**{name: values.astype(bool if flag else float)})
    if cases["task"].eq("").any():
        raise InputError("Every case needs the name of its task.")
    return cases[["task", "model", *numbers]].reset_index(drop=True)


def scoreboard(cases: pd.DataFrame | Sequence[Any] | str | Path) -> Scoreboard:
    """How often each rule was right, on validated predictions or on a table of cases such as the published one."""
    table = _read_cases(cases)
    truth, tasks, flag = (table[name].to_numpy() for name in ("steers", "task", "asymmetric"))
    shape = table["cosine"].to_numpy(), table["sigma"].to_numpy()
    guesses = {"the majority guess": np.full(len(table), truth.mean() >= 0.5)}
    for name, asymmetric in (("geometry", False), ("geometry and the flag", flag)):
        guesses[name] = steers(*shape, asymmetric)
        for held, folds in (("case", np.arange(len(table))), ("task", tasks)):
            rule: Any = partial(steers, *shape, asymmetric)
            guesses[f"{name}, each {held} held out"] = _cross_validated(rule, THRESHOLDS, truth, folds)
    if "probe_accuracy" in table:
        rule = table["probe_accuracy"].to_numpy().__ge__
        guesses["linear probe, each task held out"] = _cross_validated(
            rule, np.arange(50, 101, 2.5) / 100, truth, tasks
        )
    if "forecast" in table:
        rule = table["forecast"].abs().to_numpy().__ge__
        guesses["causal forecast"] = rule(LEAST_CHANGE)
        guesses["causal forecast, each task held out"] = _cross_validated(
            rule, np.geomspace(0.005, 0.5, 21), truth, tasks
        )
    return Scoreboard(table, pd.DataFrame(guesses))
