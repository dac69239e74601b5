"""The one reader of tables: CSV, TSV, JSON, JSON lines and Excel, as people really save them."""

import csv
import io
import re
import unicodedata
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import islice
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from python_calamine import CalamineError, CalamineWorkbook

from isri.errors import InputError
from isri.reading import check_size, checked, read_records, read_text

JSON, WORKBOOKS = (".json", ".jsonl", ".ndjson"), (".xlsx", ".xlsm", ".xls", ".ods")
TABLES = (*JSON, *WORKBOOKS, ".csv", ".tsv")
MOST_ROWS = 200_000
_MOST_CELLS = 50 * MOST_ROWS  # of a sheet, whose empty cells take memory too
_HEADER_WITHIN = 20  # rows; anything above the header is a title

Row = Sequence[Any]
Record = tuple[str, Row, Row]  # its place in the file, its names and its values


class Grid(NamedTuple):
    start: int  # the header's index
    header: tuple[Any, ...]
    rows: Iterator[Row]  # below it


def column_name(header: Any) -> str:
    return re.sub(r"[\s_-]+", "_", cell_text(header).casefold())


def cell_text(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():  # spreadsheets store the id 7 as 7.0
        value = int(value)
    missing = value is None or value != value  # NaN
    return "" if missing else unicodedata.normalize("NFC", str(value)).replace("\N{NO-BREAK SPACE}", " ").strip()


def _header_row(grid: Iterable[Row], keys: Sequence[str]) -> int | None:
    """The first row that has a key. One with nothing else in it may be a title, so it comes last."""
    names = [{*map(column_name, row)} - {""} for row in islice(grid, _HEADER_WITHIN)]
    found = (index for index, row in enumerate(names) if row & {*keys})
    return min(found, key=lambda index: len(names[index]) == 1, default=None)


def _cells(path: Path, sheet: Any) -> list[list[Any]]:
    rows, columns = (last + 1 for last in sheet.end or (0, 0))
    if rows * columns > _MOST_CELLS:
        raise InputError(
            f"{path}: the sheet {sheet.name} reaches row {rows:,} and column {columns:,}; that is too far."
        )
    return sheet.to_python(skip_empty_area=False)


def _sheets(path: Path, keys: Sequence[str]) -> list[Grid]:
    try:
        if zipfile.is_zipfile(checked(path)):
            with zipfile.ZipFile(path) as archive:
                check_size(path, sum(member.file_size for member in archive.infolist()), " unpacked")
        book = CalamineWorkbook.from_path(path)
        sheets = [_cells(path, book.get_sheet_by_name(name, load_merged_cells=False)) for name in book.sheet_names]
    except (CalamineError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} is not a readable workbook: {error}") from error
    starts = ((_header_row(sheet, keys), sheet) for sheet in sheets)
    return [Grid(start, tuple(sheet[start]), iter(sheet[start + 1 :])) for start, sheet in starts if start is not None]


def _delimited(path: Path, lines: Iterable[str], delimiter: str, start: int) -> Iterator[Row]:
    reader, line = csv.reader(islice(lines, start, None), delimiter=delimiter, skipinitialspace=True, strict=True), 0
    try:
        for row in reader:
            yield row
            line = reader.line_num
    except csv.Error as error:
        raise InputError(f"{path}, line {start + line + 1}: {error}; check its quotation marks.") from error


def _text_grid(path: Path, keys: Sequence[str]) -> list[Grid]:
    """Under the delimiter that gives the widest header."""
    lines = io.StringIO(read_text(path))
    top, found = [line[:4096] for line in islice(lines, _HEADER_WITHIN)], []
    for delimiter in ",;\t|":
        head = [next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []) for line in top]
        if (start := _header_row(head, keys)) is not None:
            found.append((len(head[start]), start, delimiter))
    if not found:
        return []
    _, start, delimiter = max(found, key=itemgetter(0))
    lines.seek(0)
    # A quoted title of several lines is one row.
    above = len(list(csv.reader(islice(lines, start), delimiter=delimiter, skipinitialspace=True)))
    lines.seek(0)
    header = next(rows := _delimited(path, lines, delimiter, start))
    while not header[-1].strip():  # or text with a delimiter in it could spill into a nameless last column
        header = header[:-1]
    return [Grid(above, tuple(header), rows)]


def _grid_records(path: Path, keys: Sequence[str]) -> Iterator[Record]:
    grids = list((_sheets if path.suffix.lower() in WORKBOOKS else _text_grid)(path, keys))
    named = " or ".join(keys)
    if len(grids) > 1:
        raise InputError(f"{path} has {len(grids)} sheets with a {named} column; save each as a file of its own.")
    if not grids:
        raise InputError(f"{path} has no header with a {named} column in its first {_HEADER_WITHIN} rows.")
    [(start, header, rows)] = grids
    for number, row in enumerate(rows, start + 2):
        if len(row) > len(header) and any(map(cell_text, row[len(header) :])):
            raise InputError(f"{path}, row {number}: more cells than the header; quote text that holds a delimiter.")
        if row.count("") < len(row) and tuple(row[: len(header)]) != header:
            yield f"row {number}", header, row


def _json_records(path: Path) -> Iterator[Record]:
    return ((place, tuple(record), [*record.values()]) for place, record in read_records(path, MOST_ROWS).items())


def read_table(path: Path, *keys: str, flat: Sequence[str] = ()) -> pd.DataFrame:
    """The table with a column among `keys`: trimmed strings under lower-case names, indexed by place in the file.

    The columns in `flat` must not hold JSON's lists or objects.
    """
    found = _json_records(path) if path.name.lower().removesuffix(".gz").endswith(JSON) else _grid_records(path, keys)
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
