"""Figures, each drawn from a result's `to_dict()`. Colours are Okabe and Ito's, safe for colour-blind readers."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.colors import CenteredNorm, LogNorm
from matplotlib.ticker import MaxNLocator

BLUE, ORANGE, GREEN, PURPLE, GREY = "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#666666"
Data = Mapping[str, Any]


def axes(ax: Any) -> Any:
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(figsize=(7, 3.6), layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def literal(text: str) -> str:
    """Text that matplotlib will not read as mathematics."""
    return text.replace("$", r"\$")


def _frame(records: list[dict[str, Any]]) -> pd.DataFrame:
    return pd.DataFrame(records).astype(float)


def error_bars(value: Any, low: Any, high: Any) -> Any:
    return np.abs(np.array([low, high], dtype=float) - np.array(value, dtype=float))


def ratings(effects: Mapping[str, Data], ax: Any = None) -> Any:
    """Every item's rating by condition, with each condition's mean, for labelled effects."""
    ax, jitter, labels = axes(ax), np.random.default_rng(0), []
    for place, (label, effect) in enumerate(effects.items()):
        items, answered = pd.DataFrame(effect["ratings"]), effect["delta"] is not None
        labels.append(literal(label) + (f"\nΔ = {effect['delta']:+.2f}" if answered else "\nno usable answers"))
        for condition, shift, colour, marker in zip(effect["contrast"], (-0.2, 0.2), (ORANGE, BLUE), "o^", strict=True):
            values = items["rating"][(items["condition"] == condition) & answered].astype(float)
            x = place + shift + jitter.uniform(-0.1, 0.1, len(values))
            ax.scatter(
                x, values, 12, colour, marker=marker, alpha=0.55, lw=0, label=None if place else literal(condition)
            )
            ax.hlines(values.mean(), place + shift - 0.15, place + shift + 0.15, "black")
    ax.set_xticks(range(len(labels)), labels)
    ax.set(ylabel="Rating", xlim=(-0.6, len(labels) - 0.4))
    ax.legend(frameon=False, ncols=2, loc="lower center", bbox_to_anchor=(0.5, 1), markerscale=1.6)
    return ax


def differences(data: Data, ax: Any = None) -> Any:
    """Both difference matrices side by side, over the dimensions where the finetuned model's is largest."""
    ax = axes(ax)
    matrices = np.abs(np.array([data["pretrained"], data["finetuned"]], dtype=float))
    shown = np.argsort(-np.nan_to_num(matrices[1]).mean(0))[:64]
    joined = np.hstack([matrices[0][:, shown], np.full((matrices.shape[1], 2), np.nan), matrices[1][:, shown]])
    top = max(float(np.nanmax(joined)), 1e-6)
    image = ax.imshow(joined.clip(top / 1e3), "viridis", LogNorm(top / 1e3, top), aspect="auto", origin="lower")
    ax.set_xticks([len(shown) / 2, 1.5 * len(shown) + 2], ["pretrained", "finetuned"])
    ax.set(xlabel=f"The {len(shown)} residual dimensions that differ most", ylabel="Block")
    ax.yaxis.set_major_locator(MaxNLocator(integer=True))
    ax.figure.colorbar(image, ax=ax, label="|Difference between conditions|")
    return ax


def sweep(scan: Data, ax: Any = None) -> Any:
    ax = axes(ax)
    curves = ("sweep", BLUE, "pretrained into finetuned"), ("reverse", PURPLE, "finetuned into pretrained")
    for key, colour, label in curves:
        if scan[key]:
            rows = _frame(scan[key])
            ax.fill_between(rows["layer"], rows["ci_low"], rows["ci_high"], color=colour, alpha=0.2, lw=0)
            ax.plot(rows["layer"], rows["delta"], "o-", color=colour, ms=4, label=label)
            thin = rows[rows["coverage"] < 0.5]
            ax.plot(thin["layer"], thin["delta"], "o", color=colour, mfc="white", ms=4)
    if any(row["coverage"] < 0.5 for row in scan["sweep"] + scan["reverse"]):
        ax.plot([], [], "o", color=GREY, mfc="white", ms=4, label="coverage below 50%")
    for key, colour, style in (("finetuned", ORANGE, "--"), ("pretrained", GREEN, ":")):
        if scan[key]["delta"] is not None:
            ax.axhline(scan[key]["delta"], color=colour, ls=style, label=key)
    if scan["critical_layers"]:
        ax.axvline(scan["critical_layers"][0], color=GREY, lw=1, ls="-.", label="first critical layer")
    ax.axhline(0, color="black", lw=0.6)
    ax.set(xlabel="Block after which the residual is replaced", ylabel="Δ, with 95% interval")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.legend(frameon=False, fontsize="small", ncols=3, loc="lower center", bbox_to_anchor=(0.5, 1))
    return ax


def restored(scan: Data, ax: Any = None) -> Any:
    """Δ with the pretrained weights back in each window, drawn as a bar over its blocks."""
    ax, rows = axes(ax), _frame(scan["restored"])
    middle, width = (rows["first"] + rows["last"]) / 2, (rows["last"] - rows["first"] + 0.9) / 2
    ax.errorbar(
        middle, rows["delta"], error_bars(rows["delta"], rows["ci_low"], rows["ci_high"]), fmt="none", color=GREY
    )
    ax.hlines(rows["delta"], middle - width, middle + width, BLUE, lw=3)
    if scan["finetuned"]["delta"] is not None:
        ax.axhline(scan["finetuned"]["delta"], color=ORANGE, ls="--", label="finetuned")
        ax.legend(frameon=False, loc="lower center", bbox_to_anchor=(0.5, 1))
    ax.axhline(0, color="black", lw=0.6)
    ax.set(xlabel="Blocks given their pretrained weights", ylabel="Δ, with 95% interval")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    return ax


def components(data: Data, ax: Any = None) -> Any:
    ax = axes(ax)
    rows = _frame(data["ranking"])
    heads = int(rows["head"].max()) + 1
    grid = rows.fillna({"head": heads}).pivot(index="head", columns="layer", values="attribution")
    image = ax.imshow(grid, "RdBu_r", CenteredNorm(), aspect="auto", origin="lower")
    ticks = range(0, heads, -(-heads // 12))
    ax.set_yticks([*ticks, heads], [*map(str, ticks), "MLP"])
    ax.set(xlabel="Block", ylabel="Head")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.figure.colorbar(image, ax=ax, label="Estimated change in Δ when patched")
    return ax


def preservation(evaluation: Data, ax: Any = None) -> Any:
    ax = axes(ax)
    scores = [score for score in evaluation["scores"] if score["change"]["value"] is not None]
    value, low, high = (100 * np.array([s["change"][key] for s in scores]) for key in ("value", "low", "high"))
    ax.errorbar(value, range(len(scores)), xerr=error_bars(value, low, high), fmt="o", color=BLUE, capsize=3)
    ax.set_yticks(range(len(scores)), [literal(f"{s['benchmark']}, {s['model']}: {s['status']}") for s in scores])
    ax.axvline(0, color="black", lw=0.6)
    ax.axvline(-100 * evaluation["tolerance"], color=ORANGE, ls="--", label="tolerated drop")
    ax.set(xlabel="Change in accuracy (points, 95% interval)", ylim=(len(scores) - 0.5, -0.5))
    ax.legend(frameon=False, loc="lower center", bbox_to_anchor=(0.5, 1))
    return ax
