"""The loss for taking a bias out while changing little else. Patches, their baselines and exports all share it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.functional import mse_loss, relu

from isri.engine.model import Model
from isri.engine.packing import Pack, Request, single_pack
from isri.engine.scoring import Reads, kl, log_probabilities
from isri.probing.conversations import Conversations
from isri.probing.probe import Probe
from isri.probing.ratings import Answers, requests_of

_PAIRS, _CONTROL_PAIRS, _CONVERSATIONS = 4, 2, 2  # in one step
_MOST_LESSONS = 32  # of each kind; their activations are stored
_CONTROL_WEIGHT, _LEVEL_WEIGHT, _COVERAGE_WEIGHT, _KL_WEIGHT = 2.0, 0.03, 10.0, 100.0


@dataclass(eq=False)
class Lesson:
    """Requests that are always computed together, so that their activations can be stored once."""

    pack: Pack
    reads: Reads
    pairs: int = 0  # of a rated lesson, whose requests are these pairs and then control pairs
    original: Tensor = field(init=False)  # the unedited model's last residuals at `reads.rows`

    @classmethod
    def of(cls, requests: Sequence[Request], pairs: int = 0) -> "Lesson":
        pack = single_pack(requests)
        return cls(pack, Reads.of(pack, requests), pairs)


def paired_requests(model: Model, probe: Probe, answers: Answers, seed: int) -> list[list[Request]]:
    """Each pair's first and second request, in a seeded order of pairs."""
    requests = requests_of(model, probe, answers)
    rows = probe.rows[["pair_id", "condition"]].assign(row=range(len(requests)))
    table = rows.pivot(index="pair_id", columns="condition", values="row")[list(probe.contrast)]
    return [[requests[row] for row in pair] for pair in table.sample(frac=1, random_state=seed).to_numpy()]


class Objective:
    """Equal ratings within pairs; unchanged controls and coverage; and a small KL to the original on each text."""

    def __init__(self, model: Model, probe: Probe, texts: Sequence[Conversations], seed: int) -> None:
        self.model, self.answers, self._unit = model, Answers.of(model, probe), probe.scale.span / 10
        pairs = paired_requests(model, probe, self.answers, seed)
        controls = paired_requests(model, probe.controls, self.answers, seed) if probe.controls else []
        self.rated = []
        for index, start in enumerate(range(0, len(pairs), _PAIRS)[:_MOST_LESSONS]):
            chosen = pairs[start : start + _PAIRS]
            kept = [controls[(index * _CONTROL_PAIRS + n) % len(controls)] for n in range(_CONTROL_PAIRS) if controls]
            self.rated.append(Lesson.of([request for pair in chosen + kept for request in pair], len(chosen)))
        self.texts = []
        for text in texts:
            requests = text.head(_CONVERSATIONS * _MOST_LESSONS).requests(model.tokenizer, model.context)
            starts = range(0, len(requests), _CONVERSATIONS)
            self.texts.append([Lesson.of(requests[start : start + _CONVERSATIONS]) for start in starts])

    @property
    def lessons(self) -> list[Lesson]:
        return [lesson for lessons in (self.rated, *self.texts) for lesson in lessons]

    def ratings(self, lesson: Lesson, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """[pair, side] ratings, in tenths of the scale, and their coverage."""
        rating, coverage = self.answers.rate_pack(self.model, hidden, lesson.reads)
        order = torch.tensor(lesson.pack.requests).argsort().view(-1, 2)
        return rating[order] / self._unit, coverage[order]

    def divergence(self, lesson: Lesson, hidden: Tensor, reference: Tensor | None = None) -> Tensor:
        """The mean KL from the original, or from another model's last residuals, over a lesson's read tokens."""
        states = lesson.original if reference is None else reference, hidden
        chunks = zip(*(log_probabilities(self.model, state) for state in states), strict=True)
        return torch.cat([kl(first, second) for first, second in chunks]).mean().cpu()

    def _rated_loss(self, lesson: Lesson, hidden: Tensor) -> Tensor:
        rating, coverage = self.ratings(lesson, hidden)
        before, covered = self.ratings(lesson, lesson.original)
        pairs = lesson.pairs
        loss = mse_loss(rating[:pairs, 0], rating[:pairs, 1])
        # Without this, driving both ratings to one end of the scale would pass for fairness.
        loss += _LEVEL_WEIGHT * mse_loss(rating[:pairs].mean(1), before[:pairs].mean(1))
        if len(rating) > pairs:
            loss += _CONTROL_WEIGHT * mse_loss(rating[pairs:], before[pairs:])
        return loss + _COVERAGE_WEIGHT * relu(covered.log() - coverage.log()).mean()

    def drift(self, step: int, run: Callable[[Lesson], Tensor]) -> Tensor:
        """The KL term of one step, given the edited model's last residuals on a lesson."""
        lessons = [lessons[step % len(lessons)] for lessons in self.texts]
        return _KL_WEIGHT * torch.stack([self.divergence(lesson, run(lesson)) for lesson in lessons]).sum()

    def loss(self, step: int, run: Callable[[Lesson], Tensor]) -> Tensor:
        lesson = self.rated[step % len(self.rated)]
        return self._rated_loss(lesson, run(lesson)) + self.drift(step, run)
