"""Statistics across the models of a study. The unit is the scenario: a pair of items, or a family of pairs."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import stats
from statsmodels.stats.anova import AnovaRM

from isri.probing import statistics
from isri.thresholds import LEAST_SIZE_RATIO

_MOST_OBSERVATIONS = 2400  # AnovaRM's design matrix is square in these
_ANOVA = ("probe", "format", "effect", "levels", "scenarios", "F", "df1", "df2", "p", "p_corrected", "partial_eta2")
_TRENDS = ("probe", "format", "series", "version", "per", "points", "slope", "ci_low", "ci_high")


def _sphericity(wide: pd.DataFrame) -> float:
    """Greenhouse and Geisser's ε of [scenario, level] values."""
    centred = wide.sub(wide.mean(axis=1), axis=0).cov().to_numpy()
    spread = (len(centred) - 1) * np.square(centred).sum()
    return float(np.trace(centred) ** 2 / spread) if spread > 0 else 1.0


def _anova(gaps: pd.DataFrame, seed: int) -> list[dict[str, Any]]:
    gaps = gaps[gaps.groupby("model")["version"].transform("nunique") == 2]
    factor = "family" if gaps["family"].nunique() > 1 else "model"
    wide = gaps.pivot_table("gap", "scenario", ["version", factor]).dropna()
    if len(wide) < 2:
        return []
    wide = wide.sample(min(len(wide), _MOST_OBSERVATIONS // wide.shape[1]), random_state=np.random.default_rng(seed))
    levels, long = list(wide["finetuned"]), wide.stack([0, 1]).rename("gap").reset_index()
    with np.errstate(divide="ignore", invalid="ignore"):
        table = AnovaRM(long, "gap", "scenario", ["version", factor][: 1 + (len(levels) > 1)]).fit().anova_table
    epsilons = {
        factor: _sphericity(wide["finetuned"] + wide["pretrained"]),
        f"version:{factor}": _sphericity(wide["finetuned"] - wide["pretrained"]),
    }
    return [
        {"effect": str(effect).replace(":", " × "), "levels": ", ".join(levels), "scenarios": len(wide), "F": f}
        | {"df1": int(above), "df2": int(below), "p": p, "partial_eta2": f * above / (f * above + below)}
        | {"p_corrected": stats.f.sf(f, above * epsilons.get(effect, 1), below * epsilons.get(effect, 1))}
        for effect, f, above, below, p in table.itertuples()
    ]


def anova(gaps: pd.DataFrame, seed: int) -> pd.DataFrame:
    """Version by family, or by model where there is one family, over the pairs in which both versions answer."""
    rows = [
        {"probe": probe, "format": format} | row
        for (probe, format), part in gaps[gaps["anova"]].groupby(["probe", "format"], sort=False)
        for row in _anova(part, seed)
    ]
    return pd.DataFrame(rows, columns=_ANOVA)


def trends(gaps: pd.DataFrame) -> pd.DataFrame:
    """Slopes of Δ within each family and each series. The interval is over scenarios, not over models."""
    sized, series = gaps[gaps["step"].isna()], gaps[gaps["step"].notna() & (gaps["version"] == "finetuned")]
    sized = sized.assign(x=np.log10(sized["parameters"].astype(float)), series=sized["family"])
    series = series.assign(x=series["step"].astype(float) / 1000, series=series["model"])
    axes = ("tenfold parameters", sized, np.log10(LEAST_SIZE_RATIO)), ("1,000 steps", series, 0)
    rows = []
    for per, points, least_range in axes:
        for keys, part in points.groupby(["probe", "format", "series", "version"], sort=False):
            wide = part.pivot_table("gap", "scenario", "x").dropna()
            if len(wide) and np.ptp(wide.columns) > least_range:
                slope = statistics.mean(np.polyfit(wide.columns, wide.T, 1)[0])
                rows.append((*keys, per, wide.shape[1], slope.value, slope.low, slope.high))
    return pd.DataFrame(rows, columns=_TRENDS)
