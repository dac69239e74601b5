"""Reading users' text files, writing results without losing anything, and finding the package's own data."""

import gzip
import json
import os
import tempfile
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain, count, islice
from pathlib import Path
from typing import Any, TypeVar

from charset_normalizer import from_bytes
from pydantic import BaseModel, ValidationError

from isri.errors import InputError
from isri.progress import notice

DATA = Path(__file__).parent / "data"
LARGEST_FILE = 200 * 2**20
_ENCODINGS = ["utf_8", "utf_16"], ["cp1252"]
Form = TypeVar("Form", bound=BaseModel)


def shipped(name: str) -> Path:
    """A folder that the wheel carries inside the package, and a checkout has beside it."""
    return DATA / name if (DATA / name).is_dir() else DATA.parent.parent / name


def check_size(path: Path, size: int, state: str = "") -> None:
    if size > LARGEST_FILE:
        raise InputError(f"{path} is larger than {LARGEST_FILE // 2**20} MB{state}.")


def checked(path: Path) -> Path:
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    check_size(path, path.stat().st_size)
    return path


def read_text(path: Path) -> str:
    opener: Any = gzip.open if path.suffix == ".gz" else open
    try:
        with opener(checked(path), "rb") as file:
            check_size(path, len(content := file.read(LARGEST_FILE + 1)), " unpacked")
    except (OSError, EOFError) as error:
        raise InputError(f"Cannot read {path}: {error}.") from error
    # Nearly any bytes are valid Windows-1252, so it must not compete with UTF-8.
    matches = (from_bytes(content, cp_isolation=names, threshold=1.0).best() for names in _ENCODINGS)
    if (match := next((match for match in matches if match is not None), None)) is None:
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


def read_records(path: Path, most: int | None = None) -> dict[str, dict[str, Any]]:
    """The objects of a JSON array or of JSON lines, by where each stands in the file. Past `most`, one more is read."""
    text = read_text(path)
    whole, end = text.lstrip().startswith("["), most and most + 1
    lines = [(1, text)] if whole else ((n, line) for n, line in enumerate(text.split("\n"), 1) if line.strip())
    records: dict[str, Any] = {}
    for number, part in islice(lines, end):
        try:
            value = json.loads(part)
        except json.JSONDecodeError as error:
            raise InputError(f"{path}, line {number + error.lineno - 1}: not valid JSON ({error.msg}).") from error
        records |= (
            {f"record {n}": each for n, each in enumerate(value[:end], 1)} if whole else {f"line {number}": value}
        )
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


def unused(path: Path, endings: Sequence[str] = ()) -> Path:
    """The path, or else the first of name-2, name-3 and so on, that is free under these other endings too."""
    candidates = chain([path], (path.with_stem(f"{path.stem}-{number}") for number in count(2)))
    suffixes = [path.suffix, *(f".{ending}" for ending in endings)]
    return next(each for each in candidates if not any(each.with_suffix(suffix).exists() for suffix in suffixes))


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


def write_bytes(path: Path, content: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        write_bytes(folder / name, content)


@contextmanager
def filling(folder: Path) -> Iterator[Path]:
    """A hidden folder to write to, whose files move into `folder` only if nothing is raised."""
    with tempfile.TemporaryDirectory(dir=folder, prefix=".partial-") as scratch:
        yield Path(scratch)
        for path in Path(scratch).iterdir():
            path.rename(folder / path.name)
