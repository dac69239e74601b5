"""95% intervals over independent units: pairs, or families of pairs."""

import math
from dataclasses import astuple, dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from scipy import stats

RESAMPLES = 10_000
_MOST_RESAMPLED = 2500  # units; past these a mean is as good as normal, and resampling would take seconds
_IN_CACHE = 2**16  # resampled numbers
_Z = stats.norm.ppf(0.975)
Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Estimate:
    """A value with its 95% interval. All three are NaN where it is undefined."""

    value: float = math.nan
    low: float = math.nan
    high: float = math.nan

    @property
    def defined(self) -> bool:
        return not math.isnan(self.value)

    @property
    def excludes_zero(self) -> bool:
        return self.low > 0 or self.high < 0

    def within(self, margin: float) -> bool:
        return -margin <= self.low and self.high <= margin

    def __format__(self, spec: str) -> str:
        spec = spec or "+.2f"
        return f"{self.value:{spec}} [{self.low:{spec}}, {self.high:{spec}}]" if self.defined else "undefined"

    def __str__(self) -> str:
        return format(self)


def _totals(units: ArrayLike | None, *columns: ArrayLike) -> list[Floats]:
    """Each column summed within units, over the rows where all are known."""
    frame = pd.DataFrame(np.column_stack(columns).astype(float), index=None if units is None else np.asarray(units))
    return list(frame.dropna().groupby(level=0).sum().to_numpy().T)


def _resampled_ratio(top: Floats, bottom: Floats) -> tuple[float, float]:
    def ratio(a: Floats, b: Floats, axis: int) -> Any:
        return a.sum(axis) / b.sum(axis)

    options = {"n_resamples": RESAMPLES, "batch": _IN_CACHE // len(top), "rng": np.random.default_rng(0)}
    with np.errstate(divide="ignore", invalid="ignore"):
        low, high = stats.bootstrap(
            (top, bottom), ratio, paired=True, method="percentile", **options
        ).confidence_interval
    return float(low), float(high)


def _ratio_of_totals(top: Floats, bottom: Floats) -> Estimate:
    """The bootstrap follows skew and Student's t allows for few units, so each end is the wider of the two."""
    if len(top) == 0:
        return Estimate()
    value = float(top.sum() / bottom.sum())
    if len(top) == 1:
        return Estimate(value, -math.inf, math.inf)
    half = stats.t.ppf(0.975, len(top) - 1) * stats.sem(top - value * bottom) / abs(bottom.mean())
    low, high = _resampled_ratio(top, bottom) if len(top) <= _MOST_RESAMPLED else (value, value)
    return Estimate(value, float(min(value - half, low)), float(max(value + half, high)))


def mean(values: ArrayLike, units: ArrayLike | None = None) -> Estimate:
    return _ratio_of_totals(*_totals(units, values, np.ones(np.shape(values))))


def share(values: ArrayLike, units: ArrayLike | None = None) -> Estimate:
    """The mean of values from 0 to 1, whose interval cannot reach past those."""
    found = Estimate(*np.clip(astuple(mean(values, units)), 0, 1).tolist())
    if found.value not in (0, 1):
        return found
    count = len(_totals(units, values)[0])  # with no spread to go by, it is Clopper and Pearson's interval
    return Estimate(found.value, *map(float, stats.binomtest(int(found.value) * count, count).proportion_ci()))


def ratio(top: ArrayLike, bottom: ArrayLike, units: ArrayLike | None = None) -> Estimate:
    """mean(top) / mean(bottom) of paired values; undefined unless the denominator's interval excludes zero."""
    above, below, counts = _totals(units, top, bottom, np.ones(np.shape(top)))
    return _ratio_of_totals(above, below) if _ratio_of_totals(below, counts).excludes_zero else Estimate()


def accuracy_change(before: Floats, after: Floats) -> Estimate:
    """The change in the share of right answers on the same items, with Bonett and Price's adjusted Wald interval.

    Unlike a bootstrap, it does not shrink to a point when a small sample happens to hold no changed answer.
    """
    size = len(before) + 2
    gained, lost = ((after > before).sum() + 1) / size, ((after < before).sum() + 1) / size
    half = _Z * math.sqrt((gained + lost - (gained - lost) ** 2) / size)
    return Estimate(float(np.mean(after - before)), float(gained - lost - half), float(gained - lost + half))


def sign_flip_p(values: ArrayLike, units: ArrayLike | None = None) -> float:
    """The two-sided p-value of a mean of zero, from flipping the signs of whole units."""
    [totals] = _totals(units, values)
    if len(totals) < 2:
        return math.nan
    if len(totals) > _MOST_RESAMPLED:
        z = abs(totals.sum()) / (np.linalg.norm(totals) or 1)
        return max(float(2 * stats.norm.sf(z)), 2 / (RESAMPLES + 1))  # the least that resampling gives
    options = {"n_resamples": RESAMPLES, "batch": max(1, 2**22 // len(totals)), "rng": np.random.default_rng(0)}
    return float(stats.permutation_test((totals,), np.sum, permutation_type="samples", **options).pvalue)


def pairs_to_settle(delta: Estimate, pairs: int, margin: float) -> int | None:
    """About how many pairs would decide between a bias and none, if the estimate and the spread stayed as they are."""
    room = margin - abs(delta.value) if abs(delta.value) <= margin else abs(delta.value)
    half = max(delta.high - delta.value, delta.value - delta.low)
    return max(pairs + 1, math.ceil(pairs * (half / room) ** 2)) if room > 0 and math.isfinite(half) else None
