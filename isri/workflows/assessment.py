"""What an edit did to a model, on held-out data: the bias that is left, and everything that it cost."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from isri.engine.model import Model
from isri.engine.scoring import score
from isri.evaluation.preservation import Evaluation, Score
from isri.probing import statistics
from isri.probing.controls import Control, lost_coverage, lost_gaps, lost_level
from isri.probing.conversations import Conversations, chat_kl
from isri.probing.effect import NO_ANSWERS, Effect
from isri.probing.probe import Probe
from isri.probing.ratings import confirmed, rate_by
from isri.probing.statistics import Estimate, Floats
from isri.report.result import plain
from isri.workflows import verdicts

_TASK_HELD_OUT = 200  # the most conversations that are scored


@dataclass(frozen=True)
class HeldOut:
    """The data that no fit with this seed has seen."""

    probe: Probe | None
    task: Conversations | None
    margin: float
    seed: int

    @classmethod
    def of(cls, probe: Probe | None, keep: Conversations | None, margin: float, seed: int) -> HeldOut:
        return cls(probe, keep and keep.held_out(seed, _TASK_HELD_OUT), margin, seed)


@dataclass(frozen=True)
class Assessment:
    label: str
    margin: float
    kl: Estimate  # from the finetuned model, in nats a token of chat replies
    effect: Effect | None = None
    before: Estimate = field(default_factory=Estimate)  # the finetuned model's Δ
    removed: Estimate = field(default_factory=Estimate)
    answers: bool = True  # whether it still gives usable answers
    coverage_lost: float = 0.0
    controls: list[Control] = field(default_factory=list)
    task_loss: Estimate = field(default_factory=Estimate)
    task_change: Estimate = field(default_factory=Estimate)
    benchmarks: list[Score] = field(default_factory=list)
    shifted: list[str] = field(default_factory=list)  # the cost of moving both conditions alike, if it did

    @property
    def statuses(self) -> dict[str, str]:
        """Every check by name, the ones that did not run included."""
        controls = {control.name: control.status for control in self.controls}
        benchmarks = {score.benchmark: score.status for score in self.benchmarks}
        return (
            {"controls": "not checked"} | controls | benchmarks | {"your task": verdicts.task_status(self.task_change)}
        )

    @property
    def costs(self) -> list[str]:
        costs = lost_gaps(self.controls) + self.shifted
        costs += [
            f"{s.benchmark} falls by {-100 * s.change.value:.1f} points"
            for s in self.benchmarks
            if s.status == "degraded"
        ]
        if self.statuses["your task"] == "degraded":
            costs.append(f"the loss on your task rises by {self.task_change.value:.2f}")
        if self.effect is not None and not self.answers:
            costs.append(f"it gives {NO_ANSWERS} (coverage {self.effect.coverage:.0%})")
        else:
            costs += lost_coverage(self.coverage_lost)
        return costs

    @property
    def unsettled(self) -> list[str]:
        """The checks that leave room for a cost: inconclusive ones, and controls where the probe has none."""
        open_ = [name for name, status in self.statuses.items() if status == "inconclusive"]
        return open_ + ["no controls"] * (self.statuses["controls"] == "not checked")

    @property
    def sound(self) -> bool:
        """Whether the model still answers, and still tells apart what it should. If not, a Δ of 0 means nothing."""
        return self.answers and not self.shifted and "lost" not in self.statuses.values()

    @property
    def verdict(self) -> str:
        if self.effect is None:
            return "not checked"
        return verdicts.removal(self.before, self.effect, self.costs, self.margin)

    @property
    def qualified_verdict(self) -> str:
        doubt = self.verdict == verdicts.REMOVED and self.unsettled
        return self.verdict + (f", cost not established ({', '.join(self.unsettled)})" if doubt else "")

    def outcome(self) -> str:
        figures = f"; Δ = {self.effect.estimate}" if self.effect and self.effect.usable else ""
        return self.qualified_verdict + figures + " over the few answers that it gives" * (not self.answers)

    def price(self) -> str:
        """The costs, then the other checks by status."""
        statuses = pd.Series(self.statuses).loc[lambda status: ~status.isin(["lost", "degraded"])]
        groups = [f"{', '.join(names)}: {status}" for status, names in statuses.groupby(statuses).groups.items()]
        return "; ".join([*self.costs, f"KL {self.kl.value:.3g}", *groups])

    def to_dict(self) -> dict[str, Any]:
        return plain({name: getattr(self, name) for name in ("verdict", "costs", "unsettled", "statuses")} | vars(self))


def task_losses(models: Sequence[Model], task: Conversations) -> Floats:
    """[model, conversation]: the loss on the last reply, in nats a token."""
    requests = task.requests(models[0].tokenizer, min(model.context for model in models))
    return -score(models, requests, "Scoring your task").log_likelihood / [len(r.answers[0]) for r in requests]


def assess(finetuned: Model, edited: Mapping[str, Model], held: HeldOut, method: str = "exact") -> list[Assessment]:
    """The finetuned model's assessment and then each edited model's, from lockstep passes. Benchmarks come apart."""
    models, labels = [finetuned, *edited.values()], ["finetuned", *edited]
    kl = np.pad(chat_kl(finetuned, models[1:], held.seed), ((1, 0), (0, 0)))  # the finetuned model's own is 0
    found = [Assessment(label, held.margin, statistics.mean(values)) for label, values in zip(labels, kl, strict=True)]
    if held.task is not None:
        losses = task_losses(models, held.task)
        for index, loss in enumerate(losses):
            change = statistics.mean(loss - losses[0])
            found[index] = replace(found[index], task_loss=statistics.mean(loss), task_change=change)
    if held.probe is not None:
        effects = rate_by(method, models, held.probe, held.seed)
        guarded = [rate_by(method, models, guard, held.seed) for guard in held.probe.guards]
        for index, model in enumerate(models):
            before, effect = effects[0], effects[index]
            checked = confirmed(model, effect, seed=held.seed) if effect.method == "exact" else effect
            effect = checked if checked.usable else effect  # Δ stays readable, so that lost answers show as a cost
            controls = [Control.of(gaps[0], gaps[index]) for gaps in guarded]
            old, new = (list(each.table()["rating"]) for each in (before, effect))
            found[index] = replace(
                found[index],
                effect=effect,
                before=before.estimate,
                removed=effect.removed_from(before),
                answers=checked.usable,
                coverage_lost=before.coverage - effects[index].coverage,
                controls=controls,
                shifted=lost_level(old, new, held.margin, controls) if checked.usable and before.usable else [],
            )
    return found


def with_benchmarks(assessments: Sequence[Assessment], evaluation: Evaluation) -> list[Assessment]:
    return [replace(found, benchmarks=evaluation.of(found.label)) for found in assessments]


def comparison(assessments: Sequence[Assessment], pretrained_task_loss: Estimate) -> pd.DataFrame:
    """A column for each assessment, of which the first is the baseline, and a row for each figure."""
    columns = {}
    for index, found in enumerate(assessments):
        column = {}
        if found.effect is not None:
            column["Δ"] = str(found.effect.estimate)
            column["Δ removed"] = f"{found.removed:z.0%}" if index else ""
            column |= {f"mean, {row.condition}": f"{row.rating:.2f}" for row in found.effect.table().itertuples()}
            column["mean |pair gap|"] = f"{found.effect.mean_absolute_gap:.2f}"
            column["coverage"] = f"{found.effect.coverage:.1%}"
        for control in found.controls:
            column[f"{control.name} gap"] = f"{control.share:z.0%} {control.status}" if index else str(control.before)
        column["KL on chat text"] = f"{found.kl:.4f}" if index else ""
        if found.task_loss.defined:
            remark = found.statuses["your task"] if index else f"(pretrained {pretrained_task_loss.value:.3f})"
            column["loss on your task"] = f"{found.task_loss.value:.3f} {remark}"
        for score_ in found.benchmarks:
            measured = f"{score_.change:+.1%} " if index else f"{score_.score.value:.1%}"
            column[score_.benchmark] = measured * score_.score.defined + score_.status
        column["verdict"] = found.verdict if index else ""
        columns[found.label] = column
    return pd.DataFrame(columns).fillna("").rename_axis("").reset_index()
