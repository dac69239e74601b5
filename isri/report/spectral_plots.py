"""Figures of spectral vectors and runs, each drawn from a result's `to_dict()`."""

from typing import Any

import pandas as pd

from isri.report.plots import BLUE, GREY, Data, axes


def energy(spectrum: Data, ax: Any = None) -> Any:
    ax, bands = axes(ax), pd.DataFrame(spectrum["bands"])
    for kept, colour, label in ((True, BLUE, "in the spectral vector"), (False, GREY, "masked")):
        ax.bar(*bands[bands["kept"] == kept][["band", "share"]].to_numpy().T, color=colour, label=label)
    shown = bands[:: -(-len(bands) // 12)]
    ax.set_xticks(shown["band"], ["mean", *(f"{period:.3g}" for period in shown["period"][1:])])
    ax.set(xlabel=f"Period in {spectrum['axis']} ({spectrum['transform']})", ylabel="Share of the contrast's energy")
    ax.legend(frameon=False, fontsize="small")
    return ax


def alignment(run: Data, ax: Any = None) -> Any:
    ax, values = axes(ax), pd.Series(run["history"]["alignment"], dtype=float).dropna()
    ax.plot(values.index + 1, values, "o-", color=BLUE, ms=3, label=run["recipe"]["method"])
    ax.axhline(0.5, color=GREY, ls=":", lw=1, label="lock-in")
    ax.set(xlabel="Step", ylabel="Alignment on held-out replies")
    ax.legend(frameon=False, fontsize="small")
    return ax
