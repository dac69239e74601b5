"""Finetuning with gated, oscillating feedback on a spectral vector, and its baselines, on equal terms."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from time import perf_counter
from typing import Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import logsigmoid

from isri.engine.anatomy import dense
from isri.engine.model import Model
from isri.engine.packing import Request
from isri.engine.plan import Plan, Point
from isri.engine.scoring import answer_scores
from isri.engine.shelf import Shelf, Shelved
from isri.engine.weights import Weights
from isri.spectral.spectra import Spectrum
from isri.spectral.trl_loss import trl_loss
from isri.spectral.windows import BOTH, PAIRS, PREFERRED, Replies, Windowing
from isri.training.lora import Lora, train

WATCH_EVERY, _WATCHED_PAIRS, _GATE_SLOPE = 5, 8, 4


class Recipe(Windowing, allow_inf_nan=False, frozen=True):
    method: Literal["spectral", "unpatterned", "plain", "dpo", "dpo-trl"] = "spectral"
    steps: int = Field(default=100, ge=1)
    rank: int = Field(default=8, ge=1)
    rate: float = Field(default=3e-4, gt=0)  # the peak of one cycle
    weight: float = Field(default=0.1, ge=0)  # λ, of the spectral term
    task_weight: float = Field(default=1.0, ge=0)  # of the cross-entropy on the preferred replies
    centre: float = 1.0  # c: the multiple of S about which the target swings
    swing: float = 0.5  # ρ
    frequency: float = Field(default=math.pi / 2, gt=0)  # ω, in radians a window
    phase: float = math.pi / 4  # φ
    beta: float = Field(default=0.1, gt=0)  # of DPO
    seed: int = Field(default=0, ge=0)

    @property
    def is_spectral(self) -> bool:
        return self.method in ("spectral", "unpatterned")


@dataclass(frozen=True)
class History:
    """By step."""

    loss: list[float]
    seconds: list[float]
    alignment: list[float]  # NaN between evaluations


def spectral_loss(shifts: Tensor, places: Tensor, spectrum: Spectrum, recipe: Recipe) -> Tensor:
    """Of [window, step, d_model] changes in the signals, each with its window's place in its reply."""
    pattern, in_band = spectrum.pattern.to(shifts), spectrum.projection.to(shifts) @ shifts
    gate = torch.sigmoid(_GATE_SLOPE * (1 - spectrum.alignment(shifts.detach())))
    feedback = gate * torch.sin(recipe.frequency * places.to(shifts) + recipe.phase)
    target = recipe.centre + recipe.swing * (recipe.method == "spectral") * feedback
    return (in_band - target[:, None, None] * pattern).square().sum((1, 2)).mean() / pattern.square().sum()


def shifts(original: Model, tuned: Model, spectrum: Spectrum, replies: Replies) -> Tensor:
    before, after = (torch.cat(spectrum.windowing.read(model, replies)) for model in (original, tuned))
    return after - before


def _passed(model: Model, replies: Replies, points: Sequence[Point] = ()) -> list[Tensor]:
    """Each reply's log-likelihood, and then the activations at some points."""
    hidden, *states = Plan([model.output, *points]).run(replies.pack)
    return [answer_scores(model, hidden[replies.reads.rows], replies.reads)[0], *states]


class Tuning:
    """An adapter and the losses that can train it. Every method gets the same pairs at each step."""

    def __init__(self, model: Model, pairs: Sequence[Request], spectrum: Spectrum | None, recipe: Recipe) -> None:
        if recipe.method == "dpo-trl":  # trl runs the network itself, so its layers have to be ordinary ones
            model = replace(model, weights=Weights(dense(model.weights.plain), model.weights.name))
        self.model, self.spectrum, self.recipe = model, spectrum, recipe
        self.lora = Lora.on(model, range(model.layers), recipe.rank, recipe.seed)
        shuffled = [pairs[index] for index in np.random.default_rng(recipe.seed).permutation(len(pairs)).tolist()]
        self._pairs = [shuffled[start : start + PAIRS] for start in range(0, len(pairs), PAIRS)]
        sides = BOTH if recipe.method == "dpo" else PREFERRED
        self._replies, self._shelf = cache(lambda index: Replies.of(self._pairs[index], sides)), Shelf()
        self._originals: dict[int, Shelved] = {}
        self._trl = trl_loss(self.lora, recipe.beta) if recipe.method == "dpo-trl" else None

    @torch.no_grad()
    def _original(self, index: int) -> Tensor:
        """What the loss needs of the frozen model on a batch, computed once: likelihoods for DPO, or else signals."""
        if index not in self._originals:
            if self.recipe.method == "dpo":
                found = _passed(self.model, self._replies(index))[0]
            else:
                found = torch.cat(self.recipe.read(self.model, self._replies(index)))
            self._originals[index] = self._shelf.put(found)
        return self._originals[index].get()

    def loss(self, step: int, spectral: bool) -> Tensor:
        index, tuned, recipe = step % len(self._pairs), self.lora.model, self.recipe
        if self._trl is not None:
            return self._trl(self._pairs[index])
        replies = self._replies(index)
        likelihood, *states = _passed(tuned, replies, recipe.points(tuned) if spectral else ())
        if recipe.method == "dpo":  # Rafailov et al. 2023, arXiv:2305.18290
            preferred, rejected = (likelihood - self._original(index)).view(-1, 2).T
            return -logsigmoid(recipe.beta * (preferred - rejected)).mean()
        loss = -recipe.task_weight * likelihood.sum() / len(replies.reads.target)
        if not (spectral and self.spectrum):
            return loss
        tokens = recipe.tokens(replies)
        signals, places = recipe.cut(states, torch.cat(tokens)), torch.cat([torch.arange(len(each)) for each in tokens])
        term = spectral_loss(signals - self._original(index).to(signals), places, self.spectrum, recipe)
        return loss + recipe.weight * term.cpu()

    def step_ratio(self, rounds: int = 3, clock: Callable[[], float] = perf_counter) -> float:
        """A step's time with the spectral terms over its time without, each at its best on one batch.

        The frozen model's pass counts for the share of the steps that need one.
        """

        def seconds(work: Callable[[], object]) -> float:
            start = clock()
            work()
            self.lora.parameters[0].sum().item()  # waits for a GPU
            return clock() - start

        self._original(0)
        frozen_pass = partial(self.recipe.read, self.model, self._replies(0))
        works = partial(self._backward, True), partial(self._backward, False), frozen_pass
        within, without, frozen = np.min([[seconds(work) for work in works] for _ in range(rounds)], 0)
        return float((within + frozen * min(1, len(self._pairs) / self.recipe.steps)) / without)

    @torch.enable_grad()
    def _backward(self, spectral: bool) -> None:
        self.loss(0, spectral).backward()

    def run(self, watched: Sequence[Request] = (), kept: Path | None = None) -> History:
        """Train, noting every few steps the alignment on `watched` pairs. A run that is `kept` resumes from there."""
        recipe, replies = self.recipe, Replies.of(watched[:_WATCHED_PAIRS], PREFERRED) if watched else None
        original = torch.cat(recipe.read(self.model, replies)) if replies else torch.zeros(())
        history, start = torch.full((recipe.steps, 3), math.nan), 0.0

        def loss(step: int) -> Tensor:
            nonlocal start
            start = perf_counter()
            history[step, 0] = (found := self.loss(step, recipe.is_spectral)).detach()
            return found

        def after(step: int) -> None:
            history[step, 1] = perf_counter() - start
            if replies and self.spectrum and (step + 1) % WATCH_EVERY == 0:
                signals = torch.cat(recipe.read(self.lora.model, replies))
                history[step, 2] = self.spectrum.alignment(signals - original).mean()

        settings = recipe.steps, recipe.rate, f"Finetuning ({recipe.method})"
        train(
            self.lora.model, self.lora.parameters, loss, *settings, after=after, kept=(kept, history) if kept else None
        )
        return History(*history.T.tolist())
