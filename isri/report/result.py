"""What every result has in common: it prints, renders in Jupyter, and turns into plain data."""

from __future__ import annotations

import dataclasses
import json
import math
from abc import ABC, abstractmethod
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from isri.escaping import as_text, printable

if TYPE_CHECKING:
    from isri.report.charts import Chart

FORMATS = ("png", "svg", "pdf", "csv")  # of a plot
PAGE, FIGURES = "report.html", "report-figures"


def plain(value: Any) -> Any:
    """The value in JSON's types. What could not be measured (NaN, an unbounded interval) is None."""
    if hasattr(value, "to_dict") and not isinstance(value, pd.DataFrame | pd.Series):
        return value.to_dict()
    if isinstance(value, pd.DataFrame):
        return plain(value.to_dict("records"))
    if dataclasses.is_dataclass(value):
        return {field.name: plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        return plain(value.tolist())
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return None if value is pd.NA or (isinstance(value, float) and not math.isfinite(value)) else value


class Result(ABC):
    @abstractmethod
    def headline(self) -> str:
        """The result in plain words."""

    @abstractmethod
    def table(self) -> pd.DataFrame:
        """The main figures."""

    @abstractmethod
    def to_dict(self) -> dict[str, Any]: ...

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2, allow_nan=False)

    def __repr__(self) -> str:
        table = self.table()
        body = "" if table.empty else table.to_string(index=False, na_rep="-", float_format="{:.2f}".format)
        return printable(f"{body}\n\n{self.headline()}".strip("\n"))

    def _shown(self) -> list[pd.DataFrame]:
        return [self.table()]

    def _repr_html_(self) -> str:
        style: dict[str, Any] = {"index": False, "na_rep": "-", "float_format": "{:.2f}".format}
        body = "".join(table.to_html(**style) for table in self._shown() if not table.empty)
        words = "".join(f'<p style="white-space:pre-wrap">{escape(line)}</p>' for line in self.headline().splitlines())
        return as_text(words + body)


class Plotted(Result):
    @property
    def drawable(self) -> bool:
        return True

    @abstractmethod
    def chart(self) -> Chart:
        """What `plot` draws."""

    def plot(self, ax: Any = None, **which: Any) -> Any:
        """Draw on matplotlib axes, by default new ones, and return them."""
        return self.chart(**which).on(ax)

    def save_plot(self, path: str | Path, **which: Any) -> None:
        """Write the plot as PNG, SVG or PDF, or its figures as CSV, by the file's ending."""
        self.chart(**which).save(Path(path))
