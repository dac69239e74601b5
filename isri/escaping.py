"""Keeping the text of a user's file or a model mere text, wherever it is shown."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd

_CONTROL, _STRAY = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]"), "\N{REPLACEMENT CHARACTER}"
_FORMULA = re.compile(r"^(?=\s*[=+\-@])|(?<=[;\t])(?=\s*[=@])")  # in some countries a semicolon starts a cell


def printable(text: str) -> str:
    """Text without the control characters that drive a terminal, or that no SVG file may hold."""
    return _CONTROL.sub(_STRAY, text)


def as_text(html: str) -> str:
    """Escaped HTML in which Jupyter will not typeset $...$ as mathematics."""
    return f'<div class="tex2jax_ignore mathjax_ignore">{html}</div>'


def spreadsheet(table: pd.DataFrame) -> str:
    """The table as CSV, with a quote before any text that a spreadsheet would run as a formula."""
    texts = (
        table.select_dtypes(exclude="number").replace(_CONTROL, _STRAY, regex=True).replace(_FORMULA, "'", regex=True)
    )
    return table.assign(**texts).to_csv(index=False, lineterminator="\n")
