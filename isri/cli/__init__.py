"""The command line: a thin layer over the library. Heavy imports wait until a command runs, so that help is instant."""

import io
import os
import sys

import typer

from isri.cli import (
    correcting,
    culture,
    evaluating,
    inspecting,
    measuring,
    patching,
    probes,
    profiles,
    spectral,
    steering,
    studying,
)
from isri.errors import ExportError, InputError
from isri.escaping import printable

app = typer.Typer(
    help="Find a bias that finetuning put into a language model, patch it out, and measure the cost.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (
    patching.audit,
    patching.demo,
    measuring.measure,
    measuring.scan,
    patching.neutralize,
    measuring.generate,
    patching.export,
    patching.plant,
    studying.study,
    steering.compare,
    culture.diagnose,
):
    app.command()(command)
app.command("eval", context_settings=evaluating.PASSING_ON)(evaluating.evaluate)
app.add_typer(probes.app, name="probe")
steering.app.add_typer(inspecting.app)
app.add_typer(steering.app, name="steer")
app.add_typer(culture.app, name="suite")
profiles.app.add_typer(correcting.app)
app.add_typer(profiles.app, name="profile")
app.add_typer(spectral.app, name="spectral")


def main(arguments: list[str] | None = None) -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if isinstance(sys.stdout, io.TextIOWrapper):  # a result must not be lost to a terminal that lacks Δ or a script
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(arguments, prog_name="isri")
    except (InputError, ExportError) as error:
        print(f"Error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
