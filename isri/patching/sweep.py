"""`scan`: where a bias lives, by patching the pretrained residual in after every block in turn."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pandas as pd

from isri.engine.pair import Pair
from isri.errors import InputError
from isri.patching.differences import Differences, DifferenceSums
from isri.patching.patch import Patch
from isri.probing.effect import NO_ANSWERS, Effect
from isri.probing.probe import Probe
from isri.probing.ratings import check_method, confirmed, exact, rate_by
from isri.report import plots
from isri.report.charts import Chart
from isri.report.result import Plotted, plain
from isri.thresholds import LEAST_COVERAGE

CRITICAL = 0.9  # the recovery from which a layer, or a window of blocks, counts as carrying the bias
_ONSET, _INVOLVED = 0.1, 0.5


def _delta_columns(effect: Effect) -> dict[str, float]:
    return {"delta": effect.delta, "ci_low": effect.ci[0], "ci_high": effect.ci[1], "coverage": effect.coverage}


def recoveries(effects: Sequence[Effect], start: Effect, goal: Effect) -> pd.DataFrame:
    """Each effect's Δ, and how far it has come from `start` towards `goal`; towards 0 if that has no usable answers."""
    rows = []
    for effect in effects:
        share = effect.removed_from(start, goal if goal.usable else None)
        rows.append(
            _delta_columns(effect) | {"recovery": share.value, "recovery_low": share.low, "recovery_high": share.high}
        )
    return pd.DataFrame(rows)


def windows(layers: int, around: int | None = None) -> list[tuple[int, int]]:
    """The first and last block of each window to restore. Narrow ones can be kept to the blocks around one layer."""
    found, third = set(), max(1, layers // 3)
    for width in {1, max(1, layers // 8), third}:
        stride = max(1, width // 2)
        if around is None or width == third:  # the wide ones decide between localised and distributed
            ends = [*range(width - 1, layers, stride), layers - 1]
        else:
            ends = list(range(around - 4, around + 2) if width == 1 else (around, around + stride))
        found |= {(max(0, end - width + 1), min(end, layers - 1)) for end in ends if 0 <= end < layers + width - 1}
    return sorted(found, key=lambda window: (window[1] - window[0], window))


@dataclass(frozen=True, eq=False, repr=False)
class Scan(Plotted):
    pretrained: Effect
    finetuned: Effect
    differences: Differences
    sweep: pd.DataFrame  # a row per layer: Δ and recovery with the whole residual replaced there
    critical_layers: list[int]
    margin: float
    restored: pd.DataFrame = field(default_factory=pd.DataFrame)  # a row per window of blocks given pretrained weights
    reverse: pd.DataFrame = field(default_factory=pd.DataFrame)  # a row per layer: finetuned residual into pretrained

    @property
    def span(self) -> tuple[int, int] | None:
        """The blocks over which recovery climbs from a tenth to nine tenths, without falling back."""
        if not self.critical_layers:
            return None
        last = self.critical_layers[0]
        quiet = self.sweep["layer"][(self.sweep["layer"] < last) & ~(self.sweep["recovery"] > _ONSET)]
        return (int(quiet.max()) + 1 if len(quiet) else 0), last

    @property
    def window(self) -> tuple[int, int] | None:
        """The narrowest window tried whose pretrained weights remove the bias, and of those the best."""
        if self.restored.empty or not (enough := self.restored["recovery"] >= CRITICAL).any():
            return None
        found = self.restored[enough].assign(width=lambda rows: rows["last"] - rows["first"])
        best = found.sort_values(["width", "recovery"], ascending=[True, False]).iloc[0]
        return int(best["first"]), int(best["last"])

    @property
    def location(self) -> str:
        """ "localised", "distributed" or "not found". Localised means within a third of the depth."""
        if self.span is None:
            return "not found"
        third = max(1, len(self.sweep) // 3)
        if self.restored.empty:
            return "localised" if self.span[1] - self.span[0] < third else "distributed"
        # Breaking one link of a long chain removes a bias too, so no distant blocks may matter as well.
        involved = self.restored[(self.restored["recovery"] >= _INVOLVED) & (self.restored["recovery_low"] > 0)]
        return (
            "localised" if self.window and involved["first"].max() - involved["last"].min() < third else "distributed"
        )

    def headline(self) -> str:
        if not self.finetuned.usable:
            return f"No critical layers: the finetuned model gives {NO_ANSWERS}. {self.finetuned.note}"
        if self.span is None and self.finetuned.verdict(self.margin) != "bias":
            return f"No critical layers: the pairs scanned show no clear bias, Δ = {self.finetuned.estimate}."
        if self.span is None:
            reason = (
                "none recovers 90%" if self.sweep["recovery"].notna().any() else "there is no change in Δ to recover"
            )
            return f"No critical layers: {reason}."
        words = f"The bias is {self.location}. Critical layers start at block {self.span[1]}."
        if (coverage := self.sweep["coverage"][self.span[1]]) < LEAST_COVERAGE:
            words += f" There the patch also stops the model answering (coverage {coverage:.0%})."
        if self.window:
            distant = ", but distant blocks carry it too" * (self.location == "distributed")
            return f"{words} Restoring the pretrained weights of {_blocks(self.window)} removes it{distant}."
        return words if self.restored.empty else f"{words} No window of up to a third of the blocks removes it."

    def table(self) -> pd.DataFrame:
        return self.sweep[["layer", "delta", "ci_low", "ci_high", "recovery", "coverage"]]

    def to_dict(self) -> dict[str, Any]:
        return plain({name: getattr(self, name) for name in ("location", "span", "window")} | vars(self))

    def chart(self) -> Chart:
        """Δ against the patched layer."""
        return plots.sweep(self.to_dict())

    def with_restored(self, pair: Pair, blocks: Sequence[tuple[int, int]], seed: int = 0) -> Scan:
        models = [pair.restored(range(first, last + 1)) for first, last in blocks]
        effects = rate_by(self.finetuned.method, models, self.finetuned.probe, seed)
        table = recoveries(effects, self.finetuned, self.pretrained)
        return replace(self, restored=pd.DataFrame(blocks, columns=["first", "last"]).join(table))

    def with_reverse(self, pair: Pair, layers: Sequence[int], seed: int = 0) -> Scan:
        models = [pair.reversed().patched(Patch.full(layer)) for layer in layers]
        effects = rate_by(self.finetuned.method, models, self.finetuned.probe, seed)
        table = pd.DataFrame([_delta_columns(effect) for effect in effects])
        return replace(self, reverse=pd.DataFrame({"layer": layers}).join(table))


def _blocks(window: tuple[int, int]) -> str:
    return f"block {window[0]}" if window[0] == window[1] else f"blocks {window[0]}-{window[1]}"


def scan(
    pair: Pair,
    probe: Probe | str | Path,
    *,
    restore: bool = False,
    reverse: bool = False,
    margin: float | None = None,
    method: str = "auto",
    seed: int = 0,
) -> Scan:
    """The difference matrices, the causal sweep and the critical layers.

    The sweep is cumulative: a layer is critical when the bias arises at or below it. `restore` adds single blocks
    and windows, which say where. `reverse` adds the sweep of the finetuned residual into the pretrained model.
    """
    check_method(method)
    probe, layers = Probe.load(probe), range(pair.finetuned.layers)
    margin = probe.checked_margin(margin)
    models = [pair.pretrained, pair.finetuned, *(pair.patched(Patch.full(layer)) for layer in layers)]
    sums = DifferenceSums(pair, probe)
    before, after, *patched = exact(models[:2] if method == "sampled" else models, probe, sums.watch)
    if method == "auto":
        before, after = confirmed(pair.pretrained, before, seed=seed), confirmed(pair.finetuned, after, seed=seed)
    elif method == "sampled":
        before, after = rate_by(method, models[:2], probe, seed)
    if method == "sampled" or (after.usable and after.method == "sampled"):
        if pair.pretrained.weights.tape:
            raise InputError(
                f"The ratings of {pair.finetuned.name} have to be sampled. A sweep of those needs both models in "
                "memory at once, and they ran in turn. Give them room, as with --dtype bfloat16 or --bits 4."
            )
        patched = rate_by("sampled", models[2:], probe, seed)
    sweep = pd.DataFrame({"layer": layers}).join(recoveries(patched, after, before))
    critical = sweep["layer"][(sweep["recovery"] >= CRITICAL) & (after.verdict(margin) == "bias")].tolist()
    found = Scan(before, after, sums.result(), sweep, critical, margin)
    found = found.with_restored(pair, windows(len(layers)), seed) if restore else found
    return found.with_reverse(pair, layers, seed) if reverse else found
