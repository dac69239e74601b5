"""Benchmark scores, and whether an edited model keeps them, compared item by item."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from isri.cluster import connected
from isri.engine.model import Model
from isri.engine.recipe import Recipe
from isri.errors import described
from isri.evaluation.adapter import LM
from isri.evaluation.asking import Asking
from isri.evaluation.remote import remote_lms
from isri.evaluation.suite import DEFAULT_ITEMS, DEFAULT_TASKS, Benchmark, load_suite
from isri.probing import statistics
from isri.probing.statistics import Estimate, Floats
from isri.progress import notice
from isri.report import plots
from isri.report.charts import Chart
from isri.report.result import Plotted, plain

TOLERANCE = 0.02
NOT_CHECKED = "not checked"
_AS_DEFINED = Asking()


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
    harness: dict[str, dict[str, float]] = field(default_factory=dict)  # lm-eval's own figures, by task and group

    @property
    def figures(self) -> str:
        """lm-eval's, of the benchmark as a whole where it gives them."""
        found = self.harness.get(self.benchmark) or self.metrics
        return ", ".join(f"{name} {value:.4g}" for name, value in found.items())


@dataclass(frozen=True, repr=False)
class Evaluation(Plotted):
    scores: list[Score]

    def of(self, model: str) -> list[Score]:
        return [score for score in self.scores if score.model == model]

    def headline(self) -> str:
        return "\n".join(dict.fromkeys(f"{score.benchmark}: {score.note}" for score in self.scores if score.note))

    def table(self) -> pd.DataFrame:
        rows = [
            {"benchmark": s.benchmark, "model": s.model, "items": s.items, "metric": s.metric}
            | {"score": f"{s.score:.1%}" if s.score.defined else "-"}
            | {"change": f"{s.change:+.1%}" if s.change.defined else "-", "status": s.status, "lm-eval": s.figures}
            for s in self.scores
        ]
        return pd.DataFrame(rows)

    def to_dict(self) -> dict[str, Any]:
        return {"tolerance": TOLERANCE, "scores": plain(self.scores)}

    @property
    def drawable(self) -> bool:
        return plots.has_scores(self.to_dict())

    def chart(self) -> Chart:
        return plots.preservation(self.to_dict())


def _items(results: dict[str, Any], benchmark: Benchmark) -> pd.DataFrame:
    """A row for each item, with its metrics under the task's first filter."""
    rows = []
    for name, task in benchmark.tasks.items():
        samples, wanted = results["samples"][name], [key for key, higher in task.higher_is_better().items() if higher]
        first = samples[0]["filter"]
        for sample in (sample for sample in samples if sample["filter"] == first):
            scalars = [key for key in wanted if isinstance(sample.get(key), Real | np.bool_)]
            chance = 1 / len(task.doc_to_choice(sample["doc"])) if task.OUTPUT_TYPE == "multiple_choice" else 0.0
            rows.append(
                {f"{key},{first}".removesuffix(",none"): float(sample[key]) for key in scalars} | {"chance": chance}
            )
    return pd.DataFrame(rows)


def _aggregates(results: dict[str, Any]) -> dict[str, dict[str, float]]:
    """lm-eval's own figures for each task and group, without their standard errors."""
    return {
        task: {
            key.removesuffix(",none"): float(value)
            for key, value in values.items()
            if "," in key and isinstance(value, Real) and not key.startswith("bypass") and "_stderr" not in key
        }
        for task, values in results["results"].items()
    }


def _change(before: Floats, after: Floats) -> Estimate:
    binary = np.isin([before, after], (0, 1)).all()
    return statistics.accuracy_change(before, after) if binary else statistics.mean(after - before)


def _compare(lms: Mapping[str, LM], benchmark: Benchmark, asking: Asking) -> list[Score]:
    items, scores = [], []
    for label, lm in lms.items():
        results = asking.results(label, lm, benchmark)
        items.append(_items(results, benchmark))
        scores.append(Score(benchmark.name, label, len(items[-1]), harness=_aggregates(results)))
    metrics = pd.concat(items).drop(columns="chance").dropna(axis=1)
    if (metric := next((name for name in metrics if metrics[name].between(0, 1).all()), None)) is None:
        return [_uncompared(score) for score in scores]
    baseline, chance = items[0][metric].to_numpy(), float(items[0]["chance"].mean())
    for index, own in enumerate(items):
        values, means = own[metric].to_numpy(), own[metrics.columns].mean().to_dict()
        found = replace(scores[index], metric=metric, score=statistics.share(values), chance=chance, metrics=means)
        change = _change(baseline, values) if index else Estimate()
        scores[index] = replace(
            found, change=change, status=preservation(change, scores[0].score, chance) * bool(index)
        )
    return scores


def _uncompared(score: Score) -> Score:
    figures = {f"{task} {key}": value for task, values in score.harness.items() for key, value in values.items()}
    return replace(score, status=NOT_CHECKED, note="its items have no one accuracy to compare", metrics=figures)


def run_suite(models: Mapping[str, Model], suite: Sequence[Benchmark], asking: Asking = _AS_DEFINED) -> Evaluation:
    """Score labelled models of one pair in lockstep, and compare each with the first."""
    lms = LM.lockstep(list(models.values()), truncate=asking.truncate, seed=asking.seed)
    return _run_suite(dict(zip(models, lms, strict=True)), suite, asking)


def run_suite_on(address: str, recipe: Recipe, suite: Sequence[Benchmark], asking: Asking) -> Evaluation:
    """The same, with the models loaded and run by the workers of a Ray cluster."""
    with connected(address, [recipe.placement]) as cluster:
        return _run_suite(remote_lms(cluster, recipe, asking), suite, asking)


def _run_suite(lms: Mapping[str, LM], suite: Sequence[Benchmark], asking: Asking) -> Evaluation:
    scores = []
    for benchmark in suite:
        cause = benchmark.missing
        try:
            scores += [] if cause else _compare(lms, benchmark, asking)
        except Exception as error:  # one benchmark that cannot run must not cost the other results
            notice(f"{benchmark.name} was not checked: {(cause := described(error))}")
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
    truncate: bool = False,
    seed: int = 0,
    ray: str | None = None,
) -> Evaluation:
    """A model's benchmark scores and, given its patched form, whether that keeps them. `items=None` runs all items."""
    asking = Asking(
        num_fewshot=shots, truncate=truncate, options={"apply_chat_template": chat, "fewshot_as_multiturn": chat}
    )
    if ray is not None:
        return run_suite_on(ray, Recipe.of(model, patched), load_suite(tasks, data, items, seed), asking)
    models = {model.name: model} if patched is None else {"finetuned": model, "patched": patched}
    return run_suite(models, load_suite(tasks, data, items, seed), asking)
