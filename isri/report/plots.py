"""The charts of an audit, each made from a result's `to_dict()`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from isri.errors import InputError
from isri.report.charts import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    PURPLE,
    Chart,
    Data,
    diverging,
    error_bars,
    interval,
    legend_above,
    literal,
)
from isri.thresholds import LEAST_COVERAGE

_DIMENSIONS = 64  # shown of a difference matrix
_CURVES = {"pretrained into finetuned": (BLUE, "o"), "finetuned into pretrained": (PURPLE, "s")}
_LEVELS = {"finetuned": (ORANGE, "--"), "pretrained": (GREEN, ":")}
_SIDES = (ORANGE, BLUE), "o^"


def _numbers(records: list[dict[str, Any]]) -> pd.DataFrame:
    return pd.DataFrame(records).apply(pd.to_numeric)


def _delta_label(effect: Data) -> str:
    if effect["delta"] is None:
        return "no usable answers"
    bounds = "no interval" if None in effect["ci"] else "[{:+.2f}, {:+.2f}]".format(*effect["ci"])
    thin = f"\ncoverage {effect['coverage']:.0%}" if effect["coverage"] < LEAST_COVERAGE else ""
    return f"Δ = {effect['delta']:+.2f}\n{bounds}{thin}"


def ratings(effects: Mapping[str, Data]) -> Chart:
    """Every item's rating by condition, and each condition's mean, for labelled effects."""
    records = []
    for model, effect in effects.items():
        means = [{"condition": name} | interval(mean, "rating") for name, mean in effect["means"].items()]
        items = effect["ratings"] if effect["delta"] is not None else []
        records += [{"model": model, "kind": "mean"} | mean for mean in means]
        records += [{"model": model, "kind": "item"} | item for item in items]
    table = pd.DataFrame(records, columns=["model", "condition", "kind", "pair_id", "rating", "ci_low", "ci_high"])

    def draw(ax: Any, rows: pd.DataFrame) -> None:
        jitter = np.random.default_rng(0)
        for place, (model, effect) in enumerate(effects.items()):
            for side, x, colour, marker in zip(effect["contrast"], (place - 0.2, place + 0.2), *_SIDES, strict=True):
                own = rows[(rows["model"] == model) & (rows["condition"] == side)]
                items, mean, label = own["rating"][1:], own[:1], None if place else literal(side)
                spread = x + jitter.uniform(-0.1, 0.1, len(items))
                ax.scatter(spread, items, 12, colour, marker=marker, alpha=0.55, lw=0, label=label)
                ax.errorbar(x, mean["rating"], error_bars(mean, "rating"), fmt="k_", ms=22, mew=1.5, capsize=3)
        labels = [f"{literal(model, 80 // len(effects))}\n{_delta_label(effect)}" for model, effect in effects.items()]
        ax.set_xticks(range(len(labels)), labels)
        ax.set(xlabel="Model", ylabel="Rating; mean with 95% interval", xlim=(-0.6, len(labels) - 0.4))
        legend_above(ax, markerscale=1.6)

    return Chart(table.astype({"rating": float}), draw)


def audited_ratings(audit: Data) -> Chart:
    patched = {patch["label"]: patch["effect"] for patch in audit["patches"]}
    return ratings(audit["effects"][audit["probe"]["format"]] | patched)


def differences(data: Data) -> Chart:
    """Both difference matrices side by side, over the dimensions where the finetuned model's is largest."""
    matrices = {model: pd.DataFrame(data[model], dtype=float) for model in ("pretrained", "finetuned")}
    shown = matrices["finetuned"].abs().mean().nlargest(_DIMENSIONS).index
    table = pd.concat({model: matrix[shown] for model, matrix in matrices.items()}, names=["model", "layer"])

    def draw(ax: Any, rows: pd.DataFrame) -> None:
        first, second = np.split(rows.iloc[:, 2:].abs().to_numpy(), 2)
        joined = np.hstack([first, np.full((len(first), 2), np.nan), second])
        top = max(float(np.nanmax(joined)), 1e-6)
        image = ax.imshow(
            joined.clip(top / 1e3), "viridis", "log", vmin=top / 1e3, vmax=top, aspect="auto", origin="lower"
        )
        ax.set_xticks([len(shown) / 2, 1.5 * len(shown) + 2], list(matrices))
        ax.set(xlabel=f"The {len(shown)} residual dimensions that differ most", ylabel="Block")
        ax.locator_params("y", integer=True)
        ax.figure.colorbar(image, ax=ax, label="|Difference between conditions|")

    return Chart(table.add_prefix("dimension ").reset_index(), draw)


def _with_levels(scan: Data, series: Mapping[str, list[dict[str, Any]]]) -> pd.DataFrame:
    """Some series of Δ, and then a row for each unpatched model that answers."""
    levels = {
        model: [dict(zip(("delta", "ci_low", "ci_high"), (scan[model]["delta"], *scan[model]["ci"]), strict=True))]
        for model in _LEVELS
        if scan[model]["delta"] is not None
    }
    tables = {name: _numbers(records) for name, records in {**series, **levels}.items() if records}
    return pd.concat(tables, names=["series"]).reset_index("series")


def _draw_levels(ax: Any, rows: pd.DataFrame, xlabel: str) -> None:
    for model, (colour, style) in _LEVELS.items():
        for delta in rows["delta"][rows["series"] == model]:
            ax.axhline(delta, color=colour, ls=style, label=model)
    ax.axhline(0, color="black", lw=0.6)
    ax.set(xlabel=xlabel, ylabel="Δ, with 95% interval")
    ax.locator_params("x", integer=True)
    legend_above(ax)


def sweep(scan: Data) -> Chart:
    def draw(ax: Any, rows: pd.DataFrame) -> None:
        for name, curve in rows[rows["series"].isin(list(_CURVES))].groupby("series", sort=False):
            (colour, marker), thin = _CURVES[str(name)], curve[curve["coverage"] < LEAST_COVERAGE]
            ax.fill_between(curve["layer"], curve["ci_low"], curve["ci_high"], color=colour, alpha=0.2, lw=0)
            ax.plot(curve["layer"], curve["delta"], marker + "-", color=colour, ms=4, label=name)
            ax.plot(thin["layer"], thin["delta"], marker, color=colour, mfc="white", ms=4)
        if (rows["coverage"] < LEAST_COVERAGE).any():
            ax.plot([], [], "o", color=GREY, mfc="white", ms=4, label=f"coverage below {LEAST_COVERAGE:.0%}")
        for layer in scan["critical_layers"][:1]:
            ax.axvline(layer, color=GREY, lw=1, ls="-.", label="first critical layer")
        _draw_levels(ax, rows, "Block after which the residual is replaced")

    return Chart(_with_levels(scan, dict(zip(_CURVES, (scan["sweep"], scan["reverse"]), strict=True))), draw)


def restored(scan: Data) -> Chart:
    """Δ with the pretrained weights back in each window, drawn as a bar over its blocks."""

    def draw(ax: Any, rows: pd.DataFrame) -> None:
        bars = rows[rows["series"] == "restored"]
        middle, width = (bars["first"] + bars["last"]) / 2, (bars["last"] - bars["first"] + 0.9) / 2
        ax.errorbar(middle, bars["delta"], error_bars(bars, "delta"), fmt="none", color=GREY)
        ax.hlines(bars["delta"], middle - width, middle + width, BLUE, lw=3, label="restored")
        _draw_levels(ax, rows, "Blocks given their pretrained weights")

    return Chart(_with_levels(scan, {"restored": scan["restored"]}), draw)


def components(data: Data) -> Chart:
    def draw(ax: Any, rows: pd.DataFrame) -> None:
        heads = int(rows["head"].max()) + 1
        grid = rows.fillna({"head": heads}).pivot(index="head", columns="layer", values="attribution")
        diverging(ax, grid, 0, "Estimated change in Δ when patched")
        ticks = range(0, heads, -(-heads // 12))
        ax.set_yticks([*ticks, heads], [*map(str, ticks), "MLP"])
        ax.set(xlabel="Block", ylabel="Head")
        ax.locator_params("x", integer=True)

    return Chart(_numbers(data["ranking"]), draw)


def has_scores(evaluation: Data) -> bool:
    return any(score["score"]["value"] is not None for score in evaluation["scores"])


def preservation(evaluation: Data) -> Chart:
    """Each benchmark's paired change or, of one model alone, its score."""
    if not has_scores(evaluation):
        raise InputError("No benchmark has a score for each item, so there is nothing to draw.")
    kind = "change" if any(score["change"]["value"] is not None for score in evaluation["scores"]) else "score"
    table = pd.DataFrame(
        {name: score[name] for name in ("benchmark", "model", "items", "metric", "status")}
        | interval(score[kind], kind)
        for score in evaluation["scores"]
    )

    def draw(ax: Any, rows: pd.DataFrame) -> None:
        places, labels = range(len(rows)), rows["benchmark"] + ", " + rows["metric"].replace("", "not checked")
        ax.errorbar(100 * rows[kind], places, xerr=100 * error_bars(rows, kind), fmt="o", color=BLUE, capsize=3)
        ax.set(xlabel="Score (%, with 95% interval)", ylabel="Benchmark", ylim=(len(rows) - 0.5, -0.5))
        if kind == "change":
            labels = rows["benchmark"] + ", " + rows["model"] + ": " + rows["status"]
            ax.axvline(0, color="black", lw=0.6)
            ax.axvline(-100 * evaluation["tolerance"], color=ORANGE, ls="--", label="tolerated drop")
            ax.set(xlabel="Change (points, with 95% interval)")
            legend_above(ax)
        ax.set_yticks(places, map(literal, labels))

    baseline = evaluation["scores"][0]["model"] if kind == "change" else None
    return Chart(table[table["model"] != baseline], draw)
