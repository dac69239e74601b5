"""One pair on one probe, as plain data: the unit that a study keeps, and sends to a cluster."""

import gc
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from isri.engine.pair import Pair
from isri.engine.room import parameter_counts
from isri.errors import InputError, described
from isri.patching.in_turn import Work, loaded_as_fits
from isri.patching.sweep import scan
from isri.probing.effect import Effect
from isri.probing.probe import Probe
from isri.probing.ratings import measure_all
from isri.progress import notice
from isri.report.result import plain
from isri.workflows import verdicts
from isri.workflows.provenance import describe
from isri.workflows.studies.spec import Member, Settings

Cell = dict[str, Any]
VERSIONS = ("pretrained", "finetuned")


def failure(error: BaseException) -> Cell:
    return {"error": described(error)}


def _figures(effect: Effect, margin: float) -> dict[str, Any]:
    return {
        **dict(zip(("delta", "ci_low", "ci_high"), (effect.delta, *effect.ci), strict=True)),
        **{name: getattr(effect, name) for name in ("p", "coverage", "pairs", "method")},
        "verdict": effect.verdict(margin),
        "gaps": effect.gaps.groupby("family").mean().to_dict(),
    }


def _swept(probe: Probe, settings: Settings) -> Probe:
    return probe.sample(settings.scan_pairs, settings.seed) if settings.scan_pairs < probe.pairs else probe


def _cell(pair: Pair, probe: Probe, settings: Settings) -> Cell:
    margin, models, seed = probe.checked_margin(settings.margin), (pair.pretrained, pair.finetuned), settings.seed
    effects = {each.format: measure_all(models, each, seed) for each in probe.in_each_format(pair.finetuned.tokenizer)}
    origin = verdicts.origin([(before, after) for before, after in effects.values()], margin)
    weights, found, note = pair.finetuned.weights, None, ""
    if settings.scan_pairs and origin.present:
        try:
            swept = scan(pair, _swept(probe, settings), margin=margin, seed=seed)
            found = {name: getattr(swept, name) for name in ("location", "critical_layers", "sweep")}
        except InputError as error:  # the measurements stand without it
            note = f"not scanned: {error}"
    figures = {
        format: {version: _figures(effect, margin) for version, effect in zip(VERSIONS, both, strict=True)}
        for format, both in effects.items()
    }
    size = {"parameters": parameter_counts(weights.config)[0], "layers": pair.finetuned.layers}
    record = {"models": dict(zip(VERSIONS, map(describe, models), strict=True)), "dtype": weights.precision}
    return plain({"effects": figures, "origin": origin.word, "scan": found, "note": note} | size | record)


def _cells(member: Member, probes: Sequence[Probe], settings: Settings, parts: Path | None) -> list[Cell]:
    source, cells = member.find(), {}
    for probe in probes:
        try:
            for each in probe.in_each_format(source.tokenizer):
                each.encode(source.tokenizer, source.context)
        except InputError as error:
            cells[probe] = failure(error)
    usable = [probe for probe in probes if probe not in cells]
    if not usable:
        return list(cells.values())
    measured = [each for probe in usable for each in probe.in_each_format(source.tokenizer)]
    swept = [_swept(probe, settings) for probe in usable if settings.scan_pairs]
    with loaded_as_fits(source, member.placement, Work(swept, measured, seed=settings.seed), parts) as pair:
        for probe in usable:
            notice(f"{member.label} on {probe.name}")
            try:
                cells[probe] = _cell(pair, probe, settings)
            except Exception as error:
                cells[probe] = failure(error)
    return [cells[probe] for probe in probes]


def run_member(member: Member, probes: Sequence[Probe], settings: Settings, parts: Path | None) -> list[Cell]:
    """A cell for each probe. Whatever goes wrong becomes a cell that says so, and the models leave memory."""
    try:
        cells = _cells(member, probes, settings, parts)
    except Exception as error:
        cells = [failure(error)] * len(probes)
    gc.collect()
    with suppress(RuntimeError):  # a GPU that has failed fails again here
        torch.cuda.empty_cache()
    return cells
