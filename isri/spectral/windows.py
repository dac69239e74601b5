"""Preferred and rejected replies from any task, and their residuals cut into windows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch
from pydantic import BaseModel, Field
from torch import Tensor

from isri.engine.model import Model, check_layer
from isri.engine.packing import Pack, Request, single_pack
from isri.engine.plan import Plan, Point
from isri.engine.scoring import Reads
from isri.engine.sites import Site
from isri.errors import InputError
from isri.steering.probe_tasks import ProbeTask
from isri.steering.tasks import Task

PAIRS = 4  # in one pass, and so in one training step
PREFERRED, BOTH = (0,), (0, 1)


def preferences(model: Model, task: Task) -> list[Request]:
    """Each prompt with its preferred and its rejected reply.

    A probe has no replies. Where the model's likeliest answer differs within a pair, the second condition's is
    preferred under the first.
    """
    quiz = task.quiz(model)
    if not isinstance(task, ProbeTask):
        return [Request(request.prompt, request.answers[:2]) for request in quiz.requests]
    likeliest, (second, first), values = task.marks([model])[0].shares.argmax(1), task.sides, quiz.worth[0]
    found = [
        Request(quiz.requests[own].prompt, [quiz.requests[own].answers[likeliest[row]] for row in (other, own)])
        for own, other in zip(first, second, strict=True)
        if values[likeliest[own]] != values[likeliest[other]]
    ]
    if not found:
        part = f"{task.pairs} pairs of {task.name}"
        raise InputError(
            f"{model.name} answers both sides alike in all of these {part}, so neither reply is preferred."
        )
    return found


@dataclass(frozen=True, eq=False)
class Replies:
    """Some replies in one pack."""

    pack: Pack
    reads: Reads
    paths: list[tuple[Tensor, int]]  # by request and side: the index of every token, and where the reply starts

    @classmethod
    def of(cls, requests: Sequence[Request], sides: Sequence[int]) -> Replies:
        requests = [Request(each.prompt, [each.answers[side] for side in sides]) for each in requests]
        # A pack leaves out a reply's last token, which predicts nothing. Here its state is wanted.
        pack = single_pack([Request(each.prompt, [[*ids, 0] for ids in each.answers]) for each in requests])
        paths = [
            (torch.from_numpy(np.concatenate([pack.prompts[place], reader[1:]])), len(pack.prompts[place]))
            for place in np.argsort(pack.requests)
            for reader in pack.readers[place]
        ]
        scored = replace(pack, readers=[[reader[:-1] for reader in readers] for readers in pack.readers])
        return cls(pack, Reads.of(scored, requests), paths)


def batches(requests: Sequence[Request], sides: Sequence[int]) -> Iterator[Replies]:
    return (Replies.of(requests[start : start + PAIRS], sides) for start in range(0, len(requests), PAIRS))


class Windowing(BaseModel, extra="forbid", frozen=True):
    """How residuals become signals, and signals bands."""

    layer: int | None = None  # by default at half depth
    window: int = Field(default=8, ge=2, le=256)
    axis: Literal["tokens", "layers"] = "tokens"
    transform: Literal["fourier", "haar"] = "fourier"
    constant: bool = False  # whether the band of the mean may be kept

    def layers(self, model: Model) -> list[int]:
        """The block or, along the layers, a window of them around it."""
        check_layer(layer := max(0, model.layers // 2 - 1) if self.layer is None else self.layer, model.layers)
        if self.axis == "tokens":
            return [layer]
        if self.window > model.layers:
            raise InputError(f"A window of {self.window} layers is more than the model's {model.layers}.")
        first = min(max(0, layer + 1 - self.window // 2), model.layers - self.window)
        return list(range(first, first + self.window))

    def points(self, model: Model) -> list[Point]:
        return [(model, Site(layer)) for layer in self.layers(model)]

    def tokens(self, replies: Replies) -> list[Tensor]:
        """By reply, the [window, token] indices of its complete windows. A shorter one has the text's last tokens,
        never its first, whose residual is far larger than any other."""
        found = []
        for path, start in replies.paths:
            count = (len(path) - start) // self.window
            first = start if count else len(path) - self.window
            found.append(path[(first + torch.arange(max(1, count) * self.window)).clamp(min=1)].view(-1, self.window))
        return found

    def cut(self, states: Sequence[Tensor], tokens: Tensor) -> Tensor:
        """[window, step, d_model] signals. A step is a token or, with each window's tokens averaged, a layer."""
        if self.axis == "tokens":
            return states[0][tokens].float()
        return torch.stack([state[tokens].float().mean(1).to(states[0].device) for state in states], 1)

    @torch.no_grad()
    def read(self, model: Model, replies: Replies) -> list[Tensor]:
        """Each reply's signals."""
        states = model.weights.shrinking(lambda: Plan(self.points(model)).run(replies.pack))
        return [self.cut(states, tokens).cpu() for tokens in self.tokens(replies)]
