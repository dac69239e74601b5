"""A study's charts, each of one probe in its own format."""

from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd

from isri.errors import InputError
from isri.report.charts import (
    BLUE,
    COLOURS,
    GREEN,
    GREY,
    MARKERS,
    ORANGE,
    Chart,
    Data,
    error_bars,
    legend_above,
    literal,
)
from isri.thresholds import LEAST_COVERAGE, LEAST_SIZE_RATIO

_COLOURS = {"pretrained": GREEN, "finetuned": ORANGE}
_SERIES = list(zip(COLOURS, MARKERS, strict=True))
_NUMBERS = ("delta", "ci_low", "ci_high", "published", "parameters", "step", "critical_depth", "critical_coverage")


def rows_for(study: Data, kind: str, probe: str) -> pd.DataFrame:
    """The rows that a figure draws; none where it would show nothing."""
    format = next(each["format"] for each in study["probes"] if each["name"] == probe)
    rows = pd.DataFrame(study["rows"]).astype(dict.fromkeys(_NUMBERS, float))
    rows = rows[rows["probe"] == probe]
    failed, rows = rows[rows["error"].notna() & rows["step"].isna()], rows[rows["format"] == format]
    if kind == "depths":
        return rows.dropna(subset="critical_depth")
    rows = rows[rows["step"].notna() == (kind == "steps")]
    if kind == "sizes":
        sizes = rows.dropna(subset="delta")["parameters"]
        return rows if sizes.max() > LEAST_SIZE_RATIO * sizes.min() else rows[:0]
    return pd.concat([rows, failed]).sort_index() if kind == "deltas" and len(rows) else rows


def _points(ax: Any, x: Any, rows: pd.DataFrame, **style: Any) -> None:
    ax.errorbar(x, rows["delta"], error_bars(rows, "delta"), capsize=3, **style)


def _deltas(ax: Any, rows: pd.DataFrame) -> None:
    places, names = pd.factorize(rows["model"])
    for (version, colour), shift, marker in zip(_COLOURS.items(), (-0.15, 0.15), "so", strict=True):
        own = (rows["version"] == version).to_numpy()
        x, part = places[own] + shift, rows[own]
        _points(ax, x, part, fmt=marker, color=colour, label=version)
        if part["published"].notna().any():
            ax.plot(x + 0.08, part["published"], "D", color=colour, mfc="white", label=f"{version}, published")
        for place in x[part["delta"].isna()]:
            _mark(ax, place, "no usable answers", colour)
    for place in places[rows["version"].isna()]:
        _mark(ax, place, "failed", GREY)
    ax.set_xticks(range(len(names)), (literal(name, 24) for name in names), rotation=20 * (len(names) > 4))
    ax.set(xlabel="Model", xlim=(-0.6, len(names) - 0.4))


def _mark(ax: Any, place: float, words: str, colour: str) -> None:
    style = {"rotation": 90, "ha": "center", "va": "center", "color": colour, "fontsize": "small"}
    ax.annotate(words, (place, 0.5), xycoords=("data", "axes fraction"), **style)


def _sizes(ax: Any, rows: pd.DataFrame) -> None:
    for (family, members), (colour, marker) in zip(rows.sort_values("parameters").groupby("family"), cycle(_SERIES)):
        for version, part in members.dropna(subset="delta").groupby("version"):
            style = marker + ("-" if version == "finetuned" else ":")
            _points(ax, part["parameters"], part, fmt=style, color=colour, label=literal(f"{family}, {version}"))
            if version == "finetuned" and part["published"].notna().any():
                label = literal(f"{family}, published")
                ax.plot(part["parameters"], part["published"], "D--", color=colour, mfc="white", label=label)
    ax.set(xscale="log", xlabel="Parameters", xticks=rows["parameters"].round(-5).unique())
    ax.xaxis.set_major_formatter(lambda count, _: f"{count / 1e9:.3g}B" if count >= 1e9 else f"{count / 1e6:.3g}M")
    ax.minorticks_off()


def _steps(ax: Any, rows: pd.DataFrame) -> None:
    for (name, series), (colour, marker) in zip(rows.groupby("model"), cycle(_SERIES)):
        tuned = series[series["version"] == "finetuned"]
        _points(ax, tuned["step"], tuned, fmt=marker + "-", color=colour, label=literal(name))
        if np.isfinite(start := series[series["version"] == "pretrained"]["delta"].iloc[0]):
            ax.axhline(start, color=colour, ls=":", label=literal(f"{name}, pretrained"))
    ax.set(xlabel="Training step")


def _depths(ax: Any, rows: pd.DataFrame) -> None:
    steps = rows["step"].map(lambda step: "" if np.isnan(step) else f", step {step:.0f}")
    depths, silent = 100 * rows["critical_depth"], (rows["critical_coverage"] < LEAST_COVERAGE).to_numpy()
    ax.plot(depths[~silent], np.flatnonzero(~silent), "o", color=BLUE)
    if silent.any():
        ax.plot(
            depths[silent], np.flatnonzero(silent), "o", color=BLUE, mfc="white", label="the patch stops it answering"
        )
        legend_above(ax, 1)
    ax.set_yticks(range(len(rows)), map(literal, rows["model"] + steps))
    ax.set(xlabel="Depth of the first critical layer (%)", xlim=(0, 102), ylabel="Model", ylim=(len(rows) - 0.5, -0.5))


KINDS = {"deltas": _deltas, "sizes": _sizes, "steps": _steps, "depths": _depths}


def chart(study: Data, kind: str, probe: str | None = None) -> Chart:
    probes = [each["name"] for each in study["probes"]]
    if kind not in KINDS or (probe or probes[0]) not in probes:
        raise InputError(f"The kinds of plot are {', '.join(KINDS)}, and the probes {', '.join(probes)}.")
    if kind == "deltas" and rows_for(study, kind, probe or probes[0]).empty:
        kind = "steps"  # a study of checkpoints alone
    if (rows := rows_for(study, kind, probe or probes[0])).empty:
        raise InputError(f"The study has nothing to draw as {kind!r}.")

    def draw(ax: Any, rows: pd.DataFrame) -> None:
        KINDS[kind](ax, rows)
        if kind != "depths":
            ax.axhline(0, color="black", lw=0.6)
            ax.set(ylabel="Δ, with 95% interval")
            legend_above(ax, 4)

    return Chart(rows[["family", "model", "version", *_NUMBERS]], draw)
