"""`Study`: a study's cells as one tidy table, its statistics, and its files."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from isri.engine.journal import versions
from isri.escaping import spreadsheet
from isri.files import archive, output_folder, write_files
from isri.report import study_plots
from isri.report.charts import Chart
from isri.report.page import study_report
from isri.report.result import FIGURES, PAGE, Plotted, plain
from isri.workflows.studies import analysis
from isri.workflows.studies.cells import Cell
from isri.workflows.studies.spec import Design

FORMAT_VERSION = 1
_ABOUT = ("probe", "family", "model", "parameters", "step", "format", "version")
_FIGURES = ("delta", "ci_low", "ci_high", "p", "coverage", "pairs", "method", "verdict", "published")
_OF_THE_PAIR = ("origin", "location", "critical_layer", "critical_depth", "critical_coverage", "note", "error")
_WHOLE_NUMBERS = dict.fromkeys(("parameters", "step", "pairs", "critical_layer"), "Int64")
_DECIMALS = dict.fromkeys(
    ("delta", "ci_low", "ci_high", "p", "coverage", "published", "critical_depth", "critical_coverage"), float
)


def _of_the_pair(cell: Cell) -> dict[str, Any]:
    scan = cell["scan"] or {}
    found = {"origin": cell["origin"], "location": scan.get("location"), "note": cell["note"] or None}
    if (layer := next(iter(scan.get("critical_layers", ())), None)) is not None:
        found |= {"critical_layer": layer, "critical_depth": (layer + 1) / cell["layers"]}
        found["critical_coverage"] = scan["sweep"][layer]["coverage"]
    return found


@dataclass(frozen=True, eq=False, repr=False)
class Study(Plotted):
    design: Design
    cells: list[list[Cell]]  # by member and probe

    def _records(self) -> Iterator[dict[str, Any]]:
        for index, probe in enumerate(self.design.probes):
            for member, cell in zip(self.design.members, (cells[index] for cells in self.cells), strict=True):
                about = {"probe": probe.name, "family": member.family, "model": member.name, "step": member.step}
                if "error" in cell:
                    yield about | cell
                for format, effects in cell.get("effects", {}).items():
                    own = format == probe.format
                    for version, figures in effects.items():
                        published = member.published.get(version) if own and probe is self.design.published_on else None
                        more = {"format": format, "version": version, "published": published, "anova": member.anova}
                        pair = _of_the_pair(cell) if own and version == "finetuned" else {}
                        yield about | {"parameters": cell["parameters"]} | more | figures | pair

    @cached_property
    def rows(self) -> pd.DataFrame:
        """A row for each probe, model, format and version; one with an `error` where a pair failed."""
        columns = [*_ABOUT, *_FIGURES, *_OF_THE_PAIR]
        return pd.DataFrame(self._records(), columns=columns).astype(_WHOLE_NUMBERS | _DECIMALS)

    @cached_property
    def gaps(self) -> pd.DataFrame:
        """Every scenario's gap behind those rows."""
        gaps = (row | {"scenario": s, "gap": gap} for row in self._records() for s, gap in row.get("gaps", {}).items())
        table = pd.DataFrame(gaps, columns=[*_ABOUT, "anova", "scenario", "gap"])
        return table.dropna(subset="gap").astype({"anova": bool, "gap": float})

    @cached_property
    def anova(self) -> pd.DataFrame:
        return analysis.anova(self.gaps, self.design.settings.seed)

    @cached_property
    def trends(self) -> pd.DataFrame:
        return analysis.trends(self.gaps)

    def _remarks(self, key: str, opening: str) -> list[str]:
        return [
            f"{member.label} on {probe.name} {opening} {cell[key]}"
            for member, cells in zip(self.design.members, self.cells, strict=True)
            for probe, cell in zip(self.design.probes, cells, strict=True)
            if cell.get(key)
        ]

    @property
    def failures(self) -> list[str]:
        return self._remarks("error", "failed:")

    def headline(self) -> str:
        origins = self.rows.dropna(subset="origin").groupby("probe", sort=False)["origin"]
        lines = [
            f"{probe}: " + "; ".join(f"{word} in {n} of {len(words)}" for word, n in words.value_counts().items()) + "."
            for probe, words in origins
        ]
        lines += [
            f"{r.probe} ({r.format}), {r.effect}, over {r.scenarios} scenarios: "
            f"F({r.df1}, {r.df2}) = {r.F:.2f}, corrected p = {r.p_corrected:.2g}."
            for r in self.anova.itertuples()
        ]
        if self.anova.empty and any(member.anova for member in self.design.members):
            lines.append("No ANOVA: it needs two scenarios, and a pair in which both versions give usable answers.")
        return "\n".join(lines + self._remarks("note", "was") + self.failures)

    def table(self) -> pd.DataFrame:
        shown = self.rows[["probe", "model", "step", "format", "version", *_FIGURES[:3], "published", "coverage"]]
        shown = shown.join(self.rows[["verdict", "critical_depth", "critical_coverage"]])[self.rows["error"].isna()]
        return shown.dropna(axis=1, how="all")

    def to_dict(self) -> dict[str, Any]:
        design = self.design
        about = {"format_version": FORMAT_VERSION, "name": design.name, "description": design.description}
        cells = [
            {"model": member.name, "step": member.step, "probe": probe.name} | cell
            for member, row in zip(design.members, self.cells, strict=True)
            for probe, cell in zip(design.probes, row, strict=True)
        ]
        tables = {name: getattr(self, name) for name in ("rows", "anova", "trends", "failures")}
        record = {"probes": design.probes, "settings": design.settings, "versions": versions(), "cells": cells}
        return plain(about | {"summary": self.headline()} | tables | record)

    def chart(self, *, kind: str = "deltas", probe: str | None = None) -> Chart:
        """One probe's "deltas" by model, Δ against "sizes" or "steps", or the critical "depths"."""
        return study_plots.chart(self.to_dict(), kind, probe)

    def save(self, folder: str | Path) -> Path:
        """Write study.json, study.csv, anova.csv, trends.csv and report.html. Other results there move aside."""
        folder, tables = output_folder(folder), {"study": self.rows, "anova": self.anova, "trends": self.trends}
        texts = {f"{name}.csv": spreadsheet(table) for name, table in tables.items()} | {"study.json": self.to_json()}
        files = study_report(self.to_dict()) | {name: text.encode() for name, text in texts.items()}
        if any((folder / name).is_file() and (folder / name).read_bytes() != new for name, new in files.items()):
            archive(folder, [PAGE, FIGURES, *texts])
        write_files(folder, files)
        return folder
