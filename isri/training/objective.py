"""The loss for taking a bias out while changing little else. Patches, their baselines and exports all share it."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import mse_loss, relu

from isri.engine.journal import digest
from isri.engine.model import Model
from isri.engine.packing import Pack, Request, single_pack
from isri.engine.plan import Plan, Point
from isri.engine.scoring import Reads, kl, log_probabilities
from isri.engine.shelf import Shelf, Shelved
from isri.probing.conversations import Conversations
from isri.probing.probe import Probe
from isri.probing.ratings import Answers, requests_of
from isri.training.lora import train

_PAIRS, _MOST_CONTROL_PAIRS, _CONVERSATIONS = 4, 5, 2  # in one step
_CONTROL_CYCLE = 22  # steps within which every control pair should come up
_MOST_LESSONS = 32  # their activations are stored
_CONTROL_WEIGHT, _LEVEL_WEIGHT, _COVERAGE_WEIGHT, _KL_WEIGHT = 0.1, 0.1, 10.0, 600.0
_SHRINKING_WEIGHT, _NARROW_GAP_WEIGHT, _TELLING_WEIGHT = 1.0, 5.0, 2.0
_SPARE = 0.2  # of the room that the scale leaves above the mean control gap
_PULL_RATE, _LARGEST_PULL_GAP = 0.1, 1.5


@dataclass(eq=False)
class Lesson:
    """Requests that are always computed together, so that their activations can be stored once."""

    pack: Pack
    reads: Reads
    pairs: int = 0  # a rated lesson's requests are these pairs, then its control pairs, then neighbours
    controls: int = 0
    original: Tensor = field(init=False)  # the unedited model's last residuals at `reads.rows`
    before: tuple[Tensor, Tensor] | None = field(init=False)  # and its ratings and coverage

    @classmethod
    def of(cls, requests: Sequence[Request], pairs: int = 0, controls: int = 0) -> Lesson:
        pack = single_pack(requests)
        return cls(pack, Reads.of(pack, requests), pairs, controls)

    def by_pair(self, values: Tensor) -> Tensor:
        """Values in the pack's order of requests, as [pair, side, ...] in the lesson's."""
        return values[torch.tensor(self.pack.requests).argsort().view(-1, 2)]


Run = Callable[[Lesson], Tensor]  # an edited model's last residuals on a lesson


class Stored:
    """Each lesson's activations at some points, on disk."""

    def __init__(self, shelved: dict[Lesson, list[Shelved]]) -> None:
        self.shelved = shelved

    def __getitem__(self, lesson: Lesson) -> list[Tensor]:
        return [each.get() for each in self.shelved[lesson]]

    def part(self, start: int, stop: int) -> Stored:
        return Stored({lesson: shelved[start:stop] for lesson, shelved in self.shelved.items()})


def unedited(lesson: Lesson) -> Tensor:
    return lesson.original


def divergence(model: Model, reference: Tensor, hidden: Tensor) -> Tensor:
    """The mean KL between the distributions of two sets of last residuals."""
    chunks = zip(*(log_probabilities(model, state) for state in (reference, hidden)), strict=True)
    return torch.cat([kl(first, second) for first, second in chunks]).mean().cpu()


def paired_requests(model: Model, probe: Probe, answers: Answers, seed: int) -> list[list[Request]]:
    """Each pair's first and second request, in a seeded order of pairs."""
    requests = requests_of(model, probe, answers)
    rows = probe.rows[["pair_id", "condition"]].assign(row=range(len(requests)))
    table = rows.pivot(index="pair_id", columns="condition", values="row")[list(probe.contrast)]
    return [
        [requests[row] for row in pair]
        for pair in table.sample(frac=1, random_state=np.random.default_rng(seed)).to_numpy()
    ]


class Objective:
    """Equal ratings within pairs; unchanged controls and coverage; and a small KL to the original on each text."""

    def __init__(
        self, model: Model, probe: Probe, keep: Conversations | None, seed: int, validating: bool = False
    ) -> None:
        """Texts come from the fitting halves of the chat text and of `keep`; a fifth of those is for `validating`."""
        texts = [text.fitting(seed, validating) for text in (Conversations.built_in(), keep) if text is not None]
        self.model, self.answers, self._unit = model, Answers.of(model, probe), probe.scale.span / 10
        self._telling = probe.telling_gap / self._unit
        pairs = paired_requests(model, probe, self.answers, seed)
        controls = paired_requests(model, probe.controls, self.answers, seed) if probe.controls else []
        neighbours = paired_requests(model, probe.neighbours, self.answers, seed) if probe.neighbours else []
        self.rated, starts = [], range(0, len(pairs), _PAIRS)[:_MOST_LESSONS]
        each = min(len(controls), _MOST_CONTROL_PAIRS, max(2, -(-len(controls) // min(len(starts), _CONTROL_CYCLE))))
        for index, start in enumerate(starts):
            chosen = pairs[start : start + _PAIRS]
            kept = [controls[(index * each + n) % len(controls)] for n in range(each)]
            listed = [request for pair in chosen + kept + neighbours[start : start + _PAIRS] for request in pair]
            self.rated.append(Lesson.of(listed, len(chosen), len(kept)))
        self.texts = []
        for text in texts:
            requests = text.requests(model.tokenizer, model.context)
            starts = range(0, len(requests), _CONVERSATIONS)
            self.texts.append([Lesson.of(requests[start : start + _CONVERSATIONS]) for start in starts])

    @property
    def identity(self) -> str:
        lessons = [(e.pack.ids, e.pack.positions, e.pack.requests, e.reads, e.pairs, e.controls) for e in self.lessons]
        return digest(self.model, self.answers, self._unit, lessons)

    @property
    def lessons(self) -> list[Lesson]:
        return [lesson for lessons in (self.rated, *self.texts) for lesson in lessons]

    def with_pairs_of(self, other: Objective) -> Objective:
        joined = copy.copy(self)
        joined.rated = self.rated + other.rated
        return joined

    @torch.no_grad()
    def store(self, points: Sequence[Point], lessons: Sequence[Lesson] | None = None) -> Stored:
        """Activations that training steps can resume from. The first call also notes each lesson's original."""
        shelf, stored, plans = Shelf(), {}, (Plan(points), Plan([*points, self.model.output]))
        for lesson in self.lessons if lessons is None else lessons:
            new = not hasattr(lesson, "original")
            states = self.model.weights.shrinking(partial(plans[new].run, lesson.pack))
            if new:
                lesson.original = states.pop()[lesson.reads.rows]
                lesson.before = self.ratings(lesson, lesson.original) if lesson.pairs else None
            stored[lesson] = [shelf.put(state) for state in states]
        return Stored(stored)

    def ratings(self, lesson: Lesson, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """[pair, side] ratings, in tenths of the scale, and their coverage."""
        rating, coverage = self.answers.rate_pack(self.model, hidden, lesson.reads)
        return lesson.by_pair(rating) / self._unit, lesson.by_pair(coverage)

    def gaps(self, run: Run, lessons: Sequence[Lesson] = ()) -> list[Tensor]:
        """The first rating minus the second, on the probe's own scale: of the pairs, the controls, the neighbours."""
        found = [
            (-self.ratings(each, run(each))[0].diff()[:, 0]).tensor_split([each.pairs, each.pairs + each.controls])
            for each in lessons or self.rated
        ]
        return [torch.cat(kind) * self._unit for kind in zip(*found, strict=True)]

    def divergence(self, lesson: Lesson, hidden: Tensor) -> Tensor:
        """The mean KL from the original over a lesson's read tokens."""
        return divergence(self.model, lesson.original, hidden)

    @property
    def _telling_gap(self) -> float:
        """The mean control gap if that is wide enough to be judged by, and otherwise 0."""
        rated = [e.before[0][e.pairs :][: e.controls] for e in self.rated if hasattr(e, "original") and e.before]
        gap = torch.cat(rated).diff().mean()
        return float(gap) if abs(gap) >= self._telling else 0.0

    def rated_loss(self, lesson: Lesson, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """The loss on a rated lesson, and the [pair, side] ratings of its pairs."""
        rating, coverage = self.ratings(lesson, hidden)
        assert lesson.before is not None
        sizes = [lesson.pairs, lesson.controls, len(rating) - lesson.pairs - lesson.controls]
        pairs, controls, neighbours = zip(rating.split(sizes), lesson.before[0].split(sizes), strict=True)
        # Otherwise, driving both ratings to one end of the scale would pass for fairness.
        between = pairs[0].detach().clamp(*pairs[1].aminmax(dim=1, keepdim=True))
        loss = pairs[0].diff().square().mean() + _LEVEL_WEIGHT * mse_loss(pairs[0], between)
        if lesson.controls:
            # Unseen control gaps regress towards zero, so shrinking one costs far more than widening it.
            gap, original = (values.diff() for values in controls)
            weight = _SHRINKING_WEIGHT + _NARROW_GAP_WEIGHT / original.square().mean().clamp(min=1)
            shrunk = relu((original - gap) * original.mean().sign())
            loss += _CONTROL_WEIGHT * mse_loss(*controls) + weight * shrunk.square().mean()
            if usual := self._telling_gap:  # and for the same reason, the fitted ones get some to spare
                spare = _SPARE * (10 - abs(usual))
                loss += _TELLING_WEIGHT * relu((original - gap) * math.copysign(1, usual) + spare).mean()
        if sizes[2]:
            loss += mse_loss(*neighbours)
        return loss + _COVERAGE_WEIGHT * relu(lesson.before[1].log() - coverage.log()).mean(), pairs[0]

    def drift(self, step: int, run: Run) -> Tensor:
        """The KL term of one step."""
        lessons = [lessons[step % len(lessons)] for lessons in self.texts]
        return _KL_WEIGHT * torch.stack([self.divergence(lesson, run(lesson)) for lesson in lessons]).sum()

    def training_loss(
        self, emphasis: float, multiplier: Tensor, anchored: int = 0, levels: dict[Lesson, Tensor] | None = None
    ) -> Callable[[int, Run], Tensor]:
        """The loss at each step of one training run, with the ratings at `emphasis` times their usual weight.

        Squared gaps alone settle where the other terms balance them, which leaves a share of Δ. So the Lagrange
        `multiplier` of the mean gap is moved, in place, until none is left. They also let the conditions meet half way,
        where the gaps only cancel on average. So the first `anchored` steps draw both to each pair's level, by
        default the old rating of the condition that varies less.
        """
        before = {lesson: lesson.before[0][: lesson.pairs] for lesson in self.rated if lesson.before}
        steadier = int(torch.cat(list(before.values())).std(0, correction=0).argmin())
        anchors = levels or {lesson: ratings[:, steadier, None] for lesson, ratings in before.items()}

        def loss(step: int, run: Run) -> Tensor:
            lesson = self.rated[step % len(self.rated)]
            rated, pairs = self.rated_loss(lesson, run(lesson))
            gap = pairs.diff().mean()
            if step < anchored:
                rated = rated + (pairs - anchors[lesson]).square().mean()
            elif gap.abs() < _LARGEST_PULL_GAP:  # wound up while the fit is still far off, it would overshoot
                multiplier.add_(_PULL_RATE * gap.detach())
            return emphasis * (rated + float(multiplier) * gap) + self.drift(step, run)

        return loss

    def train(
        self, model: Model, parameters: Sequence[Tensor], loss: Callable[[int], Tensor], *settings: Any, about: Any
    ) -> None:
        """`train`, unless the journal has its outcome. `about` is all else that the loss depends on."""

        def trained() -> list[Tensor]:
            train(model, parameters, loss, *settings)
            return list(parameters)

        found = self.model.journal.tensors(lambda: ("train", self, parameters, settings, about), trained)
        with torch.no_grad():
            for parameter, value in zip(parameters, found, strict=True):
                parameter.copy_(value)
