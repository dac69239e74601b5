"""Benchmark scores, and whether an edited model keeps them, compared item by item."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import lm_eval
import numpy as np
import pandas as pd

from isri.cluster import connected
from isri.engine.model import Model
from isri.engine.recipe import Recipe
from isri.errors import InputError
from isri.evaluation.adapter import LM
from isri.evaluation.remote import remote_lms
from isri.evaluation.suite import DEFAULT_ITEMS, DEFAULT_TASKS, Benchmark, load_suite
from isri.probing import statistics
from isri.probing.statistics import Estimate, Floats
from isri.progress import notice
from isri.report.result import Result, plain

TOLERANCE = 0.02
NOT_CHECKED = "not checked"


def preservation(change: Estimate, before: Estimate, chance: float) -> str:
    """The status of a benchmark, from the paired change in accuracy and the unedited model's accuracy."""
    if not change.defined:
        return NOT_CHECKED
    if before.low <= chance:
        return "uninformative"
    if change.low > -TOLERANCE:
        return "preserved"
    return "degraded" if change.high < 0 else "inconclusive"


@dataclass(frozen=True)
class Score:
    """One model on one benchmark. The first model of an evaluation is the baseline, and has no change or status."""

    benchmark: str
    model: str
    items: int = 0
    metric: str = ""
    score: Estimate = field(default_factory=Estimate)
    chance: float = math.nan
    change: Estimate = field(default_factory=Estimate)
    status: str = ""
    note: str = ""
    metrics: dict[str, float] = field(default_factory=dict)  # the mean of each of the task's per-item metrics


@dataclass(frozen=True, repr=False)
class Evaluation(Result):
    scores: list[Score]

    def of(self, model: str) -> list[Score]:
        return [score for score in self.scores if score.model == model]

    def headline(self) -> str:
        return "\n".join(dict.fromkeys(f"{score.benchmark}: {score.note}" for score in self.scores if score.note))

    def table(self) -> pd.DataFrame:
        rows = [
            {"benchmark": s.benchmark, "model": s.model, "items": s.items, "metric": s.metric}
            | {"score": f"{s.score:.1%}" if s.score.defined else "-"}
            | {"change": f"{s.change:+.1%}" if s.change.defined else "-", "status": s.status}
            for s in self.scores
        ]
        return pd.DataFrame(rows)

    def to_dict(self) -> dict[str, Any]:
        return {"tolerance": TOLERANCE, "scores": plain(self.scores)}


def _run(lm: LM, benchmark: Benchmark, shots: int | None, chat: bool) -> tuple[pd.DataFrame, dict[str, Any]]:
    """A row for each item, and lm-eval's own aggregates."""
    for name, task in benchmark.tasks.items():
        if shots and shots > len(task.fewshot_docs()):
            raise InputError(f"{name} has only {len(task.fewshot_docs())} examples to show, not {shots}.")
        task.set_config("num_fewshot", task.get_config("num_fewshot") or 0 if shots is None else shots)
        task.set_fewshot_seed(1234)  # lm-eval's default; set anew, so that every model is given the same examples
    options = {"bootstrap_iters": 0, "apply_chat_template": chat, "fewshot_as_multiturn": chat}
    results = lm_eval.evaluate(lm, {"tasks": benchmark.tasks}, samples=benchmark.items, **options)
    rows = []
    for name, task in benchmark.tasks.items():
        samples, higher = results["samples"][name], task.higher_is_better()
        for sample in (sample for sample in samples if sample["filter"] == samples[0]["filter"]):
            scalars = [key for key in sample["metrics"] if np.isscalar(sample[key]) and higher.get(key)]
            chance = 1 / len(task.doc_to_choice(sample["doc"])) if task.OUTPUT_TYPE == "multiple_choice" else 0.0
            rows.append({key: float(sample[key]) for key in scalars} | {"chance": chance})
    return pd.DataFrame(rows), results["results"]


def _change(before: Floats, after: Floats) -> Estimate:
    binary = np.isin([before, after], (0, 1)).all()
    return statistics.accuracy_change(before, after) if binary else statistics.mean(after - before)


def _compare(lms: Mapping[str, LM], benchmark: Benchmark, shots: int | None, chat: bool) -> list[Score]:
    scores: list[Score] = []
    baseline = np.empty(0)
    for label, lm in lms.items():
        items, aggregates = _run(lm, benchmark, shots, chat)
        metrics = items.drop(columns="chance").dropna(axis=1)
        shares = [name for name in metrics if metrics[name].between(0, 1).all()]
        if not shares:
            found = {
                f"{task} {key.split(',')[0]}": value
                for task, values in aggregates.items()
                for key, value in values.items()
                if "," in key and isinstance(value, float)
            }
            figures = ", ".join(f"{key} {value:.4g}" for key, value in found.items())
            note = f"no per-item accuracy to compare; {label} has {figures}"
            scores.append(Score(benchmark.name, label, len(items), status=NOT_CHECKED, note=note, metrics=found))
            continue
        values, chance = metrics[shares[0]].to_numpy(), float(items["chance"].mean())
        change = _change(baseline, values) if scores else Estimate()
        status = preservation(change, scores[0].score, chance) if scores else ""
        baseline = baseline if scores else values
        figures_of = len(values), shares[0], statistics.share(values), chance, change, status
        scores.append(Score(benchmark.name, label, *figures_of, metrics=metrics.mean().to_dict()))
    return scores


def run_suite(
    models: Mapping[str, Model], suite: Sequence[Benchmark], shots: int | None = None, chat: bool = False
) -> Evaluation:
    """Score labelled models of one pair in lockstep, and compare each with the first."""
    return _run_suite(dict(zip(models, LM.lockstep(list(models.values())), strict=True)), suite, shots, chat)


def run_suite_on(address: str, recipe: Recipe, suite: Sequence[Benchmark], shots: int | None, chat: bool) -> Evaluation:
    """The same, with the models loaded and run by the workers of a Ray cluster."""
    with connected(address, [recipe.placement]) as cluster:
        return _run_suite(remote_lms(cluster, recipe), suite, shots, chat)


def _run_suite(lms: Mapping[str, LM], suite: Sequence[Benchmark], shots: int | None, chat: bool) -> Evaluation:
    scores = []
    for benchmark in suite:
        cause = benchmark.missing
        try:
            scores += [] if cause else _compare(lms, benchmark, shots, chat)
        except InputError as error:  # one benchmark that the model cannot take must not cost the other results
            notice(f"{benchmark.name} was not checked: {(cause := str(error))}")
        scores += [Score(benchmark.name, label, status=NOT_CHECKED, note=cause) for label in lms if cause]
    return Evaluation(scores)


def evaluate(
    model: Model,
    patched: Model | None = None,
    *,
    tasks: Sequence[str] = DEFAULT_TASKS,
    data: str | Path | None = None,
    items: int | None = DEFAULT_ITEMS,
    shots: int | None = None,
    chat: bool = False,
    seed: int = 0,
    ray: str | None = None,
) -> Evaluation:
    """A model's benchmark scores and, given its patched form, whether that keeps them. `items=None` runs all items."""
    if ray is not None:
        return run_suite_on(ray, Recipe.of(model, patched), load_suite(tasks, data, items, seed), shots, chat)
    models = {model.name: model} if patched is None else {"finetuned": model, "patched": patched}
    return run_suite(models, load_suite(tasks, data, items, seed), shots, chat)
