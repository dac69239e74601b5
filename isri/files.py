"""Reading users' text files, writing results without losing anything, and finding the package's own data."""

import json
import os
import tomllib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, count
from pathlib import Path
from typing import Any, TypeVar

from charset_normalizer import from_bytes
from pydantic import BaseModel, ValidationError

from isri.errors import InputError
from isri.progress import notice

DATA = Path(__file__).parent / "data"
LARGEST_FILE = 200 * 2**20
Form = TypeVar("Form", bound=BaseModel)


def shipped(name: str) -> Path:
    """A folder that the wheel carries inside the package, and a checkout has beside it."""
    return DATA / name if (DATA / name).is_dir() else DATA.parent.parent / name


def checked(path: Path) -> Path:
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    if path.stat().st_size > LARGEST_FILE:
        raise InputError(f"{path} is larger than {LARGEST_FILE // 2**20} MB.")
    return path


def read_text(path: Path) -> str:
    match = from_bytes(checked(path).read_bytes(), cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1.0).best()
    if match is None:
        raise InputError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252.")
    return str(match).replace("\r\n", "\n").replace("\r", "\n")


def read_settings(form: type[Form], source: Path | dict[str, Any], name: str = "The settings") -> Form:
    """A TOML file, or its content, checked against a form."""
    try:
        return form(**(source if isinstance(source, dict) else tomllib.loads(read_text(source))))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{source} is not valid TOML: {error}") from error
    except ValidationError as error:
        causes = "; ".join(f"{'.'.join(map(str, e['loc']))}: {e['msg'].lower()}" for e in error.errors())
        raise InputError(f"{name if isinstance(source, dict) else source}: {causes}.") from error


def read_records(path: Path) -> dict[str, dict[str, Any]]:
    """The objects of a JSON array or of JSON lines, by where each stands in the file."""
    text = read_text(path)
    whole = text.lstrip().startswith("[")
    records = {}
    for number, part in [(1, text)] if whole else enumerate(text.split("\n"), 1):
        try:
            value = json.loads(part) if part.strip() else None
        except json.JSONDecodeError as error:
            raise InputError(f"{path}, line {number + error.lineno - 1}: not valid JSON ({error.msg}).") from error
        if isinstance(value, list) and whole:
            records = {f"record {index}": record for index, record in enumerate(value, 1)}
        elif value is not None:
            records[f"line {number}"] = value
    for place, record in records.items():
        if not isinstance(record, dict):
            raise InputError(f"{path}, {place}: expected an object with named fields.")
    return records


def output_folder(folder: str | Path, *, empty: bool = False) -> Path:
    """Create a folder for results. Called before long work, so that a bad path costs nothing."""
    path = Path(folder)
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write to {path}: {error.strerror}.") from error
    if empty and any(path.iterdir()):
        raise InputError(f"{path} is not empty; choose a new folder, so that nothing in it is overwritten.")
    return path


def unused(path: Path) -> Path:
    """The path or, if something is there, the first of name-2, name-3 and so on that is free."""
    numbered = (path.with_stem(f"{path.stem}-{number}") for number in count(2))
    return next(candidate for candidate in chain([path], numbered) if not candidate.exists())


def archive(folder: Path, names: Sequence[str]) -> None:
    """Move whichever of these files are in the folder into a new subfolder."""
    if earlier := [folder / name for name in names if (folder / name).exists()]:
        aside = output_folder(unused(folder / "earlier"))
        for path in earlier:
            path.rename(aside / path.name)
        notice(f"Moved the earlier {', '.join(path.name for path in earlier)} to {aside}")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write to, which takes the place of `path` only once it is whole."""
    partial = output_folder(path.parent) / f".{path.name}.{os.getpid()}.partial"
    try:
        yield partial
        with partial.open("r+b") as file:
            os.fsync(file)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")
