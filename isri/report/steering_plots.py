"""Figures of steering, each drawn from a result's `to_dict()`."""

from collections.abc import Sequence
from itertools import cycle
from typing import Any

import pandas as pd
from matplotlib.colors import CenteredNorm

from isri.report.plots import BLUE, GREEN, GREY, ORANGE, PURPLE, Data, axes, error_bars, literal

_COLOURS = BLUE, ORANGE, GREEN, PURPLE, "#E69F00", "#56B4E9", GREY, "black"
_LINEAR_KL = 1e-4


def costs(comparison: Data, ax: Any = None) -> Any:
    ax, first = axes(ax), comparison["trials"][0]
    for trial, colour, marker in zip(comparison["trials"], cycle(_COLOURS), cycle("os^vDPX*")):
        left, curve = trial["after"]["left"], pd.DataFrame(trial["curve"])
        ax.plot(curve["kl"], curve["left"], ".-", color=colour, lw=1, ms=4)
        bars = error_bars([left["value"]], [left["low"]], [left["high"]])
        label, face = (
            literal(trial["label"]) + " (at a cost)" * bool(trial["costs"]),
            "white" if trial["costs"] else colour,
        )
        ax.errorbar(
            trial["kl"]["value"], left["value"], bars, fmt=marker, color=colour, mfc=face, capsize=2, label=label
        )
    ax.axhline(first["before"]["left"]["value"], color=GREY, ls="--", lw=1, label="unsteered")
    if comparison["budget"]:
        ax.axvline(comparison["budget"], color=GREY, ls=":", lw=1, label="KL budget")
    spent = [point["kl"] for trial in comparison["trials"] for point in trial["curve"]]
    ax.set_xscale("symlog", linthresh=_LINEAR_KL)
    ax.set_xlim(max(0, min(spent)) / 2, 2 * max(*spent, comparison["budget"] or 0, _LINEAR_KL))
    task = first["record"]["task"]
    left = f"|{task['measure']}|" if task["balanced"] else f"1 − {task['measure']}"
    ax.set(xlabel="KL from the unsteered model on chat text (nats a token)", ylabel=f"Left: {left}, 95% interval")
    ax.set_ylim(bottom=-0.04 * ax.get_ylim()[1])
    ax.legend(frameon=False, fontsize="small", loc="center left", bbox_to_anchor=(1, 0.5))
    return ax


def grid(cells: Sequence[Data], across: str, up: str, value: str, label: str, centre: float, ax: Any = None) -> Any:
    """A value by layer and strength, coloured by its change from the unsteered one. Flags are written in."""
    ax, rows = axes(ax), pd.DataFrame(cells).drop_duplicates([across, up])
    table = rows.pivot(index=up, columns=across, values=value)[rows[across].unique()].astype(float)
    image = ax.imshow(table, "RdBu_r", CenteredNorm(centre), aspect="auto", origin="lower")
    for row in rows.to_dict("records") if "flags" in rows else ():
        place = table.columns.get_loc(row[across]), table.index.get_loc(row[up])
        box = {"facecolor": "white", "alpha": 0.7, "lw": 0, "pad": 1}
        ax.text(*place, row["flags"].replace(", ", "\n"), ha="center", va="center", fontsize="x-small", bbox=box)
    ticks = range(0, table.shape[1], -(-table.shape[1] // 16))
    ax.set_xticks(ticks, [str(table.columns[tick]) for tick in ticks])
    ax.set_yticks(range(len(table)), [f"{strength:g}" for strength in table.index])
    ax.set(xlabel="Block", ylabel="Strength")
    ax.figure.colorbar(image, ax=ax, label=literal(label))
    return ax


def cases(rows: Sequence[Data], thresholds: tuple[float, float], ax: Any = None) -> Any:
    ax, table = axes(ax), pd.DataFrame(rows)
    ax.fill_between([thresholds[0], 1], thresholds[1], 1, color=GREY, alpha=0.15, lw=0, label="predicted to steer")
    for outcome, colour, marker, label in ((True, ORANGE, "o", "steered"), (False, BLUE, "x", "did not")):
        chosen = table[table["steers"] == outcome]
        ax.scatter(chosen["cosine"], chosen["sigma"], 24, colour, marker=marker, label=label)
    ax.set(xlabel="Split-half cosine", ylabel="σ")
    ax.legend(frameon=False, ncols=3, loc="lower center", bbox_to_anchor=(0.5, 1))
    return ax
