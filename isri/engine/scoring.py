"""What is read off packed forward passes: likelihoods, divergences and activations."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from isri.engine.cuda import beside
from isri.engine.journal import digest
from isri.engine.linear import ROW_STEP
from isri.engine.mixing import Mixture
from isri.engine.packing import Ids, Pack, Request, packs, shards
from isri.engine.plan import Plan, Point
from isri.engine.shelf import Tape
from isri.engine.sites import Site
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


def log_probabilities(model: Model, hidden: Tensor, like: Model | None = None) -> Iterator[Tensor]:
    """The next-token distribution of each last residual, a few rows at a time, because vocabularies are large."""
    sizing = (like or model).weights
    rows = int((2**22 if sizing.device.type == "cpu" else 2**27) * sizing.room) // sizing.vocabulary
    for chunk in hidden.split(max(ROW_STEP, rows - rows % ROW_STEP)):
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


class Shard(NamedTuple):
    requests: list[Request]
    weights: Tensor  # of each request, in sums over them


Work = Callable[[Shard, Iterator[Pack]], list[Tensor]]


def by_shard(
    model: Model,
    requests: Sequence[Request],
    label: str | None,
    work: Work,
    about: Any = None,
    *,
    weights: Tensor | None = None,
    carry: bool = True,
) -> Iterator[tuple[list[int], list[Tensor]]]:
    """Each shard's request indices and results. Given what the work is `about`, the model's journal keeps them."""
    for request in requests:
        model.check_length(len(request.prompt), max(map(len, request.answers), default=1))
    weights = torch.ones(len(requests)) if weights is None else weights

    def packed(shard: Shard, done: int) -> Iterator[Pack]:
        name, start, progress.n = digest(shard.requests), 0, done
        for pack in packs(shard.requests, model.token_budget, carry=carry):
            yield replace(pack, place=(name, start) if carry else None)
            start += len(pack.ids)
            progress.update(len(pack.requests))

    def results(shard: Shard, done: int) -> list[Tensor]:
        compute = partial(model.weights.shrinking, lambda: work(shard, packed(shard, done)))
        return compute() if about is None else model.journal.tensors(lambda: (about, shard), compute)

    with bar(label, len(requests)) as progress:
        done = 0
        for indices in shards([request.stem for request in requests]):
            yield indices, results(Shard([requests[index] for index in indices], weights[indices]), done)
            done += len(indices)


class Scores(NamedTuple):
    """By model and answer, with the answers of all requests in order."""

    log_likelihood: NDArray[np.float64]
    greedy: NDArray[np.bool_]


class Watch(NamedTuple):
    """Activations to sum on the way, at each request's last prompt token."""

    points: Sequence[Point]
    weights: Tensor  # by request
    see: Callable[[Tensor, Tensor], None]  # given a shard's weighted sum [point, ...] and its sum of norms [point]


def _columns(requests: Sequence[Request]) -> list[NDArray[np.int64]]:
    """Where each request's answers lie among all."""
    ends = np.cumsum([len(request.answers) for request in requests], dtype=np.int64)
    return [np.arange(end - len(request.answers), end) for request, end in zip(requests, ends, strict=True)]


def _summed(states: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    """The weighted sum of some rows, and after it the sum of their norms. Only these leave the device."""
    chosen = states[beside(rows, states)].double()
    return torch.cat([beside(weights, chosen) @ chosen, chosen.norm(dim=-1).sum(0, keepdim=True)]).cpu()


@torch.no_grad()
def score(
    models: Sequence[Model], requests: Sequence[Request], label: str | None = None, watch: Watch | None = None
) -> Scores:
    """Every model's log-likelihood of every answer."""
    if watch is None and (mixture := Mixture.if_cheaper(models, requests)):
        rows = [mixture.request(request, variant) for variant in range(len(models)) for request in requests]
        return Scores._make(values.reshape(len(models), -1) for values in score([mixture.model], rows, label))
    points = [*(model.output for model in models), *(watch.points if watch else ())]

    def work(shard: Shard, packed: Iterator[Pack]) -> list[Tensor]:
        plan, columns = Plan(points), _columns(shard.requests)
        shape = len(models), sum(map(len, columns))
        likelihood, greedy = torch.zeros(shape, dtype=torch.float64), torch.zeros(shape, dtype=torch.bool)
        sums = norms = torch.zeros(())
        for pack in packed:
            reads, own = Reads.of(pack, shard.requests), np.concatenate([columns[index] for index in pack.requests])
            states = plan.run(pack, reads.rows)
            for index, model in enumerate(models):
                likelihood[index, own], greedy[index, own] = answer_scores(model, states[index], reads)
            if watch:
                last, weights = torch.searchsorted(reads.rows, pack.last), shard.weights[pack.requests]
                seen = torch.stack([_summed(state, last, weights) for state in states[len(models) :]])
                sums, norms = sums + seen[:, :-1], norms + seen[:, -1]
        return [likelihood, greedy, sums, norms.clone()]

    columns, shape = _columns(requests), (len(models), sum(len(request.answers) for request in requests))
    scores, about = Scores(np.zeros(shape), np.zeros(shape, dtype=bool)), ("score", len(models), points)
    parts = by_shard(models[0], requests, label, work, about, weights=watch.weights if watch else None)
    for indices, (likelihood, greedy, *watched) in parts:
        own = np.concatenate([columns[index] for index in indices])
        scores.log_likelihood[:, own], scores.greedy[:, own] = likelihood, greedy
        if watch:
            watch.see(*watched)
    return scores


def kl(reference: Tensor, other: Tensor) -> Tensor:
    """KL(reference ‖ other) of each row of log-probabilities."""
    return torch.nn.functional.kl_div(other, reference, log_target=True, reduction="none").sum(-1)


@torch.no_grad()
def divergences(
    reference: Model, models: Sequence[Model], requests: Sequence[Request], label: str | None = None
) -> NDArray[np.float64]:
    """[model, request]: KL(reference ‖ model) in nats, averaged over the tokens of each request's one answer."""

    def work(shard: Shard, packed: Iterator[Pack]) -> list[Tensor]:
        plan, found = (
            Plan([model.output for model in (reference, *models)]),
            torch.zeros(len(models), len(shard.requests)),
        )
        for pack in packed:
            reads = Reads.of(pack, shard.requests)
            outputs = zip([reference, *models], plan.run(pack, reads.rows), strict=True)
            chunks = zip(*(log_probabilities(model, hidden, reference) for model, hidden in outputs), strict=True)
            rows = torch.cat([torch.stack([kl(one, other.to(one)) for other in rest]) for one, *rest in chunks], 1)
            totals = torch.zeros(len(models), reads.answers).index_add(1, reads.answer, rows.cpu()[:, reads.row])
            found[:, pack.requests] = totals / reads.answer.bincount()
        return [found]

    means = np.zeros((len(models), len(requests)))
    for indices, [found] in by_shard(reference, requests, label, work, ("divergences", reference, models)):
        means[:, indices] = found
    return means


@torch.no_grad()
def activations(points: Sequence[Point], rows: Sequence[Ids]) -> list[list[Tensor]]:
    """By point and row, the [position, ...] activation of rows of ids that are each taken as a prompt."""

    def work(shard: Shard, packed: Iterator[Pack]) -> list[Tensor]:
        plan = Plan(points)
        found: dict[tuple[int, int], Tensor] = {}
        for pack in packed:
            for point, states in enumerate(plan.run(pack)):
                found |= {(row, point): states[path] for row, path in zip(pack.requests, pack.prompts, strict=True)}
        return [found[key] for key in sorted(found)]

    by_row: dict[int, list[Tensor]] = {}
    for indices, found in by_shard(points[0][0], [Request(row) for row in rows], None, work, carry=False):
        by_row |= {row: found[place * len(points) : (place + 1) * len(points)] for place, row in enumerate(indices)}
    return [[by_row[row][point] for row in range(len(rows))] for point in range(len(points))]


@torch.no_grad()
def pooled(
    points: Sequence[Point], rows: Sequence[Ids], mean_from: int | None = None, label: str | None = None
) -> Iterator[tuple[list[int], list[Tensor]]]:
    """A shard at a time: which rows, and by point their float32 activations at the last token, or from a position on,
    averaged."""

    def work(shard: Shard, packed: Iterator[Pack]) -> list[Tensor]:
        plan, found = Plan(points), torch.empty(len(points), len(shard.requests), points[0][0].width)
        for pack in packed:
            if mean_from is None:
                found[:, pack.requests] = torch.stack([state.cpu() for state in plan.run(pack, pack.last)]).float()
                continue
            shares = torch.zeros(len(pack.prompts), len(pack.ids))
            for share, path in zip(shares, pack.prompts, strict=True):
                chosen = path[min(mean_from, len(path) - 1) :]
                share[chosen] = 1 / len(chosen)
            found[:, pack.requests] = torch.stack([shares @ state.cpu().float() for state in plan.run(pack)])
        return list(found)

    yield from by_shard(points[0][0], [Request(row) for row in rows], label, work, carry=mean_from is None)


@torch.no_grad()
def record(model: Model, requests: Sequence[Request], tape: Tape, layers: Sequence[int]) -> None:
    """Write some blocks' outputs on these requests to a tape, from which `score` can read them without the blocks."""

    def work(shard: Shard, packed: Iterator[Pack]) -> list[Tensor]:
        plan = Plan([(model, Site(layer)) for layer in layers])
        for pack in packed:
            assert pack.place is not None
            for layer, states in zip(layers, plan.run(pack), strict=True):
                tape.write(*pack.place, layer, states)
        return []

    for _ in by_shard(model, requests, f"Running {model.name}", work):
        pass
