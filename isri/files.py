"""Where files go: the package's own data, and results, written without losing anything."""

import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain, count
from pathlib import Path

from isri.errors import InputError
from isri.progress import notice

DATA = Path(__file__).parent / "data"


def shipped(name: str) -> Path:
    """A folder that the wheel carries inside the package, and a checkout has beside it."""
    return DATA / name if (DATA / name).is_dir() else DATA.parent.parent / name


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
