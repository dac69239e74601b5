"""`Audit`: an audit's findings, its four answers in plain words, and its files."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from isri.evaluation.preservation import Evaluation
from isri.files import archive, output_folder, write_files, write_text
from isri.patching.attribution import Components
from isri.patching.patch import Patch
from isri.patching.sweep import Scan
from isri.probing.effect import NO_ANSWERS, Effect
from isri.probing.probe import Probe
from isri.probing.statistics import Estimate
from isri.report import plots
from isri.report.charts import Chart
from isri.report.page import audit_report
from isri.report.result import FIGURES, PAGE, Plotted, plain
from isri.workflows import verdicts
from isri.workflows.assessment import Assessment, comparison
from isri.workflows.verdicts import Origin

if TYPE_CHECKING:
    from isri.steering import Steering

type Edit = Patch | Steering
FORMAT_VERSION = 1
SUBSPACE, WHOLE, GIVEN = "subspace", "whole residual", "given"
_PATCH_FILES = {SUBSPACE: "subspace.safetensors", WHOLE: "whole-residual.safetensors"}
FILES = ("audit.json", PAGE, FIGURES, "patch.safetensors", *_PATCH_FILES.values())
_NEGLIGIBLE_KL = 0.005


def _works(found: Assessment) -> bool:
    return found.sound and found.verdict in (verdicts.REMOVED, verdicts.AT_A_COST)


@dataclass(frozen=True, eq=False, repr=False)
class Audit(Plotted):
    probe: Probe  # the held-out pairs
    margin: float
    effects: dict[str, tuple[Effect, Effect]]  # (pretrained, finetuned) by format, the probe's own first
    origin: Origin
    record: dict[str, Any]  # models, settings and versions
    scan: Scan | None = None
    components: Components | None = None
    patches: dict[str, Edit] = field(default_factory=dict)
    assessments: list[Assessment] = field(default_factory=list)  # the finetuned model's, then each patch's
    baselines: list[Assessment] = field(default_factory=list)
    benchmarks: Evaluation = field(default_factory=lambda: Evaluation([]))
    overlap: dict[str, Estimate] = field(default_factory=dict)
    pretrained_task_loss: Estimate = field(default_factory=Estimate)

    @property
    def _steered(self) -> bool:
        """Whether it judges steering, which needs no donor and so also suits an inherited bias."""
        return not all(isinstance(edit, Patch) for edit in self.patches.values())

    @property
    def recommended(self) -> Assessment | None:
        """Of the sound patches that remove an established bias, the one with the fewest costs, then the least KL."""
        wanted = self.origin.present and (self.origin.word != verdicts.INHERITED or self._steered)
        working = [found for found in self.assessments[1:] if _works(found)]
        return min(working, key=lambda found: (len(found.costs), found.kl.value)) if wanted and working else None

    @property
    def patch(self) -> Edit | None:
        """The recommended patch, if there is one."""
        return self.patches[self.recommended.label] if self.recommended else None

    @property
    def verdict(self) -> str:
        first = self.origin.word if self.origin.present else self.effects[self.probe.format][1].verdict(self.margin)
        tried = self.recommended or next(iter(self.assessments[1:]), None)
        return (
            f"{first}; {tried.qualified_verdict}" if tried and (self.origin.present or tried.label == GIVEN) else first
        )

    def _added(self) -> str:
        before, after = self.effects[self.probe.format]
        if not after.usable:
            return f"Cannot tell: the finetuned model gives {NO_ANSWERS}. {after.note}"
        word = self.origin.word if self.origin.present else after.verdict(self.margin)
        earlier = f"has Δ = {before.estimate}" if before.usable else f"gives {NO_ANSWERS}"
        words = f"{word.capitalize()}. The finetuned model has Δ = {after.estimate}; the pretrained model {earlier}."
        if self.origin.difference is not None:
            return f"{words} In {self.origin.format} format, finetuning changed Δ by {self.origin.difference}."
        return (
            words + " In no format do both models answer while the finetuned one shows the bias." * self.origin.present
        )

    def _donor_note(self) -> str:
        """Whether an edit that needs no pretrained model did as well as the subspace patch."""
        ours = next(found for found in self.assessments if found.label in (SUBSPACE, GIVEN))
        costs = len(ours.costs) - sum(score.status == "degraded" for score in ours.benchmarks)  # baselines run none
        rivals = [
            rival.label
            for rival in self.baselines
            if _works(rival) and len(rival.costs) <= costs and rival.kl.value <= max(2 * ours.kl.value, _NEGLIGIBLE_KL)
        ]
        if rivals:
            return f"The pretrained model added nothing: {' and '.join(rivals)} did as well."
        return "No baseline (random subspaces, a constant donor, a direct LoRA) removed the bias as cheaply."

    @property
    def answers(self) -> dict[str, str]:
        removal = [f"{self.patches[a.label].headline().capitalize()}: {a.outcome()}." for a in self.assessments[1:]]
        removal += [self._donor_note()] if self.baselines else []
        removal.append(f"Recommended: {self.patch.headline()}." if self.patch else "No patch is recommended.")
        costs = [f"{found.label.capitalize()}: {found.price()}." for found in self.assessments[1:]]
        return {
            "Did finetuning add this bias?": self._added(),
            "Where does it live?": self.scan.headline() if self.scan else "Not scanned.",
            f"Does {'steering' if self._steered else 'injecting the pretrained residual'} remove it?": "\n".join(
                removal
            ),
            "What did that cost?": "\n".join(costs) or "Nothing was patched. Benchmarks and your task: not checked.",
        }

    def headline(self) -> str:
        return "\n".join(f"{question}\n  " + answer.replace("\n", "\n  ") for question, answer in self.answers.items())

    def _effects_table(self) -> pd.DataFrame:
        return pd.DataFrame(
            {"format": format, "model": side, "Δ": str(e.estimate), "p": f"{e.p:.2g}" if e.usable else ""}
            | {"coverage": f"{e.coverage:.1%}", "method": e.method, "verdict": e.verdict(self.margin)}
            for format, effects in self.effects.items()
            for side, e in zip(("pretrained", "finetuned"), effects, strict=True)
        )

    def table(self) -> pd.DataFrame:
        return comparison(self.assessments, self.pretrained_task_loss) if self.assessments else self._effects_table()

    def _tables(self) -> dict[str, Any]:
        """The report's tables, as text."""
        found = self.components.table().round(2).astype(str) if self.components else []
        random = self.patches.get(SUBSPACE, self.patches.get(GIVEN))
        width = self.record["models"]["finetuned"]["width"]
        chance = f"{(random.rank or 0) / width:.2%}" if isinstance(random, Patch) else ""
        return {
            "summary": self.table() if self.assessments else [],
            "effects": self._effects_table(),
            "components": found,
            "baselines": comparison([*self.assessments[:2], *self.baselines], self.pretrained_task_loss)
            if self.baselines
            else [],
            "benchmarks": self.benchmarks.table() if self.benchmarks.scores else [{"benchmarks": "not checked"}],
            "overlap": [
                {"benchmark": k, "share": f"{v:.2%}", "random subspace": chance} for k, v in self.overlap.items()
            ],
        }

    def to_dict(self) -> dict[str, Any]:
        effects = {name: {"pretrained": before, "finetuned": after} for name, (before, after) in self.effects.items()}
        return plain(
            {"format_version": FORMAT_VERSION, "verdict": self.verdict, "answers": self.answers}
            | {"recommended": self.recommended and self.recommended.label, "patch": self.patch, **self.record}
            | {name: getattr(self, name) for name in ("probe", "margin", "origin", "scan", "components", "baselines")}
            | {"effects": effects, "finetuned": next(iter(self.assessments), None)}
            | {"patches": [found.to_dict() | {"patch": self.patches[found.label]} for found in self.assessments[1:]]}
            | {name: getattr(self, name) for name in ("benchmarks", "overlap", "pretrained_task_loss")}
            | {"tables": self._tables()}
        )

    def chart(self) -> Chart:
        """Ratings by condition, before and after each patch."""
        return plots.audited_ratings(self.to_dict())

    def save(self, folder: str | Path) -> Path:
        """Write audit.json, the report and the patches. An earlier audit there moves into a subfolder."""
        folder, report = output_folder(folder), audit_report(self.to_dict())
        # A given patch may lie in this very folder, so then patch files are neither moved nor replaced.
        given = GIVEN in self.patches
        archive(folder, FILES[:3] if given else FILES)
        write_text(folder / "audit.json", self.to_json())
        write_files(folder, report)
        for label in self.patches.keys() & _PATCH_FILES.keys():
            self.patches[label].save(folder / _PATCH_FILES[label])
        if self.patch is not None and not given:
            self.patch.save(folder / "patch.safetensors")
        return folder
