"""Reading users' text files, however they were saved."""

import gzip
import tomllib
import zlib
from itertools import islice
from pathlib import Path
from typing import Any

from charset_normalizer import from_bytes
from pydantic import BaseModel, ValidationError
from pydantic_core import from_json

from isri.errors import InputError

LARGEST_FILE = 200 * 2**20


def check_size(path: Path, size: int, state: str = "") -> None:
    if size > LARGEST_FILE:
        raise InputError(f"{path} is larger than {LARGEST_FILE // 2**20} MB{state}.")


def checked(path: Path) -> Path:
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    check_size(path, path.stat().st_size)
    return path


def _refuse_damaged_utf_8(path: Path, content: bytes) -> None:
    """Nearly any bytes are valid Windows-1252, so one stray byte would garble every other accent in the file."""
    text, stray = content.decode(errors="replace"), "\N{REPLACEMENT CHARACTER}"
    if len(text) - len(text.encode("ascii", "ignore")) >= 2 * text.count(stray):
        line = text.partition(stray)[0].count("\n") + 1
        raise InputError(f"{path}, line {line}: a character is not in UTF-8, as the others are; type it anew.")


def read_text(path: Path) -> str:
    opener: Any = gzip.open if path.suffix == ".gz" else open
    try:
        with opener(checked(path), "rb") as file:
            check_size(path, len(content := file.read(LARGEST_FILE + 1)), " unpacked")
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {error}.") from error
    if (match := from_bytes(content, cp_isolation=["utf_8", "utf_16"], threshold=1.0).best()) is None:
        _refuse_damaged_utf_8(path, content)
        if (match := from_bytes(content, cp_isolation=["cp1252"], threshold=1.0).best()) is None:
            raise InputError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252.")
    return str(match).replace("\r\n", "\n").replace("\r", "\n")


def read_settings[Form: BaseModel](form: type[Form], source: Path | dict[str, Any], name: str = "The settings") -> Form:
    """A TOML file, or its content, checked against a form."""
    try:
        return form(**(source if isinstance(source, dict) else tomllib.loads(read_text(source))))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{source} is not valid TOML: {error}") from error
    except ValidationError as error:
        causes = "; ".join(f"{'.'.join(map(str, e['loc']))}: {e['msg'].lower()}" for e in error.errors())
        raise InputError(f"{name if isinstance(source, dict) else source}: {causes}.") from error


def read_records(path: Path, most: int | None = None) -> dict[str, dict[str, Any]]:
    """The objects of a JSON array or of JSON lines, by where each stands in the file. Past `most`, one more is read."""
    text = read_text(path)
    whole, end = text.lstrip().startswith("["), most and most + 1
    lines = [(1, text)] if whole else ((n, line) for n, line in enumerate(text.split("\n"), 1) if line.strip())
    records: dict[str, Any] = {}
    for number, part in islice(lines, end):
        try:
            value = from_json(part)
        except ValueError as error:
            expected = "not valid JSON" if whole else f"line {number}: not valid JSON, of a list or one object a line"
            raise InputError(f"{path}, {expected} ({error}).") from error
        records |= (
            {f"record {n}": each for n, each in enumerate(value[:end], 1)} if whole else {f"line {number}": value}
        )
    for place, record in records.items():
        if not isinstance(record, dict):
            raise InputError(f"{path}, {place}: expected an object with named fields.")
    return records
