"""The one reader of tables: CSV, TSV, JSON, JSON lines and Excel, as people really save them."""

import csv
import io
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from python_calamine import CalamineError, CalamineWorkbook

from isri.errors import InputError
from isri.files import checked, read_records, read_text

JSON = ".json", ".jsonl", ".ndjson"
MOST_ROWS = 200_000
_HEADER_WITHIN = 20  # rows; anything above the header is a title


def column_name(header: Any) -> str:
    return re.sub(r"[\s_-]+", "_", cell_text(header).casefold())


def cell_text(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():  # spreadsheets store the id 7 as 7.0
        value = int(value)
    missing = value is None or value != value  # NaN
    return "" if missing else unicodedata.normalize("NFC", str(value)).replace("\N{NO-BREAK SPACE}", " ").strip()


def _header_row(grid: Sequence[Sequence[Any]], keys: Sequence[str]) -> int | None:
    return next((index for index, row in enumerate(grid[:_HEADER_WITHIN]) if {*keys} & {*map(column_name, row)}), None)


def _grids(path: Path, keys: Sequence[str]) -> list[Sequence[Sequence[Any]]]:
    """The sheets of a workbook, or a text file under the delimiter with which its header reads, that have a key."""
    if path.suffix.lower() in (".xlsx", ".xls", ".ods"):
        try:
            book = CalamineWorkbook.from_path(checked(path))
            sheets = [book.get_sheet_by_name(name).to_python(skip_empty_area=False) for name in book.sheet_names]
        except CalamineError as error:
            raise InputError(f"{path} is not a readable workbook: {error}") from error
        return [sheet for sheet in sheets if _header_row(sheet, keys) is not None]
    text = read_text(path)
    for delimiter in ",;\t|":
        head = [next(csv.reader([line[:4096]], delimiter=delimiter)) for line in text.split("\n", _HEADER_WITHIN)[:-1]]
        if _header_row(head, keys) is not None:
            reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
            try:
                return [list(reader)]
            except csv.Error as error:
                raise InputError(f"{path}, line {reader.line_num}: {error}; check its quotation marks.") from error
    return []


def _grid_records(path: Path, keys: Sequence[str]) -> dict[str, list[tuple[Any, Any]]]:
    grids = _grids(path, keys)
    if len(grids) > 1:
        raise InputError(
            f"{path} has {len(grids)} sheets with a {' or '.join(keys)} column; save each as a file of its own."
        )
    start = _header_row(grids[0], keys) if grids else None
    if start is None:
        raise InputError(f"{path} has no header with a {' or '.join(keys)} column, followed by rows.")
    header, records = grids[0][start], {}
    for number, row in enumerate(grids[0][start + 1 :], start + 2):
        if any(map(cell_text, row[len(header) :])):
            raise InputError(f"{path}, row {number}: more cells than the header; quote text that holds a delimiter.")
        if list(row) != list(header):
            records[f"row {number}"] = list(zip(header, row, strict=False))
    return records


def read_table(path: Path, *keys: str, flat: Sequence[str] = ()) -> pd.DataFrame:
    """The table with a column among `keys`: trimmed strings under lower-case names, indexed by place in the file.

    The columns in `flat` must not hold JSON's lists or objects.
    """
    if path.suffix.lower() in JSON:
        records = {place: list(record.items()) for place, record in read_records(path).items()}
    else:
        records = _grid_records(path, keys)
    if len(records) > MOST_ROWS:
        raise InputError(f"{path} has more than {MOST_ROWS:,} rows.")
    rows = {}
    for place, record in records.items():
        for name, value in record:
            if isinstance(value, list | dict) and column_name(name) in flat:
                raise InputError(f"{path}, {place}: {name} must be text, not a {type(value).__name__}.")
        cells = [(column_name(name), cell_text(value)) for name, value in record if column_name(name)]
        if len(row := dict(cells)) < len(cells):
            raise InputError(f"{path} has two columns of one name, among {', '.join(name for name, _ in cells)}.")
        if any(row.values()):
            rows[place] = row
    if not rows:
        raise InputError(f"{path} has no rows.")
    return pd.DataFrame(list(rows.values()), index=list(rows)).fillna("")
