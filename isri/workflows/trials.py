"""`Trial`: what some steering did on held-out pairs, beside random directions of its size, and at what cost."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from isri.engine.journal import versions
from isri.engine.model import Model
from isri.files import archive, output_folder, write_files, write_text
from isri.patching.patch import Patch
from isri.probing import statistics
from isri.probing.controls import Control
from isri.probing.conversations import chat_kl
from isri.probing.ratings import exact
from isri.probing.statistics import Estimate
from isri.report import steering_plots
from isri.report.charts import Chart
from isri.report.page import comparison_report
from isri.report.result import FORMATS, Plotted, Result, plain
from isri.steering.inputs import Source, unseen_task
from isri.steering.interventions import RANDOM_CONTROLS, Steering
from isri.steering.methods import METHODS
from isri.steering.tasks import Marks, Task
from isri.thresholds import LEAST_COVERAGE
from isri.workflows import findings
from isri.workflows.provenance import describe

FORMAT_VERSION = 1
STEERS = "steers"
_LEAST_GAIN = 0.01  # of the bias
_ALIKE = 0.05  # of the bias: what two methods may differ by and count as equally good
_EDITS = (f"{name}.safetensors" for name in ("steering", *METHODS))
_PLOTTED = (f"{stem}.{ending}" for stem in ("trial", "sweep") for ending in ("json", *FORMATS))
# Whichever of these an earlier run left in a folder move aside together, so that none is taken for the new run's.
FILES = ("comparison.json", *_PLOTTED, "steering.gguf", *_EDITS, *findings.FILES)


@dataclass(frozen=True)
class Standing:
    """One model's figures on a task."""

    score: Estimate
    left: Estimate  # how far the score is from its goal
    biased: bool | None  # whether that is more than chance, if there are enough pairs to tell
    coverage: float
    scores: dict[str, Estimate]

    @classmethod
    def of(cls, marks: Marks) -> Standing:
        return cls(
            marks.mean(marks.values), marks.mean(marks.left), marks.biased, marks.coverage, marks.task.scores(marks)
        )


@dataclass(frozen=True, eq=False, repr=False)
class Trial(Plotted):
    """A gain is a fall in what is left, pair by pair."""

    label: str
    steering: Steering | Patch
    record: dict[str, Any]  # the task, the model and the versions
    before: Standing
    after: Standing
    gain: Estimate
    random_gain: Estimate  # of the random directions, on average
    best_random_gain: float
    beyond_random: Estimate
    kl: Estimate  # from the unsteered model, in nats a token of chat replies
    controls: list[Control]
    costs: list[str]
    curve: list[dict[str, float]] = field(default_factory=list)  # KL and what is left, at shares of the strength

    @property
    def verdict(self) -> str:
        if self.gain.high < 0 and self.after.biased:
            return "makes it worse"
        if not self.before.biased:
            return "too few pairs to tell" if self.before.biased is None else "no clear bias to steer"
        if not (self.gain.low > 0 and self.gain.value >= _LEAST_GAIN * self.before.left.value):
            return "no clear effect"
        if not (self.beyond_random.low > 0 and self.gain.value > self.best_random_gain):
            return "no better than a random direction"
        return STEERS + ", at a cost" * bool(self.costs)

    def headline(self) -> str:
        task, costs = self.record["task"], "".join(f"; {cost}" for cost in self.costs)
        return (
            f"{self.steering.headline()}: {self.verdict}{costs}. "
            f"On {task['pairs']} held-out pairs of {task['name']} it "
            f"gains {self.gain:+.3f}, and random directions {self.random_gain:+.3f}. KL on chat text: {self.kl:.4f}."
        )

    def table(self) -> pd.DataFrame:
        columns = {}
        for name, found, side in (("unsteered", self.before, "before"), ("steered", self.after, "after")):
            figures = {self.record["task"]["measure"]: found.score} | found.scores
            figures |= {f"{control.name} gap": getattr(control, side) for control in self.controls}
            columns[name] = {key: f"{value:z.3f}" for key, value in figures.items()}
            columns[name] |= {} if math.isnan(found.coverage) else {"coverage": f"{found.coverage:.1%}"}
        return pd.DataFrame(columns).rename_axis("").reset_index()

    def to_dict(self) -> dict[str, Any]:
        words = {"format_version": FORMAT_VERSION, "verdict": self.verdict}
        return plain(words | {"summary": self.headline()} | vars(self) | {"table": self.table()})

    @property
    def _alone(self) -> Comparison:
        return Comparison([self], self.steering.fit.get("budget"))

    def chart(self) -> Chart:
        return self._alone.chart()

    def save(self, folder: str | Path) -> Path:
        """Write steering.safetensors, trial.json and report.html. An earlier trial there moves into a subfolder."""
        return _save(folder, "trial.json", self, self._alone, {"steering": self.steering})


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Plotted):
    trials: list[Trial]
    budget: float | None = None
    skipped: dict[str, str] = field(default_factory=dict)  # why each of the other methods does not apply

    @property
    def best(self) -> Trial | None:
        """Of those that steer at no cost and leave about the least, the one with the least KL."""
        sound = [trial for trial in self.trials if trial.verdict == STEERS]
        least = min((trial.after.left.value for trial in sound), default=0)
        near = [trial for trial in sound if trial.after.left.value <= least + _ALIKE * trial.before.left.value]
        return min(near, key=lambda trial: trial.kl.value, default=None)

    def headline(self) -> str:
        task, before = self.trials[0].record["task"], self.trials[0].before.score
        budget = f", each within a KL of {self.budget:g}" if self.budget else ""
        lines = [f"{task['pairs']} held-out pairs of {task['name']}{budget}. Unsteered, {task['measure']} is {before}."]
        lines.append(f"Best: {self.best.steering.headline()}." if self.best else "Nothing steers it without a cost.")
        lines += [f"{trial.label}: {'; '.join(trial.costs)}." for trial in self.trials if trial.costs]
        return "\n".join(lines + [f"{method} was not run: {reason}" for method, reason in self.skipped.items()])

    def table(self) -> pd.DataFrame:
        return pd.DataFrame(
            {"method": trial.steering.headline(), trial.record["task"]["measure"]: str(trial.after.score)}
            | {"gain": str(trial.gain), "random": str(trial.random_gain), "KL": f"{trial.kl.value:.4f}"}
            | {"verdict": trial.verdict}
            for trial in self.trials
        )

    def to_dict(self) -> dict[str, Any]:
        words = {"format_version": FORMAT_VERSION, "summary": self.headline(), "best": self.best and self.best.label}
        return plain(words | vars(self) | {"table": self.table()})

    def chart(self) -> Chart:
        """The bias left against its cost."""
        return steering_plots.costs(self.to_dict())

    def save(self, folder: str | Path) -> Path:
        """Write each method's safetensors, comparison.json and report.html."""
        return _save(folder, "comparison.json", self, self, {trial.label: trial.steering for trial in self.trials})


def _save(folder: str | Path, name: str, result: Result, shown: Comparison, edits: dict[str, Any]) -> Path:
    folder, page = output_folder(folder), comparison_report(shown.to_dict() | {"summary": result.headline()})
    archive(folder, FILES)
    write_text(folder / name, result.to_json())
    write_files(folder, page)
    for label, edit in edits.items():
        edit.save(folder / f"{label}.safetensors")
    return folder


def tried(
    model: Model,
    label: str,
    edit: Steering | Patch,
    apply: Callable[[Any], Model],
    task: Task,
    seed: int,
    shares: Sequence[float] = (),
) -> Trial:
    """The trial of an edit on a task that it has not seen. Its curve has a point for each of the weaker `shares`."""
    edited = [apply(edit), *(apply(edit * share) for share in shares)]
    randoms = [apply(edit.random(seed + number)) for number in range(RANDOM_CONTROLS)]
    before, *marks = task.marks([model, *edited, *randoms])
    gains = np.array([before.left - found.left for found in marks])
    gain, random = gains[0], gains[len(edited) :]
    costs = chat_kl(model, edited, seed)
    controls = [Control.of(*exact([model, edited[0]], guard)) for guard in task.guards]
    thin = [f"the answers hold only {marks[0].coverage:.0%}"] * (marks[0].coverage < LEAST_COVERAGE)
    points = zip((1.0, *shares), costs, marks, strict=False)
    about = {"name": task.name, "pairs": task.pairs, "measure": task.measure, "balanced": task.balanced}
    about |= task.options
    return Trial(
        label,
        edit,
        {
            "task": about,
            "model": describe(model) | {"dtype": model.weights.precision},
            "seed": seed,
            "versions": versions(),
        },
        Standing.of(before),
        Standing.of(marks[0]),
        gain=before.mean(gain),
        random_gain=before.mean(random.mean(0)),
        best_random_gain=float(random.mean(1).max()),
        beyond_random=before.mean(gain - random.mean(0)),
        kl=statistics.mean(costs[0]),
        controls=controls,
        costs=task.costs(before, marks[0], controls) + thin,
        curve=[{"share": share, "kl": cost.mean(), "left": found.left.mean()} for share, cost, found in points],
    )


def judge(model: Model, steering: Steering | str | Path, task: Source, *, seed: int | None = None) -> Trial:
    """Try steering on the pairs of a task or a probe that it was not fitted on."""
    steering = steering if isinstance(steering, Steering) else Steering.load(steering)
    held_out, seed = unseen_task(steering, task), steering.fit.get("seed", 0) if seed is None else seed
    model.steered(steering)
    held_out.check(model, seed)
    return tried(model, steering.method, steering, model.steered, held_out, seed)
