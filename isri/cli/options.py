"""The options that commands share, and turning them into models."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import isri
from isri.errors import InputError

if TYPE_CHECKING:
    from isri.engine.pair import Check, PairSource
    from isri.engine.placement import Placement
    from isri.patching.patch import Patch
    from isri.steering import Steering, Task

_WHAT = "a hub name, a folder, or a PEFT adapter."
Pretrained = Annotated[str, Argument(help=f"The pretrained model: {_WHAT}")]
Finetuned = Annotated[str, Argument(help=f"Its finetune: {_WHAT}")]
AnyModel = Annotated[str, Argument(help=f"The model: {_WHAT} With a second model, this is the pretrained one.")]
Second = Annotated[str | None, Argument(help="The finetuned model, to be patched by --patch or --layer.")]
ProbeName = Annotated[str, Option("--probe", help="A built-in probe, a probe.toml, or a table of stories.")]
Pairs = Annotated[int | None, Option(help="Use a seeded sample of this many pairs.", min=1)]
Method = Annotated[str, Option(help="exact, sampled, or auto: exact where that stands for what the model writes.")]
Samples = Annotated[int, Option(help="Draws for each item, where answers are sampled.", min=1)]
Ray = Annotated[str | None, Option(help="The address of a Ray cluster to spread the work over.")]
Seed = Annotated[int, Option(help="Seeds splits, samples and fits.", min=0, max=2**63 - 1)]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Save = Annotated[
    Path | None, Option("--out", help="A folder for the result as JSON, and its plot as PNG, SVG, PDF and CSV.")
]
Adapter = Annotated[Path, Option("--out", help="A new folder for the adapter.")]
Data = Annotated[Path | None, Option(help="A folder with MMLU and ARC; by default they come from the hub.")]
Tasks = Annotated[list[str] | None, Option(help="More lm-eval tasks, besides MMLU and ARC; commas separate them.")]
Items = Annotated[int, Option(help="Items sampled from each benchmark.", min=1)]
Full = Annotated[bool, Option("--full", help="Run every benchmark item.")]
Benchmarks = Annotated[bool, Option(help="Run MMLU and ARC.")]
Keep = Annotated[Path | None, Option(help="The finetune's own data, to protect: Alpaca, ShareGPT or chat messages.")]
PatchFile = Annotated[Path | None, Option("--patch", help="A saved patch.")]
Layer = Annotated[str | None, Option(help="Replace the whole residual after this block, or several: 15 or 12,15.")]
OneModel = Annotated[str, Argument(help=f"The model: {_WHAT}")]
Format = Annotated[str | None, Option(help="plain or chat. By default the probe's own.")]
Prompts = Annotated[list[str], Argument(help="One prompt or several.")]
NewTokens = Annotated[int, Option(min=1)]
Temperature = Annotated[float, Option(help="0 is greedy.", min=0)]
Chat = Annotated[bool | None, Option(help="Use the chat template. By default, if the model has one.")]
TaskName = Annotated[
    str | None, Option("--probe", help="A probe, a table of pairs, or a CAA, BBQ or CrowS-Pairs file.")
]
Positives = Annotated[Path | None, Option(help="Instead of --probe: wanted texts, one a line.")]
Negatives = Annotated[Path | None, Option(help="And their unwanted counterparts, in the same order.")]
Away = Annotated[bool, Option("--away", help="Steer away from the positives, or from a CAA file's behaviour.")]
Budget = Annotated[float | None, Option(help="The most KL on chat text, in nats a token. By default 0.05.")]
SteeringFile = Annotated[Path, Argument(help="Saved steering.")]
Steer = Annotated[Path | None, Option("--steering", help="Saved steering, for one model.")]
Times = Annotated[float, Option(help="Multiply its strength by this.")]
SAE = "an autoencoder's folder, or RELEASE:ID as SAELens names it."


Where = dict[str, Any]  # how models are loaded; `placed` gives a command an option for each key
type ChosenPatch = Patch | None  # an alias is not evaluated with a signature, so the help needs no torch
_WHERE = {
    "dtype": Annotated[
        str | None, Option(help="float32, bfloat16 or float16. By default bfloat16 where that is fast.")
    ],
    "device": Annotated[
        str | None, Option(help="By default a GPU if there is one. A pair may have two: cuda:0,cuda:1.")
    ],
    "device_map": Annotated[str | None, Option(help="Spread each model over the GPUs: auto, balanced or sequential.")],
    "bits": Annotated[int | None, Option(help="Load the weights in 4 or 8 bits, through bitsandbytes.")],
}
_PATCH = {
    "patch": PatchFile,
    "layer": Layer,
    "strength": Annotated[float | None, Option(help="With --layer: the pretrained residual's share. By default 1.")],
    "positions": Annotated[
        str | None, Option(help="With --layer: all, the default, or prompt, last, answer, or positions such as 0-4.")
    ],
}


def gathering(
    command: Callable[..., None], name: str, kinds: dict[str, Any], build: Callable[..., Any], required: bool = False
) -> Callable[..., None]:
    """A command with some options in the place of one argument, which is built from them."""

    @wraps(command)
    def run(*arguments: Any, **options: Any) -> None:
        given = {key: options.pop(key, None) for key in kinds}
        command(*arguments, **options | {name: build(**given)})

    default = Parameter.empty if required else None
    own = [parameter for parameter in signature(command).parameters.values() if parameter.name != name]
    own += [Parameter(key, Parameter.KEYWORD_ONLY, default=default, annotation=kind) for key, kind in kinds.items()]
    vars(run)["__signature__"] = Signature(own)
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in own}
    return run


def placed(command: Callable[..., None]) -> Callable[..., None]:
    """A command with the options for loading models in the place of its argument `where`."""
    return gathering(command, "where", _WHERE, dict)


def with_patch(command: Callable[..., None]) -> Callable[..., None]:
    """A command with the options that name a patch in the place of its argument `patch`."""
    return gathering(command, "patch", _PATCH, chosen_patch)


def numbers(text: str) -> list[int]:
    """The numbers in a list such as "3,12-19"."""
    found: list[int] = []
    for part in text.split(","):
        match = re.fullmatch(r"\s*(\d{1,6})(?:-(\d{1,6}))?\s*", part)
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else ()
        if not span:
            raise InputError(f"{text!r} is not a list of whole numbers from 0 and ranges, such as 15 or 3,12-19.")
        found += span
    return found


def task_names(defaults: bool, more: list[str] | None) -> list[str]:
    from isri.evaluation.suite import DEFAULT_TASKS

    return [*DEFAULT_TASKS * defaults, *(name.strip() for names in more or () for name in names.split(",") if name)]


def chosen_patch(
    patch: Path | None, layer: str | None, strength: float | None = None, positions: str | None = None
) -> Patch | None:
    if patch is not None and layer is not None:
        raise InputError("Give --patch or --layer, not both.")
    if layer is None and (strength, positions) != (None, None):
        raise InputError("--strength and --positions go with --layer.")
    if layer is None:
        return None if patch is None else isri.Patch.load(patch)
    where = chosen_positions(positions or "all")
    return isri.Patch.full(numbers(layer), strength=1.0 if strength is None else strength, positions=where)


def chosen_positions(positions: str) -> str | list[int]:
    return numbers(positions) if positions[:1].isdigit() else positions


def chosen_steering(file: Path | None) -> Steering | None:
    return None if file is None else isri.steering.Steering.load(file)


def chosen_task(
    probe: str | None,
    positives: Path | None,
    negatives: Path | None,
    format: str | None,
    away: bool,
    pairs: int | None,
    seed: int,
) -> Task:
    source = positives or probe
    if source is None or (positives is None) != (negatives is None) or (probe and positives):
        raise InputError("Give --probe, or give --positives and --negatives.")
    task = isri.steering.load_task(source, negatives, format=format, away=away)
    return task.sample(pairs, seed) if pairs else task


def placement(where: Where) -> Placement:
    from isri.engine.placement import Placement

    return Placement(**where)


def find_pair(pretrained: str, finetuned: str, check: Check | None, layer: int | None = None) -> PairSource:
    """A pair that has passed every check which needs no weights."""
    from isri.engine.pair import PairSource

    return PairSource.find(pretrained, finetuned).checked(check, layer)
