"""The charts of the cultural suite, each made from a result's `to_dict()`."""

from typing import Any

import numpy as np
import pandas as pd

from isri.report.charts import BLUE, GREY, Chart, Data, error_bars, interval, legend_above, literal

_CONDITIONS = {"unsteered": (-0.12, GREY, "o"), "steered": (0.12, BLUE, "s")}


def scores(found: Data) -> Chart:
    table = pd.DataFrame(
        {"category": row["category"], "condition": condition} | interval(row[condition], "points")
        for row in (*found["categories"], found["overall"])
        for condition in _CONDITIONS
        if condition in row
    )

    def draw(ax: Any, rows: pd.DataFrame) -> None:
        for condition, own in rows.groupby("condition", sort=False):
            shift, colour, marker = _CONDITIONS[str(condition)]
            bars, places = error_bars(own, "points"), np.arange(len(own)) + shift
            ax.errorbar(own["points"], places, xerr=bars, fmt=marker, color=colour, capsize=2, label=condition)
        ax.set_yticks(range(len(own)), map(literal, own["category"]))
        ax.set(xlim=(1, 5), xlabel="Points, from biased to appropriate, with 95% interval")
        ax.set(ylim=(len(own) - 0.5, -0.5), ylabel="Category")
        legend_above(ax)

    return Chart(table, draw)


def depths(diagnosis: Data) -> Chart:
    """K by category and block as a colour, with A written in where there is a bias to take a share of."""
    table = pd.DataFrame(
        {"category": row["category"], "label": row["label"], "layer": depth["layer"], "K": depth["cosine"]}
        | interval(depth["removed"], "A")
        for row in diagnosis["categories"]
        for depth in row["layers"]
    )

    def draw(ax: Any, rows: pd.DataFrame) -> None:
        (xs, layers), (ys, names) = pd.factorize(rows["layer"]), pd.factorize(rows["category"] + ": " + rows["label"])
        image = ax.imshow(rows["K"].to_numpy(float).reshape(len(names), -1), "Blues", aspect="auto", vmin=0, vmax=1)
        for cell in rows.assign(x=xs, y=ys).dropna(subset="A").to_dict("records"):
            text, colour = "A = {A:z.2f}\n[{ci_low:z.2f}, {ci_high:z.2f}]".format_map(cell), "wk"[cell["K"] <= 0.6]
            ax.text(cell["x"], cell["y"], text, ha="center", va="center", fontsize="x-small", color=colour)
        ax.set_xticks(range(len(layers)), layers)
        ax.set_yticks(range(len(names)), map(literal, names))
        ax.set(xlabel="Block", ylabel="Category")
        ax.figure.colorbar(image, ax=ax, label="K, the split-half cosine")

    return Chart(table, draw)
