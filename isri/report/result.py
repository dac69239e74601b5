"""What every result has in common: it prints, renders in Jupyter, and turns into plain data."""

import dataclasses
import json
import math
import re
from abc import ABC, abstractmethod
from html import escape
from typing import Any

import numpy as np
import pandas as pd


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


def printable(text: str) -> str:
    """Text without the control characters through which a user's file or a model could drive a terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\N{REPLACEMENT CHARACTER}", text)


def spreadsheet(table: pd.DataFrame) -> pd.DataFrame:
    """The table with a quote before any text that a spreadsheet would run as a formula."""
    texts = table.select_dtypes(exclude="number")
    return table.assign(**texts.replace(r"^(?=\s*[=+\-@])", "'", regex=True))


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

    def _repr_html_(self) -> str:
        table = self.table().to_html(index=False, na_rep="-", float_format="{:.2f}".format)
        return "".join(f"<p>{escape(line)}</p>" for line in self.headline().splitlines()) + table
