"""`study`: every pair on every probe, here or on a cluster, with each finished cell kept."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from isri.cluster import Cluster, connected
from isri.engine.journal import PARTS, Journal, digest
from isri.engine.loading import Source
from isri.engine.pair import PairSource
from isri.engine.placement import Placement
from isri.engine.text import tokenize
from isri.files import output_folder
from isri.patching.in_turn import check_fits
from isri.probing.probe import Probe
from isri.progress import notice
from isri.workflows.studies.cells import Cell, failure, run_member
from isri.workflows.studies.findings import Study
from isri.workflows.studies.spec import Design, read_design


def _keys(design: Design, source: PairSource, placement: Placement, stamps: dict[str, str]) -> list[str]:
    """For each probe, a hash of all that decides the cell. No weights are loaded for it."""
    files = []
    side: Source | None
    for side in (source.pretrained, source.finetuned):
        while side is not None:
            stamps[side.name] = stamps.get(side.name) or side.stamp  # many checkpoints may share one base
            files.append((side.name, stamps[side.name]))
            side = side.base
    tokenizer, placement = source.tokenizer, replace(placement, dtype=placement.pair_precision())
    words = sorted(tokenizer.get_vocab().items()), tokenizer.chat_template, tokenizer.special_tokens_map
    pair = digest(files, words, repr(placement), design.settings)
    return [digest(pair, probe, tokenize(tokenizer, probe.prompts(), special=True)) for probe in design.probes]


def _finished(jobs: Sequence[Any], parts: Path | None, cluster: Cluster | None) -> Iterator[tuple[int, list[Cell]]]:
    if cluster is None:
        yield from enumerate(run_member(member, probes, settings, parts) for member, probes, settings in jobs)
        return
    for index, cells in cluster.map(run_member, [(*job, None) for job in jobs]):
        notice(f"{jobs[index][0].label} is back.")
        yield index, [failure(cells)] * len(jobs[index][1]) if isinstance(cells, Exception) else cells


def _cells(design: Design, journal: Journal, cluster: Cluster | None) -> list[list[Cell]]:
    """By member and probe: those that the journal has, and the others, which it is given."""
    members = [replace(m, placement=cluster.settled(m.placement)) if cluster else m for m in design.members]
    stamps: dict[str, str] = {}
    keys = [[""] * len(design.probes) for _ in members]
    cells: list[list[Any]] = [[None] * len(design.probes) for _ in members]
    for row, member in enumerate(members):
        try:
            find = cache(member.find)  # which reads tokenizers, and is left to the workers where nothing is kept
            keys[row] = keys[row] if journal.folder is None else _keys(design, find(), member.placement, stamps)
            cells[row] = [journal.recall(key) for key in keys[row]]
            if cluster is None and None in cells[row]:
                check_fits(find(), member.placement)
        except Exception as error:
            notice(f"{member.label} is left out: {error}")
            cells[row] = [cell or failure(error) for cell in cells[row]]
    missing = {row: [i for i, cell in enumerate(found) if cell is None] for row, found in enumerate(cells)}
    rows = [row for row in missing if missing[row]]
    jobs = [(members[row], [design.probes[i] for i in missing[row]], design.settings) for row in rows]
    for index, found in _finished(jobs, journal.folder, cluster):
        for column, cell in zip(missing[rows[index]], found, strict=True):
            cells[rows[index]][column] = cell
            if "error" not in cell and not cell["note"]:
                journal.note(keys[rows[index]][column], cell)
    return cells


def study(
    source: str | Path | dict[str, Any],
    out: str | Path | None = None,
    *,
    probes: Sequence[Probe | str | Path] | None = None,
    ray: str | None = None,
    dtype: Any = None,
    device: Any = None,
    device_map: Any = None,
    bits: int | None = None,
) -> Study:
    """Measure and scan each pair of a study.toml, a ready study, or a dict of the same form, on each of its probes.

    With `out`, the results are saved there, and so are finished parts, from which the same call resumes. A pair that
    fails is listed in `.failures`. `ray` is a cluster's address. The other arguments override the file.
    """
    placed = {"dtype": dtype, "device": device, "device_map": device_map, "bits": bits}
    design = read_design(source, [probes] if isinstance(probes, str | Path | Probe) else list(probes or ()), placed)
    journal = Journal(None if out is None else output_folder(out) / PARTS)
    with nullcontext() if ray is None else connected(ray, [member.placement for member in design.members]) as cluster:
        result = Study(design, _cells(design, journal, cluster))
    if out is not None:
        result.save(out)
    return result
