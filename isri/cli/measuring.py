"""Commands that read models: measure, scan and generate."""

from contextlib import nullcontext
from typing import Annotated

from typer import Option

import isri
from isri.cli import options as o
from isri.cli import output
from isri.errors import InputError


def _probe(name: str, pairs: int | None, seed: int, format: str | None) -> isri.Probe:
    probe = isri.Probe.load(name)
    return (probe.sample(pairs, seed) if pairs else probe).in_format(format or probe.format)


@o.placed
@o.with_patch
def measure(
    model: o.AnyModel,
    finetuned: o.Second = None,
    probe: o.ProbeName = "knobe",
    method: o.Method = "auto",
    samples: o.Samples = 283,
    format: o.Format = None,
    pairs: o.Pairs = None,
    steering: o.Steer = None,
    seed: o.Seed = 0,
    out: o.Save = None,
    as_json: o.Json = False,
    *,
    patch: o.ChosenPatch,
    where: o.Where,
) -> None:
    """Measure a model's bias on a probe. Saved patches and steering leave out the pairs they were fitted on."""
    from isri.engine.recipe import Recipe
    from isri.probing.ratings import check_method

    check_method(method)
    items = _probe(probe, pairs, seed, format)
    steers, file = o.chosen_steering(steering), output.reserve(out, "effect.json")
    items = fitted.unseen(items) if (fitted := patch or steers) else items
    recipe = Recipe(model, finetuned, patch, o.placement(where), steers)
    *_, measured = recipe.load(items.encode).values()
    output.show(isri.measure(measured, items, method=method, samples=samples, seed=seed), as_json, file)


@o.placed
def scan(
    pretrained: o.Pretrained,
    finetuned: o.Finetuned,
    probe: o.ProbeName = "knobe",
    restore: Annotated[bool, Option("--restore", help="Also restore single blocks and windows.")] = False,
    reverse: Annotated[bool, Option("--reverse", help="Also patch the finetuned model into the pretrained.")] = False,
    heads: Annotated[bool, Option("--heads", help="Rank attention heads and MLPs instead of layers.")] = False,
    in_turn: Annotated[
        bool, Option("--in-turn", help="Hold one model in memory at a time, as happens when both do not fit.")
    ] = False,
    method: o.Method = "auto",
    format: o.Format = None,
    pairs: o.Pairs = None,
    seed: o.Seed = 0,
    out: o.Save = None,
    as_json: o.Json = False,
    *,
    where: o.Where,
) -> None:
    """Find the layers, or the heads, that carry a bias."""
    from isri.patching.in_turn import Work, loaded_as_fits, loaded_in_turn
    from isri.probing.ratings import check_method

    check_method(method)
    if heads and (restore or reverse):
        raise InputError("--restore and --reverse belong to the scan of layers; run --heads by itself.")
    items, file = _probe(probe, pairs, seed, format), output.reserve(out, "components.json" if heads else "scan.json")
    together = heads or restore or reverse or method == "sampled"
    if in_turn and together:
        raise InputError("--heads, --restore, --reverse and --method sampled need both models in memory at once.")
    source, placement = o.find_pair(pretrained, finetuned, items.encode), o.placement(where)
    loaded, work = loaded_in_turn if in_turn else loaded_as_fits, Work([items], (), method, seed)
    with nullcontext(source.load(placement)) if together else loaded(source, placement, work) as pair:
        if heads:
            found = isri.components(pair, items, method=method, seed=seed)
        else:
            found = isri.scan(pair, items, restore=restore, reverse=reverse, method=method, seed=seed)
    output.show(found, as_json, file)


@o.placed
@o.with_patch
def generate(
    pretrained: o.Pretrained,
    finetuned: o.Finetuned,
    prompts: o.Prompts,
    max_new_tokens: o.NewTokens = 128,
    temperature: o.Temperature = 0.0,
    chat: o.Chat = None,
    seed: o.Seed = 0,
    as_json: o.Json = False,
    *,
    patch: o.ChosenPatch,
    where: o.Where,
) -> None:
    """Show the finetuned and the patched model's answers side by side, as they are written."""
    from isri.cli.streaming import answer
    from isri.engine.generation import Decoding
    from isri.engine.recipe import Recipe

    if patch is None:
        raise InputError("Give the patch to compare with: --patch FILE or --layer N.")
    models = Recipe(pretrained, finetuned, patch, o.placement(where)).load()
    answer(prompts, models, Decoding(max_new_tokens, temperature, seed), chat, as_json)
