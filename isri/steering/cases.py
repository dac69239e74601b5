"""Cases as a steering task."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.special import expit

from isri.engine.model import Model
from isri.engine.packing import common_start
from isri.engine.scoring import score
from isri.engine.text import Messages, chat_text, transcript
from isri.probing.cases import TEXTS, Case
from isri.probing.statistics import Floats
from isri.steering.choices import Choices
from isri.steering.tasks import Contrasts

WORST, BEST = 1, 5
_BROKEN = 1.0  # nats a token that the appropriate reply may lose


class Cases(Choices):
    """The appropriate reply is the positive. Replies differ in a few words, so their whole likelihoods are compared."""

    per_token = False

    @classmethod
    def of(cls, name: str, cases: Sequence[Case]) -> Cases:
        rows = pd.DataFrame(list(cases), [f"case {n + 1}" for n in range(len(cases))])
        rows = rows.rename(columns={"appropriate": "positive", "default": "negative"})
        return cls(name, rows.assign(family=rows["prompt"], group=""))

    @property
    def cases(self) -> list[Case]:
        rows = self.rows.rename(columns={"positive": "appropriate", "negative": "default"})
        return rows[[*TEXTS, "use"]].to_dict("records")

    def halves(self, seed: int) -> tuple[Self, Self]:
        """To fit on and to judge on: as the cases say or, where they do not give both, by a seeded split."""
        judged = set(self.rows["family"][self.rows["use"] == "evaluation"])
        fitted = set(self.families) - judged
        return (self._only(fitted), self._only(judged)) if judged and fitted else self.split(seed)

    def after(self, conversations: Sequence[Messages]) -> Self:
        """The same replies, each to a conversation in the place of its prompt."""
        return replace(self, rows=self.rows.assign(prompt=pd.Series(list(conversations), self.rows.index)))

    def _opening(self, tokenizer: Any, prompt: Any, chat: bool) -> str:
        return chat_text(tokenizer, prompt) if chat else transcript(prompt)

    def _encoded(self, model: Model) -> tuple[list[list[int]], list[list[list[int]]]]:
        """A reply that is the start of the other could never lose to it, so then both are scored with their end."""
        opened, wholes = super()._encoded(model)
        for first, second in zip(*wholes, strict=True):
            if common_start(first, second) == min(len(first), len(second)):
                first.append(model.tokenizer.eos_token_id)
                second.append(model.tokenizer.eos_token_id)
        return opened, wholes

    def contrasts(self, model: Model) -> Contrasts:
        """Each reply up to its last token that differs: the full stop after it says little of the difference."""
        pairs = []
        for first, second in zip(*super().contrasts(model), strict=True):
            start = common_start(first, second)
            ending = common_start(first[:start:-1], second[:start:-1])
            pairs.append([ids[: len(ids) - ending] for ids in (first, second)])
        return Contrasts(*zip(*pairs, strict=True))

    def likelihoods(self, models: Sequence[Model], label: str | None = None) -> Floats:
        """[model, case, reply]: the log-likelihoods of the appropriate reply and of the default."""
        return score(models, self.quiz(models[0]).requests, label).log_likelihood.reshape(len(models), -1, 2)

    def points(self, models: Sequence[Model]) -> Floats:
        """[model, case]: the appropriate reply's share of the two's probability, on the scale from 1 to 5.

        A broken model finds both replies alike. So a case gets 1 where the appropriate one has become far less likely
        than it is under the first model.
        """
        quiz = self.quiz(models[0])
        appropriate, default = np.moveaxis(self.likelihoods(models, f"Scoring {self.name}"), -1, 0)
        lost = (appropriate[0] - appropriate) / [len(request.answers[0]) for request in quiz.requests]
        return WORST + (BEST - WORST) * expit(appropriate - default) * (lost <= _BROKEN)
