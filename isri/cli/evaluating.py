"""`isri eval`."""

import sys
from contextlib import redirect_stdout
from typing import Annotated

from typer import Argument, Option

from isri.cli import options as o
from isri.cli import output
from isri.errors import InputError

PASSING_ON = {"ignore_unknown_options": True}  # what is left goes to lm-eval's parser


@o.placed
@o.with_patch
def evaluate(
    words: Annotated[
        list[str],
        Argument(
            metavar="MODEL [FINETUNED] [FLAGS]", help="One model or, to be patched, a pair; then lm-eval's flags."
        ),
    ],
    data: o.Data = None,
    items: Annotated[int | None, Option(help="Items sampled from each benchmark. By default 500.", min=1)] = None,
    full: o.Full = False,
    truncate: Annotated[
        bool, Option("--truncate", help="Cut requests that exceed the context, from the left.")
    ] = False,
    ray: o.Ray = None,
    steering: o.Steer = None,
    out: o.Save = None,
    as_json: o.Json = False,
    *,
    patch: o.ChosenPatch,
    where: o.Where,
) -> None:
    """Run lm-eval benchmarks on a model, or compare a finetune with its patched or steered form item by item.

    It takes the flags of `lm-eval run`, such as --tasks (by default MMLU and ARC), --num_fewshot, --limit,
    --apply_chat_template, --include_path, --gen_kwargs, --seed, --output_path and --log_samples.
    """
    from isri.engine.recipe import Recipe
    from isri.evaluation.flags import Flags
    from isri.evaluation.preservation import run_suite, run_suite_on
    from isri.evaluation.suite import DEFAULT_ITEMS

    flags = Flags(words)
    if len(flags.models) not in (1, 2):
        raise InputError(f"Give one model or two, before --tasks; there are {len(flags.models)}.")
    if sum(map(bool, (items, full, flags.chooses_items))) > 1:
        raise InputError("Give one of --items, --full, --limit and --samples.")
    if ray and flags.config.use_cache:
        raise InputError(
            "--use_cache is keyed by the weights, which with --ray only the workers see; give one of them."
        )
    first, second, *_ = *flags.models, None
    placement = o.placement(where | {name: value for name, value in flags.placement.items() if not where[name]})
    recipe = Recipe(first, second, patch, placement, o.chosen_steering(steering))
    file = output.reserve(out, "evaluation.json")
    suite = flags.suite(data, None if full or flags.chooses_items else items or DEFAULT_ITEMS)
    if all(benchmark.missing for benchmark in suite):
        raise InputError("No benchmark's data could be had, so there is nothing to evaluate.")
    asking = flags.asking(truncate)
    with redirect_stdout(sys.stderr):  # where --write_out prints
        found = run_suite(recipe.load(), suite, asking) if ray is None else run_suite_on(ray, recipe, suite, asking)
    if not any(score.items for score in found.scores):
        raise InputError("No benchmark could be run.")
    output.show(found, as_json, file)
    flags.save()
