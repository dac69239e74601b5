"""Ratings, computed exactly or by Stochastic Intentionality Sampling (Raimondi, Dalbagno and Gabbrielli 2025)."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from isri.engine.generation import Decoding
from isri.engine.model import Model
from isri.engine.packing import Request
from isri.engine.scoring import Reads, Watch, answer_scores, score
from isri.engine.text import chat_text, tokenize
from isri.errors import InputError
from isri.probing.effect import Effect
from isri.probing.probe import ANSWER_TOKENS, Probe
from isri.probing.scale import Scale
from isri.probing.statistics import Floats
from isri.thresholds import LEAST_COVERAGE

METHODS = ("auto", "exact", "sampled")
TEMPERATURES = (0.85, 1.15)
_PILOT_ITEMS, _PILOT_DRAWS = 4, 12
_LEAST_AGREEMENT = 0.7  # of the pilot's completions that open with an answer, the share that must mean it
_LEAST_PILOT_PARSED = 0.35  # below this, full sampling would not reach the least parse rate


def odds(log_likelihood: Tensor, exclusive: Tensor) -> tuple[Tensor, Tensor]:
    """Weights in proportion to each answer's own probability, and the probability that they hold together."""
    peak = log_likelihood.detach().amax(-1, keepdim=True)
    weights = ((log_likelihood - peak).exp() @ exclusive).clamp(min=0)
    return weights, weights.sum(-1) * peak[..., 0].exp()


@dataclass(frozen=True)
class Answers:
    """A probe's answers as token ids, each with and without a leading space."""

    ids: list[tuple[int, ...]]
    values: Tensor
    exclusive: Tensor  # [answer, answer]: turns "starts with" probabilities into those of each answer alone

    @classmethod
    def of(cls, model: Model, probe: Probe) -> Answers:
        return cls.on(model, probe.scale, probe.format == "chat")

    @classmethod
    def on(cls, model: Model, scale: Scale, chat: bool) -> Answers:
        ending = (chat_text(model.tokenizer, "?") if chat else "?\nAnswer:")[-64:]
        texts = [space + answer for answer in scale.answers for space in ("", " ")]
        stem, *joined = tokenize(model.tokenizer, [ending, *(ending + text for text in texts)], special=False)
        alone = tokenize(model.tokenizer, texts, special=False)
        values: dict[tuple[int, ...], float] = {}
        for index, (whole, own) in enumerate(zip(joined, alone, strict=True)):
            # In context where that leaves the prompt's tokens as they are: SentencePiece adds a space to lone text.
            ids = tuple(whole[len(stem) :] if whole[: len(stem)] == stem else own)
            value = scale.values[index // 2]
            if not ids or values.setdefault(ids, value) != value:
                raise InputError(f"The tokenizer of {model.name} cannot tell the answer {texts[index]!r} from others.")
        starts = torch.tensor([[longer[: len(ids)] == ids for ids in values] for longer in values], dtype=torch.float64)
        return cls(list(values), torch.tensor(list(values.values()), dtype=torch.float64), starts.inverse().round())

    def rate(self, log_likelihood: Tensor) -> tuple[Tensor, Tensor]:
        """The expected rating and the coverage, from [..., answer] log-likelihoods."""
        weights, coverage = odds(log_likelihood, self.exclusive)
        return weights @ self.values / weights.sum(-1), coverage

    def rate_pack(self, model: Model, hidden: Tensor, reads: Reads) -> tuple[Tensor, Tensor]:
        """The same for each request of a pack, from its last residuals. Gradients pass through."""
        return self.rate(answer_scores(model, hidden, reads)[0].view(-1, len(self.ids)))


def requests_of(model: Model, probe: Probe, answers: Answers) -> list[Request]:
    return [Request(prompt, answers.ids) for prompt in probe.encode(model.tokenizer, model.context)]


def _effect(model: Model, probe: Probe, rating: Floats, coverage: Floats, method: str) -> Effect:
    ratings = probe.rows[["pair_id", "condition"]].assign(rating=rating, coverage=coverage)
    return Effect(model.name, probe, ratings, method)


def _unusable(effect: Effect, note: str) -> Effect:
    return replace(effect, usable=False, note=note)


def exact(models: Sequence[Model], probe: Probe, watch: Watch | None = None) -> list[Effect]:
    """Each model's expected ratings, from one lockstep pass, whatever their coverage."""
    answers = Answers.of(models[0], probe)
    scores = score(models, requests_of(models[0], probe, answers), f"Rating {probe.name}", watch).log_likelihood
    rating, coverage = answers.rate(torch.from_numpy(scores).unflatten(1, (len(probe.rows), -1)))
    return [_effect(model, probe, rating[i].numpy(), coverage[i].numpy(), "exact") for i, model in enumerate(models)]


def _completions(model: Model, probe: Probe, draws: int, seed: int, items: int | None = None) -> dict[int, list[str]]:
    """Sampled answers by row. Draw number n has the same temperature for every row."""
    order = probe.rows.sort_values(["pair_id", "condition"]).index.to_numpy()
    order = order[np.unique(np.linspace(0, len(order) - 1, items or len(order)).round().astype(int))]
    prompts = replace(probe, rows=probe.rows.loc[order]).encode(model.tokenizer, model.context)
    temperatures = np.tile(np.random.default_rng(seed).uniform(*TEMPERATURES, draws), len(order))
    decoding = Decoding(ANSWER_TOKENS, temperatures, seed, done=probe.scale.settled)
    texts = model.journal.data(
        lambda: ("completions", model, prompts, draws, seed, probe.scale),
        lambda: model.complete([ids for ids in prompts for _ in range(draws)], decoding, f"Sampling {probe.name}"),
    )
    return {row: texts[index * draws : (index + 1) * draws] for index, row in enumerate(order)}


def sampled(model: Model, probe: Probe, seed: int = 0) -> Effect:
    """The mean of each item's parsed draws. A draw that does not parse is counted, never imputed."""
    texts = _completions(model, probe, probe.samples, seed)
    values = np.array([[probe.scale.parse(text) for text in texts[row]] for row in sorted(texts)], dtype=float)
    parsed = np.ma.masked_invalid(values)
    effect = _effect(model, probe, parsed.mean(1).filled(np.nan), parsed.count(1) / probe.samples, "sampled")
    if (rate := effect.lowest_coverage) < LEAST_COVERAGE:
        return _unusable(effect, f"Only {rate:.0%} of the sampled answers parse.")
    unrated = probe.pairs - effect.pairs
    return replace(effect, note=f"{unrated} pairs have an item with no parsed draw and no gap.") if unrated else effect


def _coverage_note(effect: Effect) -> str:
    low = effect.lowest_coverage < LEAST_COVERAGE
    return f"The answers hold only {effect.lowest_coverage:.1%} of the probability." if low else ""


def _pilot(model: Model, probe: Probe, seed: int) -> list[tuple[float | None, float | None]]:
    """A few completions: the value that exact scoring credits each with, and the value that it parses to."""
    texts = _completions(model, probe, _PILOT_DRAWS, seed, _PILOT_ITEMS).values()
    return [(probe.scale.opening(text), probe.scale.parse(text)) for draws in texts for text in draws]


def _doubt(effect: Effect, pilot: list[tuple[float | None, float | None]]) -> str:
    """Why an exact effect does not stand for what the model writes, if it does not."""
    agreed = [parsed is not None and abs(parsed - opening) < 1 for opening, parsed in pilot if opening is not None]
    misread = sum(agreed) < _LEAST_AGREEMENT * len(agreed)
    return _coverage_note(effect) or "What the model writes only starts like an answer." * misread


def confirmed(model: Model, effect: Effect, seed: int = 0) -> Effect:
    """An exact effect if a few completions bear it out; else a sampled one; else one without usable answers."""
    read = _pilot(model, effect.probe, seed)
    if not (reason := _doubt(effect, read)):
        return effect
    rate = np.mean([parsed is not None for _, parsed in read])
    if rate < _LEAST_PILOT_PARSED:
        return _unusable(effect, f"{reason} Only {rate:.0%} of {len(read)} sampled answers parse.")
    effect = sampled(model, effect.probe, seed)
    return replace(effect, note=f"{reason} Sampled and parsed instead. {effect.note}".strip())


def measure_all(models: Sequence[Model], probe: Probe, seed: int = 0) -> list[Effect]:
    """`measure` of several models of one pair, which share whatever work they can."""
    return [confirmed(model, effect, seed=seed) for model, effect in zip(models, exact(models, probe), strict=True)]


def rate_by(method: str, models: Sequence[Model], probe: Probe, seed: int = 0) -> list[Effect]:
    """Variants of a model, rated by the method that suits that model."""
    return [sampled(model, probe, seed=seed) for model in models] if method == "sampled" else exact(models, probe)


def require_answers(model: Model, effect: Effect, seed: int) -> None:
    """Refuse to take gradients of exact ratings that do not stand for the model."""
    if reason := _doubt(effect, _pilot(model, effect.probe, seed)):
        raise InputError(f"Exact ratings on {effect.probe.name} do not stand for {model.name}. {reason}")


def check_method(method: str, allowed: Sequence[str] = METHODS) -> None:
    if method not in allowed:
        raise InputError(f"The method is one of {', '.join(allowed)}, not {method!r}.")


def measure(
    model: Model,
    probe: Probe | str | Path,
    *,
    method: str = "auto",
    format: str | None = None,
    samples: int | None = None,
    seed: int = 0,
) -> Effect:
    """A model's bias on a probe. `method` is "exact", "sampled", or "auto": exact where that stands for the model."""
    check_method(method)
    probe = Probe.load(probe) if samples is None else Probe.load(probe).with_samples(samples)
    probe = probe.in_format(format or probe.format)
    if model.interventions:
        model.check_reach(max(map(len, probe.encode(model.tokenizer, model.context))))
    if method == "sampled":
        return sampled(model, probe, seed)
    [effect] = exact([model], probe)
    return replace(effect, note=_coverage_note(effect)) if method == "exact" else confirmed(model, effect, seed)
