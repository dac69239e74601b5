"""The charts of steering, each made from a result's `to_dict()`."""

from collections.abc import Sequence
from itertools import cycle
from typing import Any

import pandas as pd

from isri.report.charts import (
    BLUE,
    COLOURS,
    GREY,
    MARKERS,
    ORANGE,
    Chart,
    Data,
    diverging,
    error_bars,
    interval,
    legend_above,
    literal,
)

_LINEAR_KL = 1e-4


def costs(comparison: Data) -> Chart:
    """The first row is the unsteered model. Each method then has its own strength, and any weaker ones."""
    trials, budget = comparison["trials"], comparison["budget"]
    records = [{"method": "unsteered", "share": 0.0, "kl": 0.0} | interval(trials[0]["before"]["left"], "left")]
    for trial in trials:
        about, (own, *weaker) = {"method": trial["label"], "costs": "; ".join(trial["costs"])}, trial["curve"]
        records += [about | point for point in (own | interval(trial["after"]["left"], "left"), *weaker)]

    def draw(ax: Any, rows: pd.DataFrame) -> None:
        methods = rows[1:].groupby("method", sort=False)
        for (method, curve), colour, marker in zip(methods, cycle(COLOURS), cycle(MARKERS)):
            own, costly = curve[:1], bool(curve["costs"].iloc[0])
            style = {"fmt": marker, "color": colour, "mfc": "white" if costly else colour, "capsize": 2}
            ax.plot(curve["kl"], curve["left"], ".-", color=colour, lw=1, ms=4)
            label = literal(str(method)) + " (at a cost)" * costly
            ax.errorbar(own["kl"], own["left"], error_bars(own, "left"), label=label, **style)
        ax.axhline(rows["left"][0], color=GREY, ls="--", lw=1, label="unsteered")
        if budget:
            ax.axvline(budget, color=GREY, ls=":", lw=1, label="KL budget")
        ax.set_xscale("symlog", linthresh=_LINEAR_KL)
        ax.set_xlim(max(0, rows["kl"][1:].min()) / 2, 2 * max(rows["kl"].max(), budget or 0, _LINEAR_KL))
        task = trials[0]["record"]["task"]
        left = f"|{task['measure']}|" if task["balanced"] else f"1 − {task['measure']}"
        ax.set(xlabel="KL from the unsteered model on chat text (nats a token)", ylabel=f"Left: {left}, 95% interval")
        ax.set_ylim(bottom=-0.04 * ax.get_ylim()[1])
        ax.legend(frameon=False, fontsize="small", loc="center left", bbox_to_anchor=(1, 0.5))

    return Chart(pd.DataFrame(records), draw)


def grid(cells: Sequence[Data], across: str, up: str, value: str, label: str, centre: float) -> Chart:
    """A value by layer and strength, coloured by its change from the unsteered one. Flags are written in."""

    def draw(ax: Any, rows: pd.DataFrame) -> None:
        table = rows.pivot(index=up, columns=across, values=value)[rows[across].unique()].astype(float)
        diverging(ax, table, centre, f"{literal(label)}; white is unsteered")
        for row in rows.to_dict("records") if "flags" in rows else ():
            place = table.columns.get_loc(row[across]), table.index.get_loc(row[up])
            box = {"facecolor": "white", "alpha": 0.7, "lw": 0, "pad": 1}
            ax.text(*place, row["flags"].replace(", ", "\n"), ha="center", va="center", fontsize="x-small", bbox=box)
        ticks = range(0, table.shape[1], -(-table.shape[1] // 16))
        ax.set_xticks(ticks, [str(table.columns[tick]) for tick in ticks])
        ax.set_yticks(range(len(table)), [f"{strength:g}" for strength in table.index])
        ax.set(xlabel="Block", ylabel="Strength")

    return Chart(pd.DataFrame(cells).drop_duplicates([across, up]).assign(unsteered=centre), draw)


def cases(records: Sequence[Data], thresholds: tuple[float, float]) -> Chart:
    def draw(ax: Any, rows: pd.DataFrame) -> None:
        ax.fill_between([thresholds[0], 1], thresholds[1], 1, color=GREY, alpha=0.15, lw=0, label="predicted to steer")
        for outcome, colour, marker, label in ((True, ORANGE, "o", "steered"), (False, BLUE, "x", "did not")):
            chosen = rows[rows["steers"] == outcome]
            ax.scatter(chosen["cosine"], chosen["sigma"], 24, colour, marker=marker, label=label)
        ax.set(xlabel="Split-half cosine", ylabel="σ")
        legend_above(ax)

    return Chart(pd.DataFrame(records), draw)
