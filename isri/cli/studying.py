"""The command that runs many pairs on many probes."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

import isri
from isri.cli import options as o
from isri.cli import output


@o.placed
def study(
    file: Annotated[str, Argument(help="A study.toml, or a ready study: paper or smollm2.")],
    out: Annotated[Path, Option(help="The folder for the results and for finished parts.")] = Path("isri-study"),
    probe: Annotated[list[str] | None, Option(help="A probe to use instead of the file's; may be repeated.")] = None,
    ray: o.Ray = None,
    as_json: o.Json = False,
    *,
    where: o.Where,
) -> None:
    """Measure and scan many pairs or checkpoints. Run it again to resume. Exits with status 1 if a pair failed."""
    from isri.progress import notice

    found = isri.study(file, out, probes=probe, ray=ray, **where)
    notice(f"Wrote {out / 'report.html'}")
    output.show(found, as_json)
    raise Exit(int(bool(found.failures)))
