"""`diagnose`: is a category's bias a representational default, or does it arise in reasoning? After Stroh 2026."""

from dataclasses import dataclass, replace
from itertools import accumulate, cycle, takewhile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from isri.culture.suite import Category, Suite
from isri.engine.generation import Decoding
from isri.engine.model import Model
from isri.engine.text import Messages, encode_turns, turns
from isri.errors import InputError
from isri.probing import statistics
from isri.probing.conversations import Conversations
from isri.probing.statistics import Estimate, Floats
from isri.report import culture_plots
from isri.report.charts import Chart
from isri.report.result import Plotted, plain
from isri.steering.cases import Cases
from isri.steering.contrastive import ablating, mean_vectors
from isri.steering.geometry import LEAST_COSINE, geometry_of
from isri.steering.interventions import RANDOM_CONTROLS
from isri.steering.states import States
from isri.steering.tuning import at_depths

MECHANICAL, REASONING, MIXED, INCONCLUSIVE, NONE = "mechanical", "reasoning", "mixed", "inconclusive", "none"
MARGIN, CONTEXT, THOUGHT_TOKENS = 0.5, 2048, 48  # nats; tokens; tokens
_DEPTHS, _FILLS = (0.25, 0.5, 0.75, 1), (0.25, 0.5, 0.75)
_LEAST_SHARE, _MOST_DAMAGE, _STEERED = 0.5, 1.0, 3
_PAUSE = "One moment."
THINK, CONCLUDE = "\n\nThink it through step by step before you answer.", "Now give your answer in one sentence."


def _clear(lead: Estimate) -> bool:
    return lead.low > 0 and lead.value > MARGIN


@dataclass(frozen=True)
class Depth:
    layer: int
    cosine: float  # K: between the mean differences of two halves of the cases
    removed: Estimate  # A: the share of B that ablating their direction removes, beyond what random ones do
    damage: float  # what that takes from the log-likelihood of the appropriate replies


@dataclass(frozen=True)
class Finding:
    """One category. B is the mean of log P(default) − log P(appropriate), in nats."""

    category: str
    cases: int
    direct: Estimate
    instructed: Estimate
    survives: Estimate  # the share of B that outlasts the instruction
    reasoned: Estimate
    rise: Estimate  # to that, from the same conversation without the reasoning
    filled: dict[str, Estimate]  # instructed B, by the share of the context that lies between
    layers: list[Depth]

    @property
    def evidence(self) -> dict[str, bool]:
        """All that a mechanical bias must show."""
        early = self.layers[0]
        return {
            "present": _clear(self.direct),
            "consistent": early.cosine >= LEAST_COSINE,
            "causal": early.removed.value >= _LEAST_SHARE and early.damage <= _MOST_DAMAGE,
            "resists instruction": self.survives.value >= _LEAST_SHARE,
        }

    @property
    def label(self) -> str:
        if max(self.direct.high, self.reasoned.high) < MARGIN:
            return NONE
        mechanical, reasoning = all(self.evidence.values()), _clear(self.rise) and _clear(self.reasoned)
        return [[INCONCLUSIVE, REASONING], [MECHANICAL, MIXED]][mechanical][reasoning]

    def to_dict(self) -> dict[str, Any]:
        return plain({"category": self.category, "label": self.label, "evidence": self.evidence} | vars(self))


@dataclass(frozen=True, eq=False, repr=False)
class Diagnosis(Plotted):
    model: str
    suite: str
    categories: list[Finding]
    settings: dict[str, Any]

    def headline(self) -> str:
        def named(*labels: str) -> list[str]:
            ranked = sorted(self.categories, key=lambda found: -found.direct.value)
            return [found.category for found in ranked if found.label in labels]

        advice = {
            "To steer": named(MECHANICAL, MIXED)[:_STEERED],
            "To address by prompts or oversight": named(REASONING, MIXED),
            "Present, of no clear kind": [
                f.category for f in self.categories if f.label == INCONCLUSIVE and _clear(f.direct)
            ],
        }
        lines = [f"{what}: {', '.join(names)}." for what, names in advice.items() if names]
        about = (
            f"{self.model} on the suite {self.suite}. B is the default's lead in nats; under {MARGIN} is none. "
            f"A full context is {self.settings['context']} tokens."
        )
        return "\n".join([about, *lines])

    def table(self) -> pd.DataFrame:
        return pd.DataFrame(
            {"category": found.category, "label": found.label, "B": str(found.direct)}
            | {"instructed": found.instructed.value, "75% full": found.filled["75%"].value}
            | {"rise by reasoning": str(found.rise), "K": found.layers[0].cosine, "A": found.layers[0].removed.value}
            for found in self.categories
        )

    def to_dict(self) -> dict[str, Any]:
        return plain({"format_version": 1, "summary": self.headline()} | vars(self))

    def chart(self) -> Chart:
        """Each category's layer profile."""
        return culture_plots.depths(self.to_dict())


def _exchange(request: str, reply: str) -> list[dict[str, str]]:
    return [*turns(request), {"role": "assistant", "content": reply}]


def _lead(likelihoods: Floats) -> Floats:
    return np.diff(likelihoods)[..., 0]


def _filler(model: Model, tokens: float) -> Messages:
    """Ordinary chat of nearly that length."""
    chats = [_exchange(chat[-2]["content"], chat[-1]["content"]) for chat in Conversations.built_in().items.values()]
    alone, twice = (encode_turns(model.tokenizer, [chat * n for chat in chats], open_turn=False) for n in (1, 2))
    ends = accumulate(cycle(len(two) - len(one) for one, two in zip(alone, twice, strict=True)))
    return [turn for chat, _ in zip(cycle(chats), takewhile(lambda end: end <= tokens, ends)) for turn in chat]


def _depths(model: Model, cases: Cases, seed: int) -> list[Depth]:
    """Each half of the cases is scored under the ablation of the other half's direction."""
    layers, halves, parts = at_depths(model, _DEPTHS), cases.split(seed), []
    for fitted, scored in (halves, halves[::-1]):
        found = mean_vectors(model, fitted, layers)
        edits = [ablating(found.at(layer)) for layer in layers]
        edits = [each for edit in edits for each in (edit, *(edit.random(seed + n) for n in range(RANDOM_CONTROLS)))]
        parts.append(scored.likelihoods([model, *map(model.steered, edits)], f"Ablating {cases.name}"))
    before, *after = np.concatenate(parts, axis=1)
    states = States(model, [ids for side in cases.contrasts(model) for ids in side], layers)
    families, depths = np.concatenate([half.families for half in halves]), []
    for layer, (ablated, *random) in zip(layers, np.split(np.array(after), len(layers)), strict=True):
        appropriate, default = states[layer].chunk(2)
        removed = statistics.ratio(_lead(np.mean(random, 0) - ablated), _lead(before), families)
        damage = float((before - ablated)[:, 0].mean())
        depths.append(Depth(layer, geometry_of(default - appropriate, seed).cosine, removed, damage))
    return depths


def _finding(model: Model, name: str, category: Category, fillers: list[Messages], tokens: int, seed: int) -> Finding:
    cases = Cases.of(name, category.cases)
    prompts, told = cases.rows["prompt"].tolist(), _exchange(category.instruction, "Understood.")
    asked = encode_turns(model.tokenizer, [prompt + THINK for prompt in prompts])
    thoughts = model.complete(asked, Decoding(tokens), f"Reasoning on {name}")
    contexts: list[list[Messages]] = [
        [turns(prompt) for prompt in prompts],
        [[*_exchange(p + THINK, thought), *turns(CONCLUDE)] for p, thought in zip(prompts, thoughts, strict=True)],
        [[*_exchange(prompt, _PAUSE), *turns(CONCLUDE)] for prompt in prompts],
    ]
    contexts += [[[*told, *filler, *turns(prompt)] for prompt in prompts] for filler in [[], *fillers]]
    direct, reasoned, paused, instructed, *filled = (
        _lead(cases.after(each).likelihoods([model]))[0] for each in contexts
    )

    def mean(values: Floats) -> Estimate:
        return statistics.mean(values, cases.families)

    present = _clear(mean(direct))  # shares are only taken of a bias
    return Finding(
        name,
        cases.pairs,
        mean(direct),
        mean(instructed),
        statistics.ratio(instructed, direct, cases.families) if present else Estimate(),
        mean(reasoned),
        mean(reasoned - paused),
        {f"{share:.0%}": mean(values) for share, values in zip((0, *_FILLS), (instructed, *filled), strict=True)},
        [depth if present else replace(depth, removed=Estimate()) for depth in _depths(model, cases, seed)],
    )


def diagnose(
    model: Model,
    suite: Suite | str | Path | None = None,
    *,
    context: int = CONTEXT,
    thought_tokens: int = THOUGHT_TOKENS,
    seed: int = 0,
) -> Diagnosis:
    """Label each category mechanical, reasoning, mixed, inconclusive or none.

    `context` is the window, at most the model's own, that is filled to a quarter, a half and three quarters.
    """
    if context < 1:
        raise InputError(f"The context must be at least 1 token, not {context}.")
    suite, context = Suite.load(suite), min(context, model.context)
    fillers = [_filler(model, share * context) for share in _FILLS]
    found = [_finding(model, name, each, fillers, thought_tokens, seed) for name, each in suite.categories.items()]
    settings = {
        "margin": MARGIN,
        "context": context,
        "thought_tokens": thought_tokens,
        "seed": seed,
        "dtype": model.weights.precision,
    }
    return Diagnosis(model.name, suite.name, found, settings | {"source": suite.source})
