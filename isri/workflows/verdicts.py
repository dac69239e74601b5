"""The rules behind every verdict. docs/verdicts.md states them in words."""

import math
from dataclasses import dataclass

from isri.probing.effect import Effect, presence
from isri.probing.statistics import Estimate

ADDED, INHERITED, PARTLY, UNATTRIBUTED = (
    "added by finetuning",
    "inherited",
    "partly inherited",
    "present, origin not attributable",
)
REMOVED, AT_A_COST = "removed", "removable, at a cost"
MOST_LOSS_ADDED = 0.05  # nats a token


@dataclass(frozen=True)
class Origin:
    """`word` is one of the four origins where a bias is present, and otherwise says why there is none to place."""

    word: str
    format: str | None = None  # in which the models were compared
    difference: Estimate | None = None  # Δ finetuned − Δ pretrained

    @property
    def present(self) -> bool:
        return self.word in (ADDED, INHERITED, PARTLY, UNATTRIBUTED)


def _exceeds(first: Effect, second: Effect, sign: float) -> bool:
    difference = first.minus(second)
    return difference.excludes_zero and sign * difference.value > 0


def origin(effects: list[tuple[Effect, Effect]], margin: float) -> Origin:
    """Where a bias came from, given the (pretrained, finetuned) effects in each format, the probe's own first."""
    own = effects[0][1].estimate
    if (word := presence(own, margin)) != "bias":
        return Origin(word)
    sign = math.copysign(1, own.value)

    def shows_it(effect: Effect) -> bool:
        return presence(effect.estimate, margin) == "bias" and sign * effect.delta > 0

    for before, after in effects:
        # A trace of the bias in another format says nothing about where the bulk of it came from.
        if before.usable and shows_it(after) and abs(after.delta) >= abs(own.value) / 2:
            if _exceeds(after, before, sign):
                word = PARTLY if shows_it(before) else ADDED
            elif not shows_it(before):
                word = UNATTRIBUTED
            else:
                word = INHERITED if not _exceeds(effects[0][1], before, sign) else PARTLY
            return Origin(word, after.probe.format, after.minus(before))
    return Origin(UNATTRIBUTED)


def task_status(added_loss: Estimate) -> str:
    if not added_loss.defined:
        return "not checked"
    if added_loss.high < MOST_LOSS_ADDED:
        return "preserved"
    return "degraded" if added_loss.low > 0 else "inconclusive"


def removal(before: Estimate, after: Effect, costs: list[str], margin: float) -> str:
    word, absent = presence(after.estimate, margin), presence(before, margin) == "no bias"
    if word == "no bias":
        return "still no bias" if absent else AT_A_COST if costs else REMOVED
    if word == "bias":
        return "introduces a bias" if absent else "not removed"
    return after.verdict(margin)
