"""The commands under `isri spectral`."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, Typer

import isri
from isri.cli import options as o
from isri.cli import output

app = Typer(help="Spectral vectors, and finetuning with patterned feedback beside DPO.", no_args_is_help=True)
Pairs = Annotated[str, Option("--pairs", help="Any file of pairs that `isri steer` reads, or a probe.")]
Steps = Annotated[int, Option(min=1)]
_WINDOWING = {
    "layer": Annotated[int | None, Option(help="By default at half depth.")],
    "window": Annotated[int | None, Option(help="Tokens, or layers, in a signal. By default 8.")],
    "axis": Annotated[str | None, Option(help="tokens, the default, or layers.")],
    "transform": Annotated[str | None, Option(help="fourier, the default, or haar.")],
    "constant": Annotated[bool | None, Option("--constant", help="Let the band of the mean be kept too.")],
}
_RECIPE = {
    name: Annotated[float | None, Option(help=text, rich_help_panel="The loss")]
    for name, text in {
        "rate": "The peak learning rate, by default 3e-4.",
        "weight": "λ, of the spectral term, by default 0.1.",
        "task_weight": "Of the cross-entropy, by default 1.",
        "centre": "c, by default 1.",
        "swing": "ρ, by default 0.5.",
        "frequency": "ω, by default π/2.",
        "phase": "φ, by default π/4.",
        "beta": "DPO's, by default 0.1.",
    }.items()
}


def _with(kinds: dict[str, Any]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Gives a command these options, and those of them that are set as its argument `options`."""

    def given(**options: Any) -> dict[str, Any]:
        return {name: value for name, value in options.items() if value is not None}

    return lambda command: o.gathering(command, "options", kinds, given)


@app.command()
@o.placed
@_with(_WINDOWING)
def vector(
    model: o.OneModel,
    pairs: Pairs,
    away: o.Away = False,
    format: o.Format = None,
    out: Annotated[
        Path | None, Option(help="A folder for the figures, their plot, and the vector as steering.")
    ] = None,
    as_json: o.Json = False,
    *,
    options: dict[str, Any],
    where: o.Where,
) -> None:
    """Show in which bands a contrast's energy lies."""
    task, file = isri.steering.load_task(pairs, format=format, away=away), output.reserve(out, "spectrum.json")
    found = isri.spectral.spectrum(isri.Model.load(model, **where), task, **options)
    if (saved := output.reserve(out, "spectrum.safetensors")) and (found.whole or found.windowing.axis == "layers"):
        found.steering().save(saved)
    output.show(found, as_json, file)


@app.command()
@o.placed
@_with(_WINDOWING | _RECIPE)
def train(
    model: o.OneModel,
    pairs: Pairs,
    out: o.Adapter,
    steps: Steps = 100,
    method: Annotated[str, Option(help="spectral, or a baseline: unpatterned, plain, dpo or dpo-trl.")] = "spectral",
    rank: Annotated[int, Option(min=1)] = 8,
    against: Annotated[Path | None, Option(help="A DPO run's folder, for the resonance shift.")] = None,
    away: o.Away = False,
    format: o.Format = None,
    seed: o.Seed = 0,
    as_json: o.Json = False,
    *,
    options: dict[str, Any],
    where: o.Where,
) -> None:
    """Finetune a PEFT adapter, and measure it on held-out pairs. The same command resumes an interrupted run."""
    from isri.files import write_files
    from isri.spectral.runs import checked_recipe, dpo_record

    checked_recipe(options := options | {"steps": steps, "method": method, "rank": rank, "seed": seed})
    task = isri.steering.load_task(pairs, format=format, away=away)
    if against is not None:
        dpo_record(against)
    found = isri.spectral.train(isri.Model.load(model, **where), task, out, **options)
    write_files(out, found.chart().named("spectral"))
    shift, why = None, "not reached"
    try:
        shift = None if against is None else found.resonance_shift(against)
    except isri.InputError as error:  # which must not cost the run's own result
        why = str(error).rstrip(".")
    if as_json:
        compared = {"resonance_shift": shift, "resonance_note": why if shift is None else ""} if against else {}
        print(json.dumps(found.to_dict() | compared, indent=2))
    else:
        print(found, *[f"Resonance shift: {why if shift is None else shift}."] * bool(against), sep="\n")


@app.command()
@o.placed
def distil(
    model: o.OneModel,
    tuned: Annotated[str, Argument(help="Its tuned form, such as the adapter from `train`.")],
    pairs: Pairs,
    out: o.Adapter,
    steps: Steps = 100,
    samples: Annotated[int, Option(help="Replies to each prompt.", min=1)] = 2,
    max_new_tokens: o.NewTokens = 48,
    away: o.Away = False,
    format: o.Format = None,
    seed: o.Seed = 0,
    as_json: o.Json = False,
    *,
    where: o.Where,
) -> None:
    """Generate with the tuned model, filter, and finetune the original plainly on what is left."""
    task = isri.steering.load_task(pairs, format=format, away=away)
    pair = o.find_pair(model, tuned, None).load(o.placement(where))
    found = isri.spectral.distil(
        pair, task, out, steps=steps, samples=samples, max_new_tokens=max_new_tokens, seed=seed
    )
    output.show(found, as_json)
