"""Commands that fit and judge steering: `isri steer METHOD`, `isri steer check` and `isri compare`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option, Typer

import isri
from isri.cli import options as o
from isri.cli import output
from isri.errors import InputError

app = Typer(help="Steer a model without its pretrained twin.", no_args_is_help=True)
Folder = Annotated[Path, Option("--out", help="The folder for the steering, its figures and its report.")]
Gguf = Annotated[bool, Option("--gguf", help="Steer all positions, and also write a control vector for llama.cpp.")]
_METHODS = {
    "caa": "Add the mean difference between positives and negatives (Contrastive Activation Addition).",
    "ablation": "Project that difference out of the residual.",
    "repe": "Steer along the first principal component of the differences (representation engineering).",
    "fairsteer": "Add the difference only to prompts that a linear probe finds biased.",
    "dso": "Learn affine edits by policy gradient (Direct Steering Optimization).",
    "sae": "Clamp the feature of a sparse autoencoder that moves the score most.",
}


def _own(method: str, text: str, *names: str, **settings: Any) -> Any:
    return Option(*names, help=f"{method}: {text}", rich_help_panel="Options of one method", **settings)


@o.placed
def fit(
    context: Context,
    model: o.OneModel,
    probe: o.TaskName = None,
    positives: o.Positives = None,
    negatives: o.Negatives = None,
    away: o.Away = False,
    format: o.Format = None,
    pairs: o.Pairs = None,
    layer: Annotated[str | None, Option(help="One block or several: 14 or 12,15. By default it is chosen.")] = None,
    budget: o.Budget = None,
    positions: Annotated[str | None, Option(help="all, prompt, last or answer. By default the method's own.")] = None,
    gguf: Gguf = False,
    control: Annotated[str | None, _own("repe", "add, amplify or remove.")] = None,
    keep_norm: Annotated[bool, _own("repe", "restore each residual's norm.", "--keep-norm")] = False,
    proportional: Annotated[bool, _own("fairsteer", "scale by how biased a prompt looks.", "--proportional")] = False,
    steps: Annotated[int | None, _own("dso", "training steps.", min=1)] = None,
    limit: Annotated[float | None, _own("dso", "the most KL on the task's own prompts.")] = None,
    sae: Annotated[str | None, _own("sae", o.SAE)] = None,
    feature: Annotated[int | None, _own("sae", "by default it is chosen.")] = None,
    times: Annotated[float | None, _own("sae", "the multiple of its largest activation.")] = None,
    out: Folder = Path("isri-steering"),
    seed: o.Seed = 0,
    as_json: o.Json = False,
    *,
    where: o.Where,
) -> None:
    from isri.files import output_folder
    from isri.progress import notice
    from isri.steering.interventions import check_gguf_layers
    from isri.steering.methods import check_options
    from isri.steering.tuning import checked_budget

    method, layers = str(context.info_name), layer and o.numbers(layer)
    only_adds = method in ("caa", "repe") and control in (None, "add") and not keep_norm
    if gguf and not (only_adds and positions in (None, "all")):
        raise InputError("llama.cpp only adds vectors, at all positions: use caa or repe as they are.")
    if gguf:
        check_gguf_layers(layers or ())
    given: dict[str, Any] = {
        "layer": layers,
        "positions": "all" if gguf else positions and o.chosen_positions(positions),
    }
    given |= {name: context.params[name] for name in ("control", "steps", "limit", "sae", "feature", "times")}
    given |= {"keep_norm": keep_norm or None, "proportional": proportional or None}
    options = {name: value for name, value in given.items() if value is not None}
    check_options(method, options)
    task, budget = o.chosen_task(probe, positives, negatives, format, away, pairs, seed), checked_budget(budget)
    output_folder(out)
    found = isri.steer(isri.Model.load(model, **where), task, method, budget=budget, seed=seed, **options)
    found.save(out)
    if gguf:
        found.steering.to_gguf(out / "steering.gguf")
    notice(f"Wrote {out / 'steering.safetensors'} and {out / 'report.html'}")
    output.show(found, as_json)


for name, description in _METHODS.items():
    app.command(name, help=f"{description} Fits on half of the pairs, and reports on the other half.")(fit)


@app.command()
@o.placed
def check(
    model: o.OneModel,
    file: o.SteeringFile,
    probe: o.TaskName,
    format: o.Format = None,
    pairs: o.Pairs = None,
    strength: o.Times = 1.0,
    out: o.Save = None,
    as_json: o.Json = False,
    *,
    where: o.Where,
) -> None:
    """Judge saved steering on pairs that it was not fitted on, beside random directions."""
    from isri.steering.inputs import unseen_task

    steering, saved = isri.steering.Steering.load(file) * strength, output.reserve(out, "trial.json")
    task = unseen_task(steering, str(probe), format)
    task = task.sample(pairs, steering.fit.get("seed", 0)) if pairs else task
    output.show(isri.judge(isri.Model.load(model, **where), steering, task), as_json, saved)


@app.command()
@o.placed
def corpora(
    model: o.OneModel,
    target: Annotated[Path, Option(help="Texts in the dialect or style that is wanted, one a line.")],
    standard: Annotated[Path, Option(help="Texts in the usual one.")],
    prompts: Annotated[Path | None, Option(help="Prompts to try. By default, openings of standard texts.")] = None,
    layer: Annotated[
        list[str] | None, Option(help="A set of blocks to try, such as 24,26,28; may be repeated.")
    ] = None,
    ratio: Annotated[list[float] | None, Option(help="A vector's norm over the residual's; may be repeated.")] = None,
    max_new_tokens: Annotated[int, Option(min=1)] = 64,
    gguf: Gguf = False,
    out: Folder = Path("isri-steering"),
    seed: o.Seed = 0,
    as_json: o.Json = False,
    *,
    where: o.Where,
) -> None:
    """Steer towards a dialect or a style, from two corpora: sweep layers and strengths, and show the text."""
    from isri.cli.streaming import show_samples
    from isri.files import archive, output_folder
    from isri.steering.inputs import read_texts
    from isri.steering.interventions import check_gguf_layers
    from isri.steering.unpaired import RATIOS
    from isri.workflows.trials import FILES

    texts, asked = (read_texts(target), read_texts(standard)), prompts and read_texts(prompts)
    grid: dict[str, Any] = {"layers": [o.numbers(each) for each in layer] if layer else None, "ratios": ratio or RATIOS}
    for each in (gguf and grid["layers"]) or ():
        check_gguf_layers(each)
    output_folder(out)
    loaded = isri.Model.load(model, **where)
    found = isri.steering.sweep_corpora(loaded, *texts, prompts=asked, max_new_tokens=max_new_tokens, seed=seed, **grid)
    archive(out, FILES)
    if found.steering is not None:
        found.steering.save(out / "steering.safetensors")
    if not as_json:
        show_samples(found.samples.head(4))
    output.show(found, as_json, out / "sweep.json")
    if gguf and found.steering is not None:
        found.steering.to_gguf(out / "steering.gguf")


@o.placed
def compare(
    model: o.AnyModel,
    finetuned: Annotated[str | None, Argument(help="The finetuned model, to be steered and patched.")] = None,
    probe: o.TaskName = "knobe",
    away: o.Away = False,
    format: o.Format = None,
    pairs: o.Pairs = None,
    budget: o.Budget = None,
    methods: Annotated[str | None, Option(help="Such as caa,dso,patch. By default all that apply.")] = None,
    sae: Annotated[str | None, Option(help=o.SAE.capitalize())] = None,
    out: Folder = Path("isri-comparison"),
    seed: o.Seed = 0,
    as_json: o.Json = False,
    *,
    where: o.Where,
) -> None:
    """Run every steering method, and with a pair the patch, on one KL budget, and plot the bias left against cost."""
    from isri.files import output_folder
    from isri.progress import notice
    from isri.steering.tuning import checked_budget

    task, budget = o.chosen_task(probe, None, None, format, away, pairs, seed), checked_budget(budget)
    output_folder(out)
    loaded = (
        o.find_pair(model, finetuned, None).load(o.placement(where)) if finetuned else isri.Model.load(model, **where)
    )
    names = methods and [name.strip() for name in methods.split(",")]
    found = isri.compare(loaded, task, budget=budget, methods=names, sae=sae, seed=seed)
    notice(f"Wrote {found.save(out) / 'report.html'}")
    output.show(found, as_json)
