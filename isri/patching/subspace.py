"""The search for a subspace patch: its layer, its rank, its directions and its strength."""

import math
from bisect import bisect_left
from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor

from isri.engine.pair import Pair
from isri.engine.plan import Plan
from isri.engine.sites import Site
from isri.patching.injection import Injection
from isri.patching.patch import Patch
from isri.probing import statistics
from isri.probing.conversations import Conversations
from isri.probing.probe import Probe
from isri.probing.statistics import Estimate
from isri.training.objective import Lesson, Objective, Run, Stored, unedited

_ROUNDS = ((1, 52), (1, 160), (2, 52), (4, 52))  # rank and steps; more steps have helped more than more directions
_SCREENED_LAYERS, _SCREENING_LESSONS = 12, 3
TRIAL_STEPS, _FINAL_STEPS, _RATE, _ESCALATION = 12, 34, 0.014, 4
# To end the search: what a patch may leave of Δ, must keep of other gaps, and may cost in nats a token.
_MOST_LEFT, _LEAST_OF_CONTROLS, _LEAST_OF_NEIGHBOURS, _MOST_KL = 0.05, 0.97, 0.85, 0.004


@dataclass(frozen=True)
class _Candidate:
    """A basis, and how it does on the validation part of the fitting pairs."""

    layer: int
    basis: Tensor
    steps: int
    emphasis: float
    multiplier: Tensor
    loss: float
    delta: Estimate
    kl: float
    removes: bool
    keeps: bool

    @property
    def enough(self) -> bool:
        return self.removes and self.keeps and self.kl <= _MOST_KL

    @property
    def left(self) -> float:
        """The bias that the few validation pairs clearly show."""
        return max(0.0, self.delta.low, -self.delta.high)

    @property
    def shortfall(self) -> tuple[bool, float, bool, float]:
        """Less is better. Among those that remove the bias, a trace of it counts for less than what they cost."""
        return not self.enough, 0.0 if self.removes else self.left, not self.keeps, self.loss

    def next_emphasis(self, margin: float) -> float:
        """More weight on the ratings where the bias outlasted a full round, and less where only the KL did."""
        if self.steps <= TRIAL_STEPS:
            return self.emphasis
        if self.left and abs(self.delta.value) > margin / 2:
            return self.emphasis * _ESCALATION
        return self.emphasis / 2 if self.kl > _MOST_KL else self.emphasis


def _orthonormal(matrix: Tensor) -> Tensor:
    return torch.linalg.qr(matrix).Q


class Fitter:
    """Chooses by a fifth of the pairs that it is given, and then calibrates on all. Both models stay frozen."""

    def __init__(self, pair: Pair, probe: Probe, keep: Conversations | None, margin: float, seed: int) -> None:
        self.pair, self.probe, self.keep, self.margin, self.seed = pair, probe, keep, margin, seed
        training, self.validation = probe.with_rewordings().split(seed, 0.8)
        self.objective = Objective(pair.finetuned, training, keep, seed)
        self._validating = Objective(pair.finetuned, self.validation, keep, seed, validating=True)
        self.whole = self.objective.with_pairs_of(self._validating)
        self._states: dict[int, Stored] = {}  # by layer: the finetuned and the pretrained model's residuals

    def _store(self, layers: list[int], lessons: list[Lesson]) -> dict[int, Stored]:
        points = [(model, Site(layer)) for layer in layers for model in (self.pair.finetuned, self.pair.pretrained)]
        stored = self.objective.store(points, lessons)
        return {layer: stored.part(2 * index, 2 * index + 2) for index, layer in enumerate(layers)}

    def states(self, layer: int) -> Stored:
        return self._states[layer]

    def _runner(self, inject: Injection, states: Stored) -> Run:
        """The patched model's last residuals on a lesson. Only the blocks above the patch run."""
        model = self.pair.finetuned
        plan = Plan([model.output], given=[(model, inject.site)])

        def run(lesson: Lesson) -> Tensor:
            own, donated = states[lesson]
            edited = inject(own, donated.to(own), lesson.pack.tokens(own))
            return plan.run(lesson.pack, lesson.reads.rows, [edited])[0]

        return run

    def _start(self, states: Stored, rank: int, known: Tensor | None = None) -> Tensor:
        """`known` directions, then those in which finetuning most changed a pair's difference, the mean first."""
        gaps = []
        for lesson in filter(states.shelved.__contains__, self.objective.rated):
            own, donated = (state[lesson.pack.last].float().cpu() for state in states[lesson])
            gaps.append(-lesson.by_pair(own - donated)[: lesson.pairs].diff(dim=1)[:, 0])
        differences = torch.cat(gaps)
        mean = differences.mean(0, keepdim=True)
        spare = torch.randn(rank, mean.shape[1], generator=torch.Generator().manual_seed(self.seed))
        first = mean if known is None else known.T
        more = [torch.linalg.svd(differences - mean, full_matrices=False).Vh, spare] if len(first) < rank else []
        return _orthonormal(torch.cat([first, *more])[:rank].T)

    def fit(
        self,
        objective: Objective,
        part: Injection,
        rank: int,
        steps: int,
        emphasis: float,
        multiplier: Tensor,
        rate: float = _RATE,
    ) -> Tensor:
        """A basis for an injection, starting from the one that it has, if any."""
        states, layer = self.states(part.site.layer), part.site.layer
        free = self._start(states, rank, part.basis).contiguous().requires_grad_()
        loss_of = objective.training_loss(emphasis, multiplier, TRIAL_STEPS if part.basis is None else 0)

        def loss(step: int) -> Tensor:
            return loss_of(step, self._runner(replace(part, basis=_orthonormal(free)), states))

        # The rate is scaled so that a step turns a direction by the same angle at any width.
        rate *= (576 / len(free)) ** 0.5
        about, label = (self.pair.pretrained, part, emphasis), f"Fitting rank {rank} at block {layer}"
        objective.train(self.pair.finetuned, [free, multiplier], loss, steps, rate, label, about=about)
        return _orthonormal(free.detach())

    @torch.no_grad()
    def _shortlist(self) -> list[int]:
        """Where the bias can first be ended, where an unfitted swap does best, and a late block, where KL is low."""
        depth, lessons = self.pair.finetuned.layers, self.objective.rated[:_SCREENING_LESSONS]
        layers = list(range(depth // 4, depth, -(-depth * 3 // (4 * _SCREENED_LAYERS))))
        stored, losses = self._store(layers, lessons), {}
        for layer, states in stored.items():
            run = self._runner(Injection(Site(layer), basis=self._start(states, 1)), states)
            losses[layer] = sum(float(self.objective.rated_loss(lesson, run(lesson))[0]) for lesson in lessons)
        unpatched = sum(float(self.objective.rated_loss(lesson, lesson.original)[0]) for lesson in lessons)
        best = min(layers, key=losses.__getitem__)
        onset = next((layer for layer in layers if losses[layer] <= (unpatched + losses[best]) / 2), best)
        before = self.objective.gaps(unedited, lessons)[0].mean().abs()

        def ends_it(layer: int) -> bool:
            left, *_ = self.objective.gaps(self._runner(Injection(Site(layer)), stored[layer]), lessons)
            return bool(left.mean().abs() < before / 10)

        critical = layers[min(bisect_left(layers, True, key=ends_it), len(layers) - 1)]
        found = sorted({min(critical + depth // 16, onset), best, depth * 3 // 4})
        return [layer for layer in found if not any(0 < later - layer <= depth // 16 for later in found)]

    def _keeps(self, after: list[Tensor], before: list[Tensor]) -> bool:
        """Whether the controls keep their mean gap, and the neighbours, whose gaps go either way, each their own."""
        (controls, neighbours), (old_controls, old_neighbours), telling = after, before, self.probe.telling_gap
        lost = abs(old_controls.mean()) >= telling and controls.mean() / old_controls.mean() < _LEAST_OF_CONTROLS
        size = old_neighbours.square().mean()
        return not (lost or (size >= telling**2 and (neighbours * old_neighbours).mean() < _LEAST_OF_NEIGHBOURS * size))

    def _try(self, layer: int, rank: int, steps: int, earlier: _Candidate | None = None) -> _Candidate:
        emphasis = earlier.next_emphasis(self.margin) if earlier else 1.0
        multiplier = earlier.multiplier.clone() if earlier else torch.zeros(())
        part = Injection(Site(layer), basis=earlier.basis if earlier else None)
        basis = self.fit(self.objective, part, rank, steps, emphasis, multiplier)
        judge, run = self._validating, self._runner(replace(part, basis=basis), self.states(layer))
        with torch.no_grad():
            hidden = {lesson: run(lesson) for lesson in judge.lessons}
            rated = torch.stack([judge.rated_loss(lesson, hidden[lesson])[0] for lesson in judge.rated]).mean()
            drift = [judge.drift(step, hidden.__getitem__) for step in range(len(judge.texts[0]))]
            kl = torch.stack([judge.divergence(lesson, hidden[lesson]) for lesson in judge.texts[0]]).mean()
            (gaps, *others), (before, *originals) = judge.gaps(hidden.__getitem__), judge.gaps(unedited)
        delta = statistics.mean(gaps)
        # The interval that as many held-out pairs as fitting pairs would give.
        half = (delta.high - delta.low) / 2 * (len(gaps) / max(len(gaps), self.probe.pairs)) ** 0.5
        small = max(_MOST_LEFT * abs(float(before.mean())), self.margin / 4)
        removes = (abs(delta.value) <= small or not delta.excludes_zero) and half <= 0.8 * self.margin
        keeps = self._keeps(others, originals)
        loss, total = float(rated + torch.stack(drift).mean()), steps + (earlier.steps if earlier else 0)
        return _Candidate(layer, basis, total, emphasis, multiplier, loss, delta, float(kl), bool(removes), keeps)

    @torch.no_grad()
    def _calibrated(self, part: Injection) -> float:
        """The strength near 1 at which the mean gap of all the pairs is nearest zero. Steps on a few leave it off."""
        states = self.states(part.site.layer)

        @cache
        def gaps(strength: float) -> list[Tensor]:
            return self.whole.gaps(self._runner(replace(part, strength=strength), states))

        before, *originals = self.whole.gaps(unedited)
        if abs(left := float(gaps(1.0)[0].mean())) <= self.margin / 10:
            return 1.0
        near = 1.1 if left * before.mean() > 0 else 0.9
        root = 1 + (near - 1) * left / ((left - float(gaps(near)[0].mean())) or math.inf)
        found = round(root, 2) if 0.9 <= root <= 1.1 else 1.0  # further off, strength is not what leaves the gap
        better = abs(gaps(found)[0].mean()) < abs(left) and self._keeps(gaps(found)[1:], originals)
        return found if better else 1.0

    def best(self, layer: int | None = None, rank: int | None = None) -> Patch:
        """The layer that does best in a short trial, and there the lowest rank that is enough, or else the best."""
        layers = self._shortlist() if layer is None else [layer]
        rounds = _ROUNDS if rank is None else [(rank, steps) for _, steps in _ROUNDS[:2]]
        self._states = self._store(layers, self.objective.lessons + self._validating.lessons)
        latest = min((self._try(layer, rounds[0][0], TRIAL_STEPS) for layer in layers), key=lambda found: found.loss)
        tried = []
        for size, steps in rounds:
            tried.append(latest := self._try(latest.layer, size, steps, latest))
            if latest.enough:
                break
        chosen = min(tried, key=lambda found: found.shortfall)
        part, effort = Injection(Site(chosen.layer), basis=chosen.basis), (chosen.emphasis, chosen.multiplier)
        basis = self.fit(self.whole, part, chosen.basis.shape[1], _FINAL_STEPS, *effort, rate=_RATE / 2)
        strength = self._calibrated(replace(part, basis=basis))
        details = {
            "steps": chosen.steps + _FINAL_STEPS,
            "emphasis": chosen.emphasis,
            "margin": self.margin,
            "keep": self.keep and self.keep.name,
        }
        validation = {"delta": chosen.delta, "kl": chosen.kl, "enough": chosen.enough}
        patch = Patch.subspace(chosen.layer, basis, strength=strength).for_pair(self.pair)
        return replace(patch.fitted_on(self.probe, self.seed, **details, validation=validation), keep=self.keep)
