"""The charts of spectral vectors and runs, each made from a result's `to_dict()`."""

from typing import Any

import pandas as pd

from isri.report.charts import BLUE, GREY, Chart, Data, legend_above
from isri.thresholds import LOCKED


def energy(spectrum: Data) -> Chart:
    def draw(ax: Any, bands: pd.DataFrame) -> None:
        for kept, colour, hatch, label in ((True, BLUE, "", "in the spectral vector"), (False, GREY, "//", "masked")):
            ax.bar(
                *bands[bands["kept"] == kept][["band", "share"]].to_numpy().T, color=colour, hatch=hatch, label=label
            )
        shown = bands[:: -(-len(bands) // 12)]
        ax.set_xticks(shown["band"], ["mean", *(f"{period:.3g}" for period in shown["period"][1:])])
        ax.set(
            xlabel=f"Period in {spectrum['axis']} ({spectrum['transform']})", ylabel="Share of the contrast's energy"
        )
        legend_above(ax)

    return Chart(pd.DataFrame(spectrum["bands"]), draw)


def alignment(run: Data) -> Chart:
    def draw(ax: Any, rows: pd.DataFrame) -> None:
        ax.plot(rows["step"], rows["alignment"], "o-", color=BLUE, ms=3, label=run["recipe"]["method"])
        ax.axhline(LOCKED, color=GREY, ls=":", lw=1, label="lock-in")
        ax.set(xlabel="Step", ylabel="Alignment on held-out replies")
        legend_above(ax)

    steps = enumerate(run["history"]["alignment"], 1)
    return Chart(pd.DataFrame(steps, columns=["step", "alignment"]).dropna(), draw)
