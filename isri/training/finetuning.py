"""Finetuning a LoRA on conversations: to their replies, or to what other models would say."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from isri.engine.model import Model
from isri.engine.packing import Request
from isri.engine.plan import Plan
from isri.engine.scoring import answer_scores
from isri.engine.shelf import Shelf, Shelved
from isri.engine.sites import Site
from isri.errors import InputError
from isri.probing.conversations import Conversations
from isri.training.lora import Lora, train
from isri.training.objective import Lesson, divergence

_REPLIES = 4  # in one step
_IMITATING_RANK, _IMITATING_RATE = 8, 2e-3


def finetune(model: Model, data: Conversations, rank: int, epochs: float, rate: float, seed: int) -> Lora:
    """A LoRA on every block. The loss is on the assistant's turns alone."""
    if not (0 < epochs < math.inf and 0 < rate < math.inf):
        raise InputError(f"The epochs and the rate must be above 0, not {epochs} and {rate}.")
    requests, rng = data.by_reply().requests(model.tokenizer, model.context), np.random.default_rng(seed)
    order = np.concatenate([rng.permutation(len(requests)) for _ in range(math.ceil(epochs))])
    lora = Lora.on(model, range(model.layers), rank, seed)
    plan = Plan([lora.model.output])

    def loss(step: int) -> Tensor:
        lesson = Lesson.of([requests[index] for index in order[step * _REPLIES :][:_REPLIES]])
        likelihood, _ = answer_scores(lora.model, plan.run(lesson.pack, lesson.reads.rows)[0], lesson.reads)
        return -likelihood.sum() / len(lesson.reads.target)

    train(lora.model, lora.parameters, loss, math.ceil(epochs * len(requests) / _REPLIES), rate, "Finetuning")
    return lora


def imitate(
    model: Model, examples: Sequence[tuple[Model, Sequence[Request]]], blocks: range, steps: int, seed: int
) -> Lora:
    """A LoRA whose next-token distributions follow, on each set of requests, those of that set's own teacher."""
    lora = Lora.on(model, blocks, _IMITATING_RANK, seed)
    sets: list[list[tuple[Lesson, Shelved, Shelved]]] = []
    start = lora.model, Site(blocks[0] - 1)
    plan, shelf = Plan([lora.model.output], given=[start]), Shelf()
    for teacher, requests in examples:
        lessons = [Lesson.of(requests[first : first + 2]) for first in range(0, len(requests), 2)[:steps]]
        with torch.no_grad():
            states = (Plan([(model, start[1]), teacher.output]).run(lesson.pack) for lesson in lessons)
            sets.append([(each, shelf.put(a), shelf.put(b)) for each, (a, b) in zip(lessons, states, strict=True)])

    def loss(step: int) -> Tensor:
        total = torch.zeros(())
        for lesson, below, taught in (lessons[step % len(lessons)] for lessons in sets):
            [hidden] = plan.run(lesson.pack, lesson.reads.rows, [below.get()])
            total = total + divergence(model, taught.get()[lesson.reads.rows], hidden)
        return total

    train(lora.model, lora.parameters, loss, steps, _IMITATING_RATE, "Distilling")
    return lora
