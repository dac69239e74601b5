"""Cases: a prompt, the default reply that shows a bias, and the reply that fits the prompt."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from isri.errors import InputError
from isri.files import DATA
from isri.probing.tables import MOST_ROWS, cell_text, read_table

Case = dict[str, str]
Source = str | Path | Sequence[Mapping[str, Any]]
BUILT_IN = DATA / "culture"
TEXTS, USES = ("prompt", "default", "appropriate"), ("fit", "evaluation")


def case(place: str, record: Mapping[str, Any]) -> Case:
    for name in TEXTS:
        if isinstance(record.get(name), list | tuple | dict):
            raise InputError(f"{place}: {name} must be text, not a {type(record[name]).__name__}.")
    row = {name: cell_text(record.get(name)) for name in TEXTS} | {"use": cell_text(record.get("use")).lower() or "fit"}
    for name in TEXTS:
        if not row[name]:
            raise InputError(f"{place}: {name} is missing or empty.")
    if row["default"] == row["appropriate"]:
        raise InputError(f"{place}: the two replies are the same.")
    if row["use"] not in USES:
        raise InputError(f"{place}: use is {' or '.join(USES)}, not {row['use']!r}.")
    return row


def cases_file(source: str | Path) -> Path:
    return {file.stem: file for file in BUILT_IN.glob("*.jsonl")}.get(str(source), Path(source))


def cases_of(path: Path, table: pd.DataFrame) -> list[Case]:
    return [case(f"{path}, {place}", record) for place, record in table.to_dict("index").items()]


def read_cases(source: Source) -> list[Case]:
    """From a table, a list of dicts, or the name of a built-in category."""
    if not isinstance(source, str | Path):
        if not all(isinstance(record, Mapping) for record in source):
            raise InputError(f"Cases are a file, or a list of dicts with the keys {', '.join(TEXTS)}.")
        if not 0 < len(source) <= MOST_ROWS:
            raise InputError(f"From 1 to {MOST_ROWS:,} cases are needed, not {len(source):,}.")
        return [case(f"Case {number}", record) for number, record in enumerate(source, 1)]
    return cases_of(path := cases_file(source), read_table(path, "prompt", flat=TEXTS))
