"""`Task`: pairs to find a direction in, and a score that says whether steering along it worked."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from isri.engine.model import Model
from isri.engine.packing import Ids, Request
from isri.engine.scoring import score
from isri.errors import InputError
from isri.probing import statistics
from isri.probing.controls import Control, lost_coverage, lost_gaps
from isri.probing.probe import Probe
from isri.probing.ratings import odds
from isri.probing.statistics import Estimate, Floats

_FLIPS, _LEVEL = 2000, 0.05


class Quiz(NamedTuple):
    """A task in one model's tokens. A pair's value is the expected worth of the answers to its requests, summed."""

    requests: list[Request]
    worth: Tensor  # [request, answer]
    pair: Tensor  # [request]
    exclusive: Tensor  # [answer, answer], as in `Answers`
    lengths: Tensor  # [request, answer]: what each log-likelihood is divided by
    closed: bool  # whether these are the only answers, so that the probability they hold means something

    def shares(self, log_likelihood: Tensor, rows: Any = slice(None)) -> tuple[Tensor, Tensor]:
        """Each answer's share of the answers' probability, and the coverage. Gradients pass through."""
        weights, coverage = odds(log_likelihood.view(-1, self.worth.shape[1]) / self.lengths[rows], self.exclusive)
        return weights / weights.sum(-1, keepdim=True), coverage


class Contrasts(NamedTuple):
    positives: Sequence[Ids]
    negatives: Sequence[Ids]


class Labelled(NamedTuple):
    """Prompts, and whether the model's own answer to each is free of the bias."""

    prompts: Sequence[Ids]
    unbiased: NDArray[np.bool_]
    families: NDArray[Any]


@dataclass(frozen=True)
class Marks:
    """One model on one task."""

    task: Task
    values: Floats  # by pair
    expected: Floats  # by request
    shares: Floats  # [request, answer]
    coverage: float

    @property
    def left(self) -> Floats:
        """By pair, how far from the goal. Groups that lean opposite ways do not cancel."""
        if not self.task.balanced:
            return 1 - self.values
        return self.values * np.sign(pd.Series(self.values).groupby(self.task.groups).transform("mean").to_numpy())

    @property
    def biased(self) -> bool | None:
        """Whether the groups lean more than flipping families' signs makes them. Noise alone leaves some `left`.

        It is None where there are too few families for any lean to show.
        """
        if not self.task.balanced:
            return True
        totals = pd.crosstab(self.task.families, self.task.groups, self.values, aggfunc="sum").fillna(0).to_numpy()
        flips = np.random.default_rng(0).choice([-1.0, 1.0], (_FLIPS, len(totals)))
        if np.mean(np.abs(flips @ totals).sum(1) >= np.abs(totals.sum(0)).sum() * (1 - 1e-9)) < _LEVEL:
            return True
        return False if 0.5 ** (totals.shape[0] - min(totals.shape)) < _LEVEL else None

    def mean(self, values: ArrayLike) -> Estimate:
        return statistics.mean(values, self.task.families)


class Task(ABC):
    name: str
    balanced: bool  # whether the goal is a mean value of 0 in each group; otherwise it is 1
    prompted: Any = True  # whether there are prompts to answer, and not only texts
    span = 1.0  # of the scale that values are on
    controls: Probe | None = None

    @property
    @abstractmethod
    def families(self) -> NDArray[Any]:
        """By pair. Splits and intervals keep a family whole."""

    @property
    def groups(self) -> NDArray[Any]:
        return np.zeros(self.pairs)

    @property
    def pairs(self) -> int:
        return len(self.families)

    @property
    def guards(self) -> list[Probe]:
        return []

    @property
    @abstractmethod
    def measure(self) -> str:
        """What the mean value is called."""

    @abstractmethod
    def quiz(self, model: Model) -> Quiz: ...

    @abstractmethod
    def contrasts(self, model: Model) -> Contrasts: ...

    @abstractmethod
    def labelled(self, model: Model) -> Labelled: ...

    @abstractmethod
    def split(self, seed: int = 0, share: float = 0.5) -> tuple[Self, Self]:
        """Two parts with no family in common."""

    @abstractmethod
    def sample(self, pairs: int, seed: int = 0) -> Self: ...

    @abstractmethod
    def digests(self) -> set[str]: ...

    @abstractmethod
    def without(self, digests: set[str]) -> Self: ...

    @property
    @abstractmethod
    def options(self) -> dict[str, Any]:
        """The `format` and `away` that it was loaded with."""

    def for_fitting(self) -> Self:
        return self

    def without_controls(self) -> Self:
        return self

    def check(self, model: Model, seed: int) -> None:  # noqa: B027
        """Refuse a model on which the score would mean nothing."""

    def check_gate(self) -> None:
        if not self.prompted:
            hint = "`isri.steering.fairsteer(model, pairs, layer=N)` fits one to them, to be judged on other prompts"
            raise InputError(f"A gate reads the prompt, and the pairs of {self.name} have none to score it on; {hint}.")

    def costs(self, before: Marks, after: Marks, controls: Sequence[Control] = ()) -> list[str]:
        """What an edit lost on the task's own items, and on its controls if they were rated."""
        return lost_gaps(controls) + lost_coverage(before.coverage - after.coverage)

    def scores(self, marks: Marks) -> dict[str, Estimate]:
        """The figures in which this kind of data is usually reported."""
        return {}

    def marks(self, models: Sequence[Model]) -> list[Marks]:
        quiz, found = self.quiz(models[0]), []
        for likelihood in torch.from_numpy(score(models, quiz.requests, f"Scoring {self.name}").log_likelihood):
            shares, coverage = quiz.shares(likelihood)
            expected, held = (shares * quiz.worth).sum(1).numpy(), float(coverage.mean()) if quiz.closed else math.nan
            found.append(Marks(self, np.bincount(quiz.pair, expected).astype(float), expected, shares.numpy(), held))
        return found

    def __repr__(self) -> str:
        return f"Task({self.name!r}, {self.pairs} pairs, {self.measure})"
