"""`Chart`: a table and how to draw it, so that a figure and its CSV file cannot differ.

matplotlib is imported only once something is drawn, because that takes a while.
"""

import io
import textwrap
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from isri.errors import InputError
from isri.escaping import printable, spreadsheet
from isri.files import write_bytes
from isri.progress import notice
from isri.report.result import FORMATS

# Okabe and Ito's colours, which colour-blind readers can tell apart. Series also differ in marker or line.
BLUE, ORANGE, GREEN, PURPLE, GREY, YELLOW, SKY = (
    "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#666666", "#E69F00", "#56B4E9",
)  # fmt: skip
COLOURS, MARKERS = (BLUE, ORANGE, GREEN, PURPLE, YELLOW, SKY, GREY, "black"), "os^vDPX*"
Data = Mapping[str, Any]

_FIGURE: dict[str, Any] = {"figsize": (7.5, 3.7), "layout": "constrained"}
_UNDATED = {"png": {"Software": None}, "svg": {"Date": None}, "pdf": {"CreationDate": None}}
# Text stays editable, and publishers refuse Type 3 fonts.
_FOR_PRINT: Any = {"svg.fonttype": "none", "svg.hashsalt": "isri", "pdf.fonttype": 42}
_LONGEST_LABEL = 48


@dataclass(frozen=True, eq=False)
class Chart:
    rows: pd.DataFrame
    draw: Callable[[Any, pd.DataFrame], object]

    def on(self, ax: Any = None) -> Any:
        if ax is None:
            from matplotlib import pyplot

            ax = pyplot.subplots(**_FIGURE)[1]
        ax.spines[["top", "right"]].set_visible(False)
        self.draw(ax, self.rows)
        return ax

    def files(self, formats: Sequence[str] = FORMATS) -> dict[str, bytes]:
        """By format. The same chart always gives the same bytes."""
        from matplotlib import rc_context
        from matplotlib.figure import Figure

        figure, found = self.on(Figure(**_FIGURE).subplots()).figure, {"csv": spreadsheet(self.rows).encode()}
        for format in (format for format in formats if format in _UNDATED):
            with rc_context(_FOR_PRINT), io.BytesIO() as file, warnings.catch_warnings(record=True) as caught:
                figure.savefig(file, format=format, dpi=200, metadata=_UNDATED[format])
                found[format] = file.getvalue()
            figure.set_layout_engine("none")  # laying out takes longer than drawing
            if format == "png" and any("missing from font" in str(each.message) for each in caught):
                notice(
                    "A label has letters that matplotlib's font lacks; use the SVG, or set font.family in matplotlibrc."
                )
        return {format: found[format] for format in formats}

    def named(self, stem: str) -> dict[str, bytes]:
        """A file for every format, by name."""
        return {f"{stem}.{format}": content for format, content in self.files().items()}

    def save(self, path: Path) -> None:
        if (format := path.suffix.lower()[1:]) not in FORMATS:
            raise InputError(f"{path.name} does not end in one of {', '.join(FORMATS)}.")
        write_bytes(path, self.files([format])[format])


def literal(text: str, width: int = _LONGEST_LABEL) -> str:
    """A label that matplotlib neither reads as mathematics nor, for a first underscore, leaves out of the legend."""
    lines = textwrap.wrap(printable(text), width, max_lines=-(-_LONGEST_LABEL // width) + 1, placeholder="…")
    return " " * text.lstrip().startswith("_") + "\n".join(lines).replace("$", r"\$")


def interval(estimate: Data, name: str) -> dict[str, Any]:
    """An `Estimate`, as plain data, in a table's columns."""
    values = (np.nan if estimate[key] is None else estimate[key] for key in ("value", "low", "high"))
    return dict(zip((name, "ci_low", "ci_high"), values, strict=True))


def error_bars(rows: pd.DataFrame, value: str) -> Any:
    return np.abs(rows[["ci_low", "ci_high"]].to_numpy(float).T - rows[value].to_numpy(float))


def diverging(ax: Any, table: pd.DataFrame, centre: float, label: str) -> None:
    """A heat map that is white at the centre, with its first row at the bottom."""
    reach = (table - centre).abs().max(axis=None)
    image = ax.imshow(table, "RdBu_r", vmin=centre - reach, vmax=centre + reach, aspect="auto", origin="lower")
    ax.figure.colorbar(image, ax=ax, label=label)


def legend_above(ax: Any, columns: int = 3, **style: Any) -> None:
    ax.legend(frameon=False, fontsize="small", ncols=columns, loc="lower center", bbox_to_anchor=(0.5, 1), **style)
