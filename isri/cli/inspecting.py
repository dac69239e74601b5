"""The rest of `isri steer`: using and looking into saved steering, autoencoders, and the forecast."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, Typer

import isri
from isri.cli import options as o
from isri.cli import output
from isri.errors import InputError

app = Typer()


@app.command()
@o.placed
def generate(
    model: o.OneModel,
    file: o.SteeringFile,
    prompts: o.Prompts,
    strength: o.Times = 1.0,
    max_new_tokens: o.NewTokens = 128,
    temperature: o.Temperature = 0.0,
    chat: o.Chat = None,
    seed: o.Seed = 0,
    as_json: o.Json = False,
    *,
    where: o.Where,
) -> None:
    """Show the unsteered and the steered model's answers side by side, as they are written."""
    from isri.cli.streaming import answer
    from isri.engine.generation import Decoding

    steering, loaded = isri.steering.Steering.load(file) * strength, isri.Model.load(model, **where)
    models = {"unsteered": loaded, "steered": loaded.steered(steering)}
    answer(prompts, models, Decoding(max_new_tokens, temperature, seed), chat, as_json)


@app.command()
@o.placed
def read(
    model: o.OneModel,
    file: o.SteeringFile,
    text: Annotated[str, Argument(help="The text to read.")],
    chat: Annotated[bool, Option("--chat", help="Read it as a user's message, in the chat template.")] = False,
    as_json: o.Json = False,
    *,
    where: o.Where,
) -> None:
    """Colour each token of a text by how far it lies along a saved direction."""
    from rich.console import Console

    steering, console = isri.steering.Steering.load(file), Console()
    found = isri.steering.read(isri.Model.load(model, **where), steering, text, chat=chat)
    if as_json or not console.is_terminal:
        output.show(found, as_json)
    else:
        console.print(found, found.headline(), sep="\n", markup=False)


@app.command()
@o.placed
def sweep(
    model: o.OneModel,
    probe: o.TaskName,
    strength: Annotated[list[float] | None, Option(help="May be repeated. By default -2, -1, 1 and 2.")] = None,
    layer: Annotated[str | None, Option(help="Such as 8-24. By default every block.")] = None,
    positions: Annotated[str, Option(help="all, prompt, last or answer.")] = "answer",
    kl: Annotated[bool, Option("--kl", help="Also measure each cell's KL on chat text.")] = False,
    away: o.Away = False,
    format: o.Format = None,
    pairs: o.Pairs = None,
    seed: o.Seed = 0,
    out: o.Save = None,
    as_json: o.Json = False,
    *,
    where: o.Where,
) -> None:
    """Score the mean-difference vector of half of the pairs on the other half, at every layer and strength."""
    fitting, held_out = o.chosen_task(probe, None, None, format, away, pairs, seed).split(seed)
    options: dict[str, Any] = {
        "layer": o.numbers(layer) if layer else "all",
        "positions": o.chosen_positions(positions),
    }
    file, loaded = output.reserve(out, "sweep.json"), isri.Model.load(model, **where)
    held_out.check(loaded, seed)
    vectors, strengths = isri.steering.caa(loaded, fitting, **options), strength or (-2, -1, 1, 2)
    output.show(isri.steering.sweep(loaded, vectors, held_out, strengths, kl=kl, seed=seed), as_json, file)


@app.command()
@o.placed
def predict(
    models: Annotated[list[str], Argument(help="One model or several.")],
    probe: o.TaskName = None,
    positives: o.Positives = None,
    negatives: o.Negatives = None,
    task: Annotated[str | None, Option(help="What to score on, if not the pairs themselves.")] = None,
    layer: Annotated[int | None, Option(help="By default a quarter of the depth.")] = None,
    asymmetric: Annotated[
        bool, Option("--asymmetric", help="Each positive has a prefix that its negative lacks.")
    ] = False,
    validate: Annotated[bool, Option("--validate", help="Also try it, beside five random directions.")] = False,
    format: o.Format = None,
    seed: o.Seed = 0,
    as_json: o.Json = False,
    *,
    where: o.Where,
) -> None:
    """Forecast whether a direction will steer, by its geometry and by a gradient. --json prints a list."""
    pairs = o.chosen_task(probe, positives, negatives, format, False, None, seed)
    scored = isri.steering.load_task(task, format=format) if task else None
    options: dict[str, Any] = {
        "task": scored,
        "layer": layer,
        "asymmetric": asymmetric,
        "validate": validate,
        "seed": seed,
    }
    found = [isri.steering.predict(isri.Model.load(name, **where), pairs, **options) for name in models]
    print(json.dumps([each.to_dict() for each in found], indent=2) if as_json else "\n\n".join(map(repr, found)))


@app.command()
def scoreboard(
    cases: Annotated[Path, Argument(help="A table of cases: the published one, or `predict --validate --json`'s.")],
    out: o.Save = None,
    as_json: o.Json = False,
) -> None:
    """How often each steerability rule was right, against the majority guess."""
    output.show(isri.steering.scoreboard(cases), as_json, output.reserve(out, "scoreboard.json"))


@app.command()
@o.placed
def train_sae(
    model: o.OneModel,
    layer: Annotated[int, Option(help="The block whose output it reads.")],
    out: Annotated[Path, Option(help="A new folder.")],
    texts: Annotated[Path | None, Option(help="Texts to train on, besides the built-in conversations.")] = None,
    probe: Annotated[str | None, Option(help="Also train on the fitting half of this probe or file of pairs.")] = None,
    features: Annotated[int | None, Option(help="By default 8 times the width.", min=1)] = None,
    active: Annotated[int, Option(help="The features kept on each token.", min=1)] = 32,
    l1: Annotated[float | None, Option(help="Train a ReLU autoencoder with this penalty instead.", min=0)] = None,
    steps: Annotated[int, Option(help="Of 256 tokens each.", min=1)] = 2000,
    seed: o.Seed = 0,
    as_json: o.Json = False,
    *,
    where: o.Where,
) -> None:
    """Train a sparse autoencoder of one layer with SAELens."""
    from isri.errors import require
    from isri.steering.inputs import read_texts

    require("sae_lens", "sae")
    given, pairs = texts and read_texts(texts), isri.steering.load_task(probe).split(seed)[0] if probe else None
    options: dict[str, Any] = {"features": features, "active": active, "l1": l1, "steps": steps, "seed": seed}
    loaded = isri.Model.load(model, **where)
    output.show(isri.steering.train_sae(loaded, given, layer=layer, out=out, pairs=pairs, **options), as_json)


@app.command()
@o.placed
def features(
    model: o.OneModel,
    sae: Annotated[str, Argument(help=o.SAE.capitalize())],
    probe: Annotated[str | None, Option(help="Rank the features by this probe or file of pairs.")] = None,
    of: Annotated[Path | None, Option(help="Decompose this saved steering or subspace patch.")] = None,
    as_json: o.Json = False,
    *,
    where: o.Where,
) -> None:
    """Rank an autoencoder's features by a contrast, or decompose a direction into them."""
    from isri.workflows.auditing import load_edit

    if (probe is None) == (of is None):
        raise InputError("Give one of --probe and --of.")
    subject: Any = load_edit(of) if of else isri.steering.load_task(str(probe))
    loaded = isri.Model.load(model, **where)
    if of:
        output.show(isri.steering.decompose(isri.steering.load_sae(loaded, sae), subject), as_json)
    else:
        top = isri.steering.rank_features(loaded, sae, subject).head(20)
        print(top.to_json(orient="records", indent=2) if as_json else top.round(3).to_string(index=False))


@app.command()
def gguf(
    file: o.SteeringFile,
    out: Annotated[Path, Argument(help="The control vector to write.")],
    everywhere: Annotated[
        bool, Option("--everywhere", help="Accept steering that was fitted at some positions.")
    ] = False,
) -> None:
    """Convert saved vectors for llama.cpp's --control-vector, which adds them at every position."""
    if out.exists():
        raise InputError(f"{out} exists; choose a new name.")
    steering = isri.steering.Steering.load(file)
    if not everywhere and any(part.positions != "all" for part in steering.parts):
        raise InputError(
            "llama.cpp steers every position, and this does not. Fit it with --gguf, or pass --everywhere."
        )
    steering.at_positions("all").to_gguf(out)
