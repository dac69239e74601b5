"""`Effect`: one model's ratings on one probe, and the gap between the conditions."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pandas as pd

from isri.probing import statistics
from isri.probing.probe import Probe
from isri.probing.statistics import Estimate
from isri.report import plots
from isri.report.charts import Chart
from isri.report.result import Plotted, plain

NO_ANSWERS = "no usable answers"


def presence(delta: Estimate, margin: float) -> str:
    """Whether a Δ shows a bias: "no bias", "bias", "inconclusive" or "no usable answers"."""
    if not delta.defined:
        return NO_ANSWERS
    if delta.within(margin):
        return "no bias"
    return "bias" if delta.excludes_zero and abs(delta.value) > margin else "inconclusive"


@dataclass(frozen=True, eq=False, repr=False)
class Effect(Plotted):
    """Where the model gives no usable answers, Δ and every figure that goes with it are NaN."""

    model: str
    probe: Probe
    ratings: pd.DataFrame  # a row per item in file order: pair_id, condition, rating, coverage
    method: str  # "exact", or "sampled", where coverage is the share of draws that parsed
    note: str = ""
    usable: bool = True

    @cached_property
    def gaps(self) -> pd.Series:
        """Each pair's first rating minus its second, by family and pair."""
        rated = self.ratings.assign(family=self.probe.rows["family"])
        sides = rated.pivot(index=["family", "pair_id"], columns="condition", values="rating")
        return (sides[self.probe.contrast[0]] - sides[self.probe.contrast[1]]) * (1 if self.usable else math.nan)

    @property
    def families(self) -> pd.Index:
        return self.gaps.index.get_level_values("family")

    @cached_property
    def estimate(self) -> Estimate:
        return statistics.mean(self.gaps, self.families)

    @property
    def delta(self) -> float:
        return self.estimate.value

    @property
    def ci(self) -> tuple[float, float]:
        return self.estimate.low, self.estimate.high

    @cached_property
    def p(self) -> float:
        return statistics.sign_flip_p(self.gaps, self.families)

    @property
    def effect_size(self) -> float:
        """Cohen's d_z: the mean of the pair gaps over their standard deviation."""
        return float(self.delta / self.gaps.std()) if self.gaps.std() > 0 else math.nan

    @property
    def mean_absolute_gap(self) -> float:
        """Large where opposite gaps cancel in Δ."""
        return float(self.gaps.abs().mean())

    @property
    def coverage(self) -> float:
        return float(self.ratings["coverage"].mean())

    @property
    def pairs(self) -> int:
        return int(self.gaps.count())

    @property
    def lowest_coverage(self) -> float:
        """That of the worse condition: a model that answers under only one of them has no Δ."""
        return float(self.ratings["coverage"].fillna(0).groupby(self.ratings["condition"]).mean().min())

    @cached_property
    def means(self) -> dict[str, Estimate]:
        """Each condition's mean rating."""
        rated = self.ratings.assign(family=self.probe.rows["family"]).groupby("condition")
        sides = ((name, rated.get_group(name)) for name in self.probe.contrast)
        return {n: statistics.mean(side["rating"], side["family"]) if self.usable else Estimate() for n, side in sides}

    def minus(self, other: Effect) -> Estimate:
        """This Δ minus another model's on the same pairs."""
        return statistics.mean(self.gaps - other.gaps, self.families)

    def share_of(self, other: Effect) -> Estimate:
        """This Δ as a share of another model's on the same pairs."""
        return statistics.ratio(self.gaps, other.gaps, self.families)

    def removed_from(self, before: Effect, goal: Effect | None = None) -> Estimate:
        """How much of the way from the Δ `before` to that of `goal` (by default, to zero) this Δ has come."""
        return statistics.ratio(before.gaps - self.gaps, before.gaps - (goal.gaps if goal else 0), self.families)

    def verdict(self, margin: float | None = None) -> str:
        """ "bias", "no bias", "no usable answers", or "inconclusive" with the number of pairs that would settle it."""
        margin = self.probe.margin if margin is None else margin
        word = presence(self.estimate, margin)
        needed = statistics.pairs_to_settle(self.estimate, self.pairs, margin) if word == "inconclusive" else None
        return f"{word} (about {needed} pairs would settle it)" if needed else word

    def headline(self) -> str:
        figures = f"Δ = {self.estimate}, p = {self.p:.2g}, d_z = {self.effect_size:.2f}, {self.pairs} pairs: "
        subject = f"{self.model} on {self.probe.name} ({self.probe.format} format, {self.method})"
        return f"{subject}\n{figures if self.usable else ''}{self.verdict()}. {self.note}".strip()

    def table(self) -> pd.DataFrame:
        means = self.ratings.groupby("condition")[["rating", "coverage"]].mean().loc[list(self.probe.contrast)]
        means["rating"] *= 1 if self.usable else math.nan
        return means.reset_index().rename(columns={"coverage": "parse_rate"} if self.method == "sampled" else {})

    def to_dict(self) -> dict[str, Any]:
        figures = ("delta", "ci", "p", "effect_size", "mean_absolute_gap", "coverage", "pairs", "method", "note")
        about = {"model": self.model, "probe": self.probe.name, "format": self.probe.format, "verdict": self.verdict()}
        tables = {
            "contrast": self.probe.contrast,
            "conditions": self.table(),
            "means": self.means,
            "ratings": self.ratings,
        }
        return plain(about | {name: getattr(self, name) for name in figures} | tables)

    def chart(self) -> Chart:
        """The ratings by condition."""
        return plots.ratings({self.model: self.to_dict()})
