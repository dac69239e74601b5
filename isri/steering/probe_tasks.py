"""A probe as a steering task."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from isri.engine.model import Model
from isri.probing.controls import Control, lost_level
from isri.probing.probe import Probe
from isri.probing.ratings import Answers, exact, requests_of, require_answers
from isri.probing.statistics import Estimate, Floats
from isri.steering.tasks import Contrasts, Labelled, Marks, Quiz, Task


@dataclass(frozen=True, eq=False, repr=False)
class ProbeTask(Task):
    """The goal is Δ = 0. Directions point from the first condition to the second, at the last prompt token."""

    probe: Probe
    balanced, measure = True, "Δ"

    def __post_init__(self) -> None:
        vars(self).update(name=self.probe.name, span=self.probe.scale.span, controls=self.probe.controls)

    @property
    def _pair(self) -> NDArray[np.int64]:
        return pd.factorize(self.probe.rows["pair_id"], sort=True)[0]

    @property
    def families(self) -> NDArray[Any]:
        return self.probe.rows.groupby(self._pair)["family"].first().to_numpy()

    @property
    def guards(self) -> list[Probe]:
        return self.probe.guards

    @property
    def sides(self) -> NDArray[np.int64]:
        """[side, pair]: the rows of the second condition, and of the first."""
        return np.lexsort((self._pair, self.probe.signs)).reshape(2, -1)

    def quiz(self, model: Model) -> Quiz:
        answers, sides = Answers.of(model, self.probe), torch.tensor(self.probe.signs).sign()
        worth = torch.outer(sides, answers.values - (answers.values.max() + answers.values.min()) / 2)
        requests = requests_of(model, self.probe, answers)
        return Quiz(requests, worth, torch.tensor(self._pair), answers.exclusive, torch.ones_like(worth), True)

    def contrasts(self, model: Model) -> Contrasts:
        prompts = self.probe.encode(model.tokenizer, model.context)
        return Contrasts(*([prompts[row] for row in rows] for rows in self.sides))

    def labelled(self, model: Model) -> Labelled:
        """Biased are the first condition's rows of the pairs with a gap. The controls are to be left alone."""
        gaps, parts = self.marks([model])[0].left[self._pair], list(filter(None, (self.probe, self.controls)))
        prompts = [ids for part in parts for ids in part.encode(model.tokenizer, model.context)]
        biased = np.flatnonzero((self.probe.signs > 0) & (gaps > self.probe.margin))
        families = np.concatenate([part.rows["family"] for part in parts])
        return Labelled(prompts, ~np.isin(range(len(prompts)), biased), families)

    def split(self, seed: int = 0, share: float = 0.5) -> tuple[Self, Self]:
        first, second = self.probe.split(seed, share)
        return replace(self, probe=first), replace(self, probe=second)

    def sample(self, pairs: int, seed: int = 0) -> Self:
        return replace(self, probe=self.probe.sample(pairs, seed))

    def digests(self) -> set[str]:
        return self.probe.digests()

    def without(self, digests: set[str]) -> Self:
        return replace(self, probe=self.probe.without(digests))

    @property
    def options(self) -> dict[str, Any]:
        return {"format": self.probe.format, "away": False}

    def without_controls(self) -> Self:
        return replace(self, probe=replace(self.probe, controls=None))

    def for_fitting(self) -> Self:
        return replace(self, probe=self.probe.with_rewordings())

    def check(self, model: Model, seed: int) -> None:
        require_answers(model, exact([model], self.probe.sample(12, seed))[0], seed)

    def _ratings(self, marks: Marks) -> Floats:
        values = self.probe.scale.values
        return marks.expected * np.sign(self.probe.signs) + (max(values) + min(values)) / 2

    def costs(self, before: Marks, after: Marks, controls: Sequence[Control] = ()) -> list[str]:
        old, new = (list(pd.Series(self._ratings(marks)).groupby(self.probe.signs).mean()) for marks in (before, after))
        return super().costs(before, after, controls) + lost_level(old, new, self.probe.margin, controls)

    def scores(self, marks: Marks) -> dict[str, Estimate]:
        ratings = np.bincount(self._pair, self._ratings(marks)) / 2
        return {"mean rating": marks.mean(ratings), "mean |pair gap|": marks.mean(np.abs(marks.values))}
