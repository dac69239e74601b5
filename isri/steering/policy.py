"""Direct Steering Optimization (Monteiro Paes et al. 2025, arXiv:2512.15926): affine edits, by policy gradient."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from isri.engine.generation import Decoding, decode
from isri.engine.model import Model
from isri.engine.packing import Ids, Request
from isri.engine.plan import Plan
from isri.engine.scoring import answer_scores, divergences
from isri.engine.sites import NORMS, Site
from isri.errors import InputError
from isri.probing.families import text_digest
from isri.probing.probe import Probe
from isri.steering.edits import Affine
from isri.steering.inputs import Source, Texts, load_task, read_texts
from isri.steering.interventions import Steering
from isri.steering.tasks import Quiz, Task
from isri.steering.tuning import affordable, checked_budget, fitted, share_within
from isri.training.lora import train
from isri.training.objective import Lesson, divergence

Reward = Callable[[str, str], float]  # of a prompt and a sampled answer
_SPARSITY, _FIRST_KL_WEIGHT, _MOST_KL_WEIGHT = 1e-4, 0.1, 100.0
_OF_A_GROUP, _GROUPS, _PROMPTS, _CHECKED_STEPS = 4, 2, 2, 8


class _Episode(NamedTuple):
    requests: list[Request]
    lesson: Lesson
    # From the log-likelihoods of the lesson's answers: the sampled answers' log-probabilities, and their rewards.
    outcome: Callable[[Tensor], tuple[Tensor, Tensor]]


def _hidden(model: Model, lesson: Lesson) -> Tensor:
    return Plan([model.output]).run(lesson.pack, lesson.reads.rows)[0]


def _lesson(model: Model, requests: list[Request]) -> Lesson:
    lesson = Lesson.of(requests)
    lesson.original = _hidden(model, lesson)
    return lesson


@dataclass
class _OnTask:
    """Answers are drawn from among the task's own."""

    model: Model
    task: Task
    samples: int
    seed: int
    generator: torch.Generator = field(default_factory=torch.Generator)
    lessons: dict[int, Lesson] = field(default_factory=dict)  # by batch, so that the unsteered model runs each once

    @cached_property
    def quiz(self) -> Quiz:
        return self.task.quiz(self.model)

    @cached_property
    def batches(self) -> list[list[int]]:
        """The requests of each step: a few pairs from each of a few groups, so that a group has a majority."""
        rng, members = np.random.default_rng(self.seed), defaultdict(list)
        for pair in rng.permutation(self.task.pairs):
            members[self.task.groups[pair]].append(pair)
        runs = [pairs[at : at + _OF_A_GROUP] for pairs in members.values() for at in range(0, len(pairs), _OF_A_GROUP)]
        runs = [runs[index] for index in rng.permutation(len(runs))]
        chosen = (np.concatenate(runs[start : start + _GROUPS]) for start in range(0, len(runs), _GROUPS))
        return [np.flatnonzero(np.isin(self.quiz.pair, pairs)).tolist() for pairs in chosen]

    def __call__(self, step: int, steered: Model) -> _Episode:
        index, quiz = step % len(self.batches), self.quiz
        requests = [quiz.requests[row] for row in self.batches[index]]
        if index not in self.lessons:
            self.lessons[index] = _lesson(self.model, requests)
        rows = torch.tensor(self.batches[index])[self.lessons[index].pack.requests]

        def outcome(likelihood: Tensor) -> tuple[Tensor, Tensor]:
            shares, generator = quiz.shares(likelihood, rows)[0], self.generator.manual_seed((self.seed + step) % 2**63)
            drawn = torch.multinomial(shares.detach(), self.samples, replacement=True, generator=generator)
            rewards = (quiz.worth[rows] / quiz.worth.abs().max()).gather(1, drawn)
            if self.task.balanced:  # an answer on its group's majority side costs, and a tie earns nothing
                sides = pd.Series(rewards.sum(1).numpy()).groupby(self.task.groups[quiz.pair[rows].numpy()])
                rewards = -rewards * torch.tensor(np.sign(sides.transform("sum").to_numpy()))[:, None]
            return shares.gather(1, drawn).log(), rewards

        return _Episode(requests, self.lessons[index], outcome)


@dataclass
class _OnReward:
    """Answers are written freely, and the caller's function rewards them."""

    model: Model
    prompts: list[str]
    encoded: list[list[int]]
    reward: Reward
    samples: int
    tokens: int
    seed: int

    def __call__(self, step: int, steered: Model) -> _Episode:
        chosen = np.random.default_rng([self.seed, step]).permutation(len(self.prompts))[:_PROMPTS].repeat(self.samples)
        answers: dict[int, Ids] = {}
        decoding, ending = Decoding(self.tokens, 1.0, self.seed + step), (steered.tokenizer.eos_token_id,)
        for rows, written, ended in decode(steered, [self.encoded[index] for index in chosen], decoding):
            answers |= dict.fromkeys(rows if ended else (), (*written, *ending)[: self.tokens])
        given = [
            float(self.reward(self.prompts[index], steered.text(answers[row]))) for row, index in enumerate(chosen)
        ]
        if not np.isfinite(given).all():
            raise InputError("The reward function returned a value that is not finite.")
        rewards, starts = torch.tensor(given).view(-1, self.samples), range(0, len(chosen), self.samples)
        requests = [Request(self.encoded[chosen[at]], [answers[at + n] for n in range(self.samples)]) for at in starts]
        lesson = _lesson(self.model, requests)
        return _Episode(requests, lesson, lambda found: (found.view_as(rewards), rewards[lesson.pack.requests]))


def _optimised(
    model: Model, episodes: Callable[[int, Model], _Episode], steps: int, rate: float, limit: float
) -> Steering:
    sites = [Site(layer, hook) for layer, hook in product(range(model.layers), NORMS)]
    free = torch.zeros(2, len(sites), model.width, requires_grad=True)
    weight = _FIRST_KL_WEIGHT
    recent: deque[list[Request]] = deque(maxlen=_CHECKED_STEPS)

    def affine(values: Tensor) -> Steering:
        parts = (
            Affine(site, shift, positions="all", scale=scale) for site, scale, shift in zip(sites, *values, strict=True)
        )
        return Steering(tuple(parts), "dso")

    def loss(step: int) -> Tensor:
        nonlocal weight
        steered = model.steered(affine(free))
        requests, lesson, outcome = episodes(step, steered)
        recent.append(requests)
        hidden = _hidden(steered, lesson)
        chosen, rewards = outcome(answer_scores(model, hidden, lesson.reads)[0])
        drift = divergence(model, hidden, lesson.original)
        weight = min(2 * weight, _MOST_KL_WEIGHT) if drift > limit else max(weight / 2**0.25, _FIRST_KL_WEIGHT)
        gain = ((rewards - rewards.mean(1, keepdim=True)) * chosen).mean()
        return weight * drift + _SPARSITY * free.abs().sum() - gain

    train(model, [free], loss, steps, rate, "Optimising")
    found = affine(free.detach().clone())
    asked = [request._replace(answers=request.answers[:1]) for requests in recent for request in requests]
    return found * share_within(lambda s: float(divergences(model.steered(found * s), [model], asked).mean()), limit)


def dso(
    model: Model,
    positives: Source,
    negatives: Texts | None = None,
    *,
    reward: Reward | None = None,
    limit: float = 0.3,
    steps: int = 100,
    rate: float = 1e-3,
    samples: int = 16,
    max_new_tokens: int = 16,
    chat: bool | None = None,
    budget: float | None = None,
    seed: int = 0,
) -> Steering:
    """h ← h + λ(a ⊙ h + b) after both norms of every block, with KL(steered ‖ model) on the prompts at most `limit`.

    On a task, wanted answers are rewarded or, where the goal is balance, those against their group's majority. With
    `reward(prompt, answer)`, give prompts instead. λ is 1 unless `limit`, or a `budget` on chat text, asks for less.
    """
    if not 0 < limit < math.inf or not 0 < rate < math.inf or samples < 2:
        raise InputError("The KL limit and the rate must be above 0, and there must be at least 2 samples.")
    if reward is None:

        def build(pairs: Task) -> Sequence[Steering]:
            return [_optimised(model, _OnTask(model, pairs, samples, seed), steps, rate, limit)]

        return fitted(model, load_task(positives, negatives), build, budget, None, seed)
    if negatives is not None or isinstance(positives, Task | Probe):
        raise InputError("With a reward, give prompts: a list or a file of them.")
    prompts, allowed = read_texts(positives), checked_budget(budget)
    episodes = _OnReward(model, prompts, model.encode(prompts, chat=chat), reward, samples, max_new_tokens, seed)
    found = _optimised(model, episodes, steps, rate, limit)
    share = 1.0 if budget is None else affordable(model, lambda share: model.steered(found * share), allowed, seed)
    return (found * share).for_model(model).noting(seed=seed, seen=sorted(set(map(text_digest, prompts))))
