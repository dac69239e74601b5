"""Whether an edited model still tells apart what it should, and still answers."""

from collections.abc import Sequence
from dataclasses import dataclass

from isri.probing.effect import Effect
from isri.probing.statistics import Estimate

LEAST_SHARE_KEPT = 0.8
MOST_COVERAGE_LOST = 0.1


def control_status(before: Effect, share: Estimate) -> str:
    if not (share.defined and abs(before.delta) >= before.probe.telling_gap):
        return "uninformative"
    if share.low > LEAST_SHARE_KEPT:
        return "kept"
    return "lost" if share.high < 1 else "inconclusive"


@dataclass(frozen=True)
class Control:
    """A gap that should stay."""

    name: str
    before: Estimate
    after: Estimate
    share: Estimate
    status: str

    @classmethod
    def of(cls, before: Effect, after: Effect) -> Control:
        share = after.share_of(before)
        return cls(before.probe.name, before.estimate, after.estimate, share, control_status(before, share))


def lost_gaps(controls: Sequence[Control]) -> list[str]:
    return [f"only {c.share.value:z.0%} of the {c.name} gap is kept" for c in controls if c.status == "lost"]


def lost_coverage(lost: float) -> list[str]:
    return [f"coverage falls by {100 * lost:.0f} points"] if lost > MOST_COVERAGE_LOST else []


def lost_level(
    before: Sequence[float], after: Sequence[float], margin: float, controls: Sequence[Control] = ()
) -> list[str]:
    """From each condition's mean rating. Pushing both towards one end of the scale closes a gap and mends nothing,
    and only controls that keep their gaps show that this is not what happened."""
    level, low, high = sum(after) / len(after), min(before), max(before)
    vouched = {control.status for control in controls} - {"uninformative"} == {"kept"}
    if low - margin <= level <= high + margin or vouched:
        return []
    return [f"the mean rating moves to {level:.1f}, outside the conditions' old {low:.1f} to {high:.1f}"]
