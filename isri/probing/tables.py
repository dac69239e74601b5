"""The one reader of tables: CSV, TSV, JSON, JSON lines and Excel, as people really save them."""

import csv
import io
import re
import unicodedata
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd
from python_calamine import CalamineError, CalamineWorkbook

from isri.errors import InputError
from isri.files import check_size, checked, read_records, read_text

JSON, WORKBOOKS = (".json", ".jsonl", ".ndjson"), (".xlsx", ".xls", ".ods")
TABLES = (*JSON, *WORKBOOKS, ".csv", ".tsv")
MOST_ROWS = 200_000
_HEADER_WITHIN = 20  # rows; anything above the header is a title

Row = Sequence[Any]
Record = tuple[str, Row, Row]  # its place in the file, its names and its values


def column_name(header: Any) -> str:
    return re.sub(r"[\s_-]+", "_", cell_text(header).casefold())


def cell_text(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():  # spreadsheets store the id 7 as 7.0
        value = int(value)
    missing = value is None or value != value  # NaN
    return "" if missing else unicodedata.normalize("NFC", str(value)).replace("\N{NO-BREAK SPACE}", " ").strip()


def _header_row(grid: Iterable[Row], keys: Sequence[str]) -> int | None:
    rows = enumerate(islice(grid, _HEADER_WITHIN))
    return next((index for index, row in rows if {*keys} & {*map(column_name, row)}), None)


def _sheets(path: Path, keys: Sequence[str]) -> Iterator[tuple[int, Iterator[Row]]]:
    """Of each sheet that has a key: the index of its header, and its rows from there on."""
    try:
        if zipfile.is_zipfile(checked(path)):
            with zipfile.ZipFile(path) as archive:
                check_size(path, sum(member.file_size for member in archive.infolist()), " unpacked")
        book = CalamineWorkbook.from_path(path)
        named = (book.get_sheet_by_name(name, load_merged_cells=False) for name in book.sheet_names)
        sheets = [sheet.to_python(skip_empty_area=False) for sheet in named]
    except (CalamineError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} is not a readable workbook: {error}") from error
    for sheet in sheets:
        if (start := _header_row(sheet, keys)) is not None:
            yield start, iter(sheet[start:])


def _delimited(path: Path, lines: Iterable[str], delimiter: str, start: int) -> Iterator[Row]:
    reader, line = csv.reader(islice(lines, start, None), delimiter=delimiter, skipinitialspace=True, strict=True), 0
    try:
        for row in reader:
            yield row
            line = reader.line_num
    except csv.Error as error:
        raise InputError(f"{path}, line {start + line + 1}: {error}; check its quotation marks.") from error


def _text_grid(path: Path, keys: Sequence[str]) -> list[tuple[int, Iterator[Row]]]:
    """The same of a text file, under the delimiter with which the most of its header reads."""
    lines = io.StringIO(read_text(path))
    top, found = [line[:4096] for line in islice(lines, _HEADER_WITHIN)], []
    lines.seek(0)
    for delimiter in ",;\t|":
        head = [next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []) for line in top]
        found += [(-len(row), start, delimiter) for start, row in enumerate(head) if _header_row([row], keys) == 0][:1]
    return [(start, _delimited(path, lines, mark, start)) for _, start, mark in sorted(found, key=lambda f: f[:2])[:1]]


def _grid_records(path: Path, keys: Sequence[str]) -> Iterator[Record]:
    grids = list((_sheets if path.suffix.lower() in WORKBOOKS else _text_grid)(path, keys))
    named = " or ".join(keys)
    if len(grids) > 1:
        raise InputError(f"{path} has {len(grids)} sheets with a {named} column; save each as a file of its own.")
    if not grids:
        raise InputError(f"{path} has no header with a {named} column in its first {_HEADER_WITHIN} rows.")
    [(start, rows)] = grids
    header = tuple(next(rows))
    for number, row in enumerate(rows, start + 2):
        if len(row) > len(header) and any(map(cell_text, row[len(header) :])):
            raise InputError(f"{path}, row {number}: more cells than the header; quote text that holds a delimiter.")
        if row.count("") < len(row) and tuple(row) != header:
            yield f"row {number}", header, row


def _json_records(path: Path) -> Iterator[Record]:
    return ((place, tuple(record), [*record.values()]) for place, record in read_records(path, MOST_ROWS).items())


def read_table(path: Path, *keys: str, flat: Sequence[str] = ()) -> pd.DataFrame:
    """The table with a column among `keys`: trimmed strings under lower-case names, indexed by place in the file.

    The columns in `flat` must not hold JSON's lists or objects.
    """
    found = _json_records(path) if path.suffix.lower() in JSON else _grid_records(path, keys)
    if len(records := list(islice(found, MOST_ROWS + 1))) > MOST_ROWS:
        raise InputError(f"{path} has more than {MOST_ROWS:,} rows.")

    @cache
    def columns(header: Row) -> list[str]:
        names = list(map(column_name, header))
        for name in (name for name in names if name and names.count(name) > 1):
            raise InputError(f"{path} has two columns of one name, {name}.")
        return names

    rows = {}
    for place, header, values in records:
        row = {name: value for name, value in zip(columns(header), values, strict=False) if name}
        for name in (name for name in flat if isinstance(row.get(name), list | dict)):
            raise InputError(f"{path}, {place}: {name} must be text, not a {type(row[name]).__name__}.")
        if any((texts := {name: cell_text(value) for name, value in row.items()}).values()):
            rows[place] = texts
    if not rows:
        raise InputError(f"{path} has no rows.")
    return pd.DataFrame(list(rows.values()), index=list(rows)).fillna("")
