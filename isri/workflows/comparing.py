"""`steer` and `compare`: fit on half of a task under a KL budget, and judge on the other half."""

from collections.abc import Sequence
from typing import Any

from isri import steering
from isri.engine.model import Model
from isri.engine.pair import Pair
from isri.errors import InputError
from isri.patching.neutralizing import neutralize
from isri.progress import notice
from isri.steering.inputs import Source, load_task
from isri.steering.methods import METHODS, check_options
from isri.steering.probe_tasks import ProbeTask
from isri.steering.tasks import Task
from isri.steering.tuning import affordable, checked_budget
from isri.workflows.trials import Comparison, Trial, tried

PATCH = "patch"
_WEAKER = (0.5, 0.25)


def _steered(
    model: Model,
    halves: tuple[Task, Task],
    method: str,
    budget: float,
    seed: int,
    shares: Sequence[float],
    **options: Any,
) -> Trial:
    check_options(method, options)
    found = METHODS[method](model, halves[0], budget=budget, seed=seed, **options)
    return tried(model, method, found, model.steered, found.unseen(halves[1]), seed, shares)


def steer(
    model: Model, task: Source, method: str = "caa", *, budget: float | None = None, seed: int = 0, **options: Any
) -> Trial:
    """Fit one method, with the `options` of its function, choose its layer and strength, and judge it."""
    return _steered(model, load_task(task).split(seed), method, checked_budget(budget), seed, (), **options)


def _patched(pair: Pair | Model, task: Task, held_out: Task, budget: float, seed: int) -> Trial:
    if not isinstance(pair, Pair) or not isinstance(task, ProbeTask):
        raise InputError("It needs a pretrained model beside the finetuned one, and a probe.")
    patch = neutralize(pair, task.probe, seed=seed)
    patch *= affordable(pair.finetuned, lambda share: pair.patched(patch * share), budget, seed)
    return tried(pair.finetuned, PATCH, patch, pair.patched, held_out, seed, _WEAKER)


def compare(
    model: Model | Pair,
    task: Source,
    *,
    budget: float | None = None,
    methods: Sequence[str] | None = None,
    sae: Any = None,
    seed: int = 0,
) -> Comparison:
    """Every method that applies, on the same pairs and the same KL budget. Given a pair, the subspace patch too."""
    steered, task, budget = (
        model.finetuned if isinstance(model, Pair) else model,
        load_task(task),
        checked_budget(budget),
    )
    chosen = list(dict.fromkeys([*METHODS, PATCH] if methods is None else methods))
    if not chosen or set(chosen) - {*METHODS, PATCH}:
        raise InputError(f"The methods are among {', '.join([*METHODS, PATCH])}, not {', '.join(chosen) or 'none'}.")
    (fitting, held_out), sae = task.split(seed), sae and steering.load_sae(steered, sae)
    fitting.check(steered, seed)
    halves = fitting, held_out.without({*fitting.digests(), *(sae.seen if sae else ())})
    options, trials, skipped = {"sae": {"sae": sae}}, [], {}
    for method in chosen:
        try:
            if method == PATCH:
                trials.append(_patched(model, task, halves[1], budget, seed))
            else:
                trials.append(_steered(steered, halves, method, budget, seed, _WEAKER, **options.get(method, {})))
            notice(trials[-1].headline())
        except InputError as error:  # one method that does not apply must not cost the others
            skipped[method] = str(error)
    if not trials:
        raise InputError(" ".join(f"{method}: {reason}" for method, reason in skipped.items()))
    return Comparison(trials, budget, skipped)
