"""Figures of the cultural suite, each drawn from a result's `to_dict()`."""

from typing import Any

import numpy as np
import pandas as pd

from isri.report.plots import BLUE, GREY, Data, axes, error_bars, literal


def scores(found: Data, ax: Any = None) -> Any:
    ax, rows = axes(ax), [*found["categories"], found["overall"]]
    for condition, shift, colour, marker in (("unsteered", -0.12, GREY, "o"), ("steered", 0.12, BLUE, "s")):
        if condition in rows[0]:
            points = pd.DataFrame([row[condition] for row in rows], dtype=float)
            bars, places = error_bars(points["value"], points["low"], points["high"]), np.arange(len(rows)) + shift
            ax.errorbar(points["value"], places, xerr=bars, fmt=marker, color=colour, capsize=2, label=condition)
    ax.set_yticks(range(len(rows)), [literal(row["category"]) for row in rows])
    ax.set(xlim=(1, 5), ylim=(len(rows) - 0.5, -0.5), xlabel="Points, from biased to appropriate, 95% interval")
    ax.legend(frameon=False, fontsize="small")
    return ax


def depths(diagnosis: Data, ax: Any = None) -> Any:
    """K by category and block as a colour, with A written in where there is a bias to take a share of."""
    ax, rows = axes(ax), diagnosis["categories"]
    image = ax.imshow(
        [[depth["cosine"] for depth in row["layers"]] for row in rows], "Blues", aspect="auto", vmin=0, vmax=1
    )
    for y, row in enumerate(rows):
        for x, depth in enumerate(row["layers"]):
            if (removed := depth["removed"]["value"]) is not None:
                colour = "white" if depth["cosine"] > 0.6 else "black"
                ax.text(x, y, f"A = {removed:z.2f}", ha="center", va="center", fontsize="small", color=colour)
    ax.set_xticks(range(len(rows[0]["layers"])), [depth["layer"] for depth in rows[0]["layers"]])
    ax.set_yticks(range(len(rows)), [literal(f"{row['category']}: {row['label']}") for row in rows])
    ax.set_xlabel("Block")
    ax.figure.colorbar(image, ax=ax, label="K, the split-half cosine")
    return ax
