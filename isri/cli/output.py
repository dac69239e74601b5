"""Printing a command's result, and writing it where nothing is overwritten."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from isri.report.result import Result


def reserve(folder: Path | None, name: str) -> Path | None:
    """A file for a result that is yet to be computed, under a stem that nothing of its kind in the folder has."""
    from isri.files import output_folder, unused
    from isri.report.result import FORMATS

    return None if folder is None else unused(output_folder(folder) / name, FORMATS * name.endswith(".json"))


def show(result: Result, as_json: bool, file: Path | None = None) -> None:
    """Beside the `file` goes the result's plot, if it has one, in every format."""
    from isri.files import write_files, write_text
    from isri.progress import notice
    from isri.report.result import Plotted

    record = result.to_json() if as_json or file else ""
    if file is not None:
        write_text(file, record)
        if isinstance(result, Plotted) and result.drawable:
            write_files(file.parent, result.chart().named(file.stem))
        notice(f"Wrote {file}")
    print(record if as_json else result)
