"""The commands under `isri probe`."""

from pathlib import Path
from shlex import quote
from typing import Annotated

from typer import Argument, Typer

import isri
from isri.cli import options as o
from isri.cli import output

app = Typer(help="Write and check a probe of your own, without a model.", no_args_is_help=True)


@app.command()
def new(path: Annotated[Path, Argument(help="A folder, or a .toml file.")] = Path("my-probe")) -> None:
    """Write a small probe to edit: a probe.toml, its rows and its controls."""
    spec = isri.new_probe(path)
    print(f"Wrote {spec}, with rows.csv and controls.csv. Edit them, then run: isri probe check {quote(str(spec))}")


@app.command()
def check(
    file: Annotated[str, Argument(help="A probe.toml or its folder, a table of stories, or a built-in probe.")],
    as_json: o.Json = False,
) -> None:
    """Validate a probe, and show one prompt as a model will get it."""
    output.show(isri.check_probe(file), as_json)
