"""What is read off packed forward passes: likelihoods, divergences and activations."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from isri.engine.packing import Ids, Pack, Request, packs
from isri.engine.plan import Plan, Point
from isri.progress import bar

if TYPE_CHECKING:
    from isri.engine.model import Model


class Reads(NamedTuple):
    """The predictions that a pack's answers need."""

    rows: Tensor  # the distinct tokens that predict an answer token
    row: Tensor  # per answer token, its index in `rows`
    target: Tensor  # per answer token, its id
    answer: Tensor  # per answer token, its answer, counted through the pack
    answers: int

    @classmethod
    def of(cls, pack: Pack, requests: Sequence[Request]) -> Reads:
        readers = [reader for request in pack.readers for reader in request]
        rows, row = np.unique(np.concatenate(readers), return_inverse=True)
        target = [token for index in pack.requests for answer in requests[index].answers for token in answer]
        answer = np.repeat(np.arange(len(readers)), [len(reader) for reader in readers])
        indices = (torch.as_tensor(values, dtype=torch.long) for values in (rows, row, target, answer))
        return cls._make([*indices, len(readers)])


def log_probabilities(model: Model, hidden: Tensor) -> Iterator[Tensor]:
    """The next-token distribution of each last residual, a few rows at a time, because vocabularies are large."""
    rows = max(16, (2**22 if hidden.is_cpu else 2**27) // model.weights.vocabulary)
    for chunk in hidden.split(rows):
        yield model.weights.unembed(chunk).log_softmax(-1, dtype=torch.float32)


def answer_scores(model: Model, hidden: Tensor, reads: Reads) -> tuple[Tensor, Tensor]:
    """Each answer's log-likelihood, and whether greedy decoding would write it, from the residuals at `reads.rows`."""
    totals, misses = torch.zeros(reads.answers, dtype=torch.float64), torch.zeros(reads.answers)
    start = 0
    for chunk in log_probabilities(model, hidden):
        inside = (reads.row >= start) & (reads.row < start + len(chunk))
        row, answer = reads.row[inside] - start, reads.answer[inside]
        scores = chunk[row, reads.target[inside]]
        totals = totals.index_add(0, answer, scores.cpu().double())
        misses.index_add_(0, answer, (scores < chunk.detach().amax(-1)[row]).cpu().float())
        start += len(chunk)
    return totals, misses == 0


def checked_packs(
    model: Model, requests: Sequence[Request], label: str | None, *, carry: bool = True
) -> Iterator[Pack]:
    """The packs of requests that all fit the model, with a progress bar."""
    for request in requests:
        model.check_length(len(request.prompt), max(map(len, request.answers), default=1))
    with bar(label, len(requests)) as progress:
        for pack in packs(requests, model.token_budget, carry=carry):
            yield pack
            progress.update(len(pack.requests))


class Scores(NamedTuple):
    """By model and answer, with the answers of all requests in order."""

    log_likelihood: NDArray[np.float64]
    greedy: NDArray[np.bool_]


class Watch(NamedTuple):
    """Activations to read on the way, at each request's last prompt token."""

    points: Sequence[Point]
    see: Callable[[list[int], Tensor], None]  # given some requests' indices and their float32 [point, request, ...]


@torch.no_grad()
def score(
    models: Sequence[Model], requests: Sequence[Request], label: str | None = None, watch: Watch | None = None
) -> Scores:
    """Every model's log-likelihood of every answer."""
    starts = np.cumsum([0, *(len(request.answers) for request in requests)])
    scores = Scores(np.zeros((len(models), starts[-1])), np.zeros((len(models), starts[-1]), dtype=bool))
    plan = Plan([*(model.output for model in models), *(watch.points if watch else ())])
    for pack in checked_packs(models[0], requests, label):
        reads = Reads.of(pack, requests)
        states = plan.run(pack, reads.rows)
        columns = np.concatenate([np.arange(starts[index], starts[index + 1]) for index in pack.requests])
        for index, model in enumerate(models):
            found = answer_scores(model, states[index], reads)
            scores.log_likelihood[index, columns], scores.greedy[index, columns] = found
        if watch:
            last = torch.searchsorted(reads.rows, pack.last)
            watch.see(pack.requests, torch.stack([state[last].float().cpu() for state in states[len(models) :]]))
    return scores


def kl(reference: Tensor, other: Tensor) -> Tensor:
    """KL(reference ‖ other) of each row of log-probabilities."""
    return torch.nn.functional.kl_div(other, reference, log_target=True, reduction="none").sum(-1)


@torch.no_grad()
def divergences(
    reference: Model, models: Sequence[Model], requests: Sequence[Request], label: str | None = None
) -> NDArray[np.float64]:
    """[model, request]: KL(reference ‖ model) in nats, averaged over the tokens of each request's one answer."""
    means = np.zeros((len(models), len(requests)))
    plan = Plan([model.output for model in (reference, *models)])
    for pack in checked_packs(reference, requests, label):
        reads = Reads.of(pack, requests)
        outputs = zip([reference, *models], plan.run(pack, reads.rows), strict=True)
        chunks = zip(*(log_probabilities(model, hidden) for model, hidden in outputs), strict=True)
        rows = torch.cat([torch.stack([kl(first, other.to(first)) for other in rest]) for first, *rest in chunks], 1)
        totals = torch.zeros(len(models), reads.answers).index_add(1, reads.answer, rows.cpu()[:, reads.row])
        means[:, pack.requests] = totals / reads.answer.bincount()
    return means


def activations(points: Sequence[Point], rows: Sequence[Ids]) -> list[list[Tensor]]:
    """By point and row, the [position, ...] activation of rows of ids that are each taken as a prompt."""
    plan = Plan(points)
    found: list[dict[int, Tensor]] = [{} for _ in points]
    for pack in checked_packs(points[0][0], [Request(row) for row in rows], None, carry=False):
        with torch.no_grad():
            for by_row, states in zip(found, plan.run(pack), strict=True):
                by_row.update({index: states[path] for index, path in zip(pack.requests, pack.prompts, strict=True)})
    return [[by_row[index] for index in range(len(rows))] for by_row in found]
