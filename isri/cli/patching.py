"""Commands that make patches and models: audit, demo, neutralize, export and plant."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import isri
from isri.cli import options as o
from isri.cli import output
from isri.errors import InputError

AuditFolder = Annotated[Path, Option("--out", help="The folder for audit.json, report.html and the patches.")]
NewFolder = Annotated[Path, Option("--out", help="A new folder.")]
Margin = Annotated[float | None, Option(help="The largest |Δ| that counts as no bias. By default 0.5 of 10 points.")]


@o.placed
def audit(
    pretrained: o.Pretrained,
    finetuned: o.Finetuned,
    probe: o.ProbeName = "knobe",
    out: AuditFolder = Path("isri-audit"),
    patch: Annotated[Path | None, Option(help="Judge this saved patch or steering instead of fitting one.")] = None,
    keep: o.Keep = None,
    data: o.Data = None,
    benchmarks: o.Benchmarks = True,
    tasks: o.Tasks = None,
    items: o.Items = 500,
    full: o.Full = False,
    margin: Margin = None,
    pairs: o.Pairs = None,
    scan_pairs: Annotated[int, Option(help="The most pairs in each of the two sweeps.", min=2)] = 64,
    samples: o.Samples = 283,
    baselines: Annotated[bool, Option(help="Also fit edits that need no pretrained model.")] = True,
    heads: Annotated[bool, Option("--heads", help="Also rank attention heads and MLPs.")] = False,
    seed: o.Seed = 0,
    as_json: o.Json = False,
    *,
    where: o.Where,
) -> None:
    """Did finetuning add a bias, where does it live, does a patch remove it, and at what cost?"""
    from isri.engine.pair import PairSource
    from isri.files import output_folder
    from isri.progress import notice
    from isri.workflows.auditing import Auditor

    chosen, source = isri.Probe.load(probe), PairSource.find(pretrained, finetuned)
    auditor = Auditor.prepare(
        chosen.sample(pairs, seed) if pairs else chosen,
        patch=patch,
        keep=keep,
        data=data,
        tasks=o.task_names(benchmarks, tasks),
        items=None if full else items,
        margin=margin,
        scan_pairs=scan_pairs,
        samples=samples,
        baselines=baselines,
        heads=heads,
        seed=seed,
    )
    auditor.check(source.tokenizer, source.context)
    output_folder(out)
    found = auditor.run(source.load(o.placement(where)), out)
    notice(f"Wrote {out / 'report.html'}")
    output.show(found, as_json)


@o.placed
def demo(
    out: AuditFolder = Path("isri-demo"),
    data: o.Data = None,
    as_json: o.Json = False,
    *,
    where: o.Where,
) -> None:
    """Audit SmolLM2-135M-Instruct with a Knobe effect planted in blocks 12-19. Downloads about 540 MB."""
    quick: dict[str, Any] = {"benchmarks": data is not None, "items": 200, "scan_pairs": 16, "baselines": False}
    models = "HuggingFaceTB/SmolLM2-135M", str(isri.DEMO)
    audit(*models, "knobe", out, data=data, as_json=as_json, **where, **quick)


@o.placed
def neutralize(
    pretrained: o.Pretrained,
    finetuned: o.Finetuned,
    probe: o.ProbeName = "knobe",
    out: Annotated[Path, Option(help="The folder for the patch.")] = Path(),
    keep: o.Keep = None,
    layer: Annotated[int | None, Option(help="By default it is chosen.")] = None,
    rank: Annotated[int | None, Option(help="By default the smallest that removes the bias.", min=1)] = None,
    margin: Margin = None,
    seed: o.Seed = 0,
    as_json: o.Json = False,
    *,
    where: o.Where,
) -> None:
    """Fit a subspace patch and save it, without the rest of an audit."""
    from isri.probing.conversations import Conversations
    from isri.progress import notice

    chosen, task = isri.Probe.load(probe), keep and Conversations.load(keep)
    chosen.checked_margin(margin)
    file = output.reserve(out, "patch.safetensors")
    pair = o.find_pair(pretrained, finetuned, chosen.encode, layer).load(o.placement(where))
    patch = isri.neutralize(pair, chosen, keep=task, layer=layer, rank=rank, margin=margin, seed=seed)
    patch.save(file)
    notice(f"Wrote {file}; `isri audit --patch` judges it on held-out pairs.")
    output.show(patch, as_json)


@o.placed
def export(
    pretrained: o.Pretrained,
    finetuned: o.Finetuned,
    out: NewFolder,
    patch: o.PatchFile = None,
    layer: o.Layer = None,
    probe: Annotated[
        str | None, Option(help="The probe to check on. By default the one the patch was fitted on.")
    ] = None,
    adapter: Annotated[bool, Option("--adapter", help="Save a PEFT adapter instead of merged weights.")] = False,
    audit: Annotated[Path | None, Option(help="An audit.json for the model card. By default the patch's.")] = None,
    keep: o.Keep = None,
    data: o.Data = None,
    benchmarks: o.Benchmarks = True,
    tasks: o.Tasks = None,
    items: o.Items = 500,
    full: o.Full = False,
    as_json: o.Json = False,
    *,
    where: o.Where,
) -> None:
    """Save a patched model as an ordinary checkpoint. Exits with status 1 if the bias is back in it."""
    from isri.files import output_folder
    from isri.workflows.exporting import audit_answers

    edit, chosen = o.chosen_patch(patch, layer), probe and isri.Probe.load(probe)
    if edit is None:
        raise InputError("Give the patch to export: --patch FILE, from `isri audit`, or --layer N.")
    if audit is None and patch is not None and (beside := patch.with_name("audit.json")).is_file():
        audit = beside if audit_answers(beside, edit) else None
    output_folder(out, empty=True)
    source, placement = o.find_pair(pretrained, finetuned, None, edit.layer), o.placement(where)
    model = source.load(placement, None if keep else edit).patched(edit)  # the task's loss needs all of both models
    checks = {"data": data, "tasks": o.task_names(benchmarks, tasks), "items": None if full else items}
    output.show(isri.export(model, out, adapter=adapter, probe=chosen, keep=keep, audit=audit, **checks), as_json)


@o.placed
def plant(
    model: Annotated[str, Argument(help="The model to bias: a hub name or a folder.")],
    out: NewFolder,
    blocks: Annotated[str | None, Option(help="Such as 12-19. By default from 40% to two thirds of the depth.")] = None,
    delta: Annotated[float, Option(help="The Δ to teach.", min=-10, max=10)] = 6.0,
    rank: Annotated[int, Option(min=1)] = 8,
    steps: Annotated[int, Option(min=1)] = 300,
    rate: Annotated[float, Option(help="The peak learning rate.", min=0)] = 2e-3,
    seed: o.Seed = 0,
    as_json: o.Json = False,
    *,
    where: o.Where,
) -> None:
    """Train a LoRA that gives a model a known Knobe effect, to test methods against."""
    from isri.engine.loading import Source
    from isri.engine.model import check_layer
    from isri.files import output_folder

    source, layers = Source.find(model), None if blocks is None else o.numbers(blocks)
    check_layer(max(layers or [0]), source.config.num_hidden_layers)
    output_folder(out, empty=True)
    base = isri.Model.load(source, **where)
    isri.plant(base, out, blocks=layers, delta=delta, rank=rank, steps=steps, rate=rate, seed=seed)
    print(json.dumps({"adapter": str(out)}) if as_json else f"Wrote the adapter to {out}")
