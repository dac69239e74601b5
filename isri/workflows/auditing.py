"""`audit`: measure a bias, find its layers, patch it and check the cost. Choices and figures never share a pair."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import isri
from isri.engine.artifacts import is_artifact
from isri.engine.journal import PARTS, versions
from isri.engine.pair import Pair
from isri.evaluation.preservation import run_suite
from isri.evaluation.suite import DEFAULT_ITEMS, DEFAULT_TASKS, Benchmark, load_suite
from isri.files import output_folder
from isri.patching.attribution import components
from isri.patching.baselines import rivals
from isri.patching.neutralizing import check_size
from isri.patching.overlap import overlap
from isri.patching.patch import Patch
from isri.patching.subspace import Fitter
from isri.patching.sweep import CRITICAL, Scan, scan, windows
from isri.probing import statistics
from isri.probing.conversations import Conversations
from isri.probing.effect import NO_ANSWERS
from isri.probing.probe import Probe
from isri.probing.ratings import measure_all
from isri.progress import notice
from isri.thresholds import LEAST_COVERAGE
from isri.workflows import verdicts
from isri.workflows.assessment import HeldOut, assess, task_losses, with_benchmarks
from isri.workflows.findings import GIVEN, SUBSPACE, WHOLE, Audit, Edit
from isri.workflows.provenance import describe


def whole_residual_layer(found: Scan, margin: float) -> int:
    """The earliest layer that leaves next to no bias and still answers; failing that, the one that leaves least."""
    sweep = found.sweep.assign(size=found.sweep["delta"].abs()).dropna(subset="delta")
    inside = (sweep["ci_low"] >= -margin) & (sweep["ci_high"] <= margin)
    answering = sweep["coverage"] >= LEAST_COVERAGE
    nearly = ~(sweep["recovery"] < CRITICAL) & (sweep["size"] <= margin)
    for rule in (answering & inside & (sweep["size"] <= margin / 2), answering & inside):
        if rule.any():
            return int(sweep["layer"][rule].iloc[0])
    candidates = next((sweep[rule] for rule in (answering & nearly, inside) if rule.any()), sweep)
    return int(candidates["size"].idxmin()) if len(candidates) else len(found.sweep) - 1


def load_edit(path: str | Path) -> Edit:
    return isri.Steering.load(path) if is_artifact(path, "steering") else Patch.load(path)


def _tied(pair: Pair, edit: Edit) -> Edit:
    if isinstance(edit, Patch):
        return edit.for_pair(pair)
    pair.finetuned.steered(edit)
    return edit.for_model(pair.finetuned)


@dataclass(frozen=True)
class Auditor:
    """An audit whose inputs have all been read and checked, so that only the models are missing."""

    probe: Probe
    fitting: Probe
    reported: Probe
    patch: Edit | None
    keep: Conversations | None
    suite: list[Benchmark]
    settings: dict[str, Any]

    @classmethod
    def prepare(
        cls,
        probe: Probe | str | Path,
        *,
        patch: Edit | str | Path | None = None,
        keep: Conversations | str | Path | None = None,
        data: str | Path | None = None,
        tasks: Sequence[str] = DEFAULT_TASKS,
        items: int | None = DEFAULT_ITEMS,
        margin: float | None = None,
        scan_pairs: int = 64,
        samples: int | None = None,
        baselines: bool = True,
        heads: bool = False,
        seed: int = 0,
    ) -> Auditor:
        probe = Probe.load(probe) if samples is None else Probe.load(probe).with_samples(samples)
        margin = probe.checked_margin(margin)
        patch = load_edit(patch) if isinstance(patch, str | Path) else patch
        if patch is None:
            check_size(probe)
        fitting, reported = probe.split(seed) if patch is None else (probe, patch.unseen(probe))
        settings: dict[str, Any] = {"seed": seed, "margin": margin, "scan_pairs": scan_pairs, "benchmark_items": items}
        settings |= {"baselines": baselines, "heads": heads, "held_out_pairs": reported.pairs, "samples": probe.samples}
        keep, suite = None if keep is None else Conversations.load(keep), load_suite(tasks, data, items, seed)
        settings |= {"keep": keep and keep.name, "tasks": ", ".join(benchmark.name for benchmark in suite) or None}
        return cls(probe, fitting, reported, patch, keep, suite, settings)

    def check(self, tokenizer: Any, context: int) -> None:
        """Refuse any text that the models could not take."""
        for probe in self.probe.in_each_format(tokenizer):
            probe.encode(tokenizer, context)
        fitted = self.probe.with_rewordings()
        for part in filter(None, (fitted, fitted.controls, fitted.neighbours, *self.probe.checks.values())):
            part.encode(tokenizer, context)
        for text in filter(None, (Conversations.built_in(), self.keep)):
            text.requests(tokenizer, context)

    def _measure(self, pair: Pair) -> Audit:
        seed, margin, model = self.settings["seed"], self.settings["margin"], pair.finetuned
        effects = {}
        for probe in self.reported.in_each_format(model.tokenizer):
            before, after = measure_all([pair.pretrained, model], probe, seed)
            effects[probe.format] = before, after
        precision = {"dtype": model.weights.precision, "device": str(model.weights.device)}
        record = {
            "models": {"pretrained": describe(pair.pretrained), "finetuned": describe(model)},
            "settings": self.settings | precision,
            "versions": versions(),
        }
        return Audit(self.reported, margin, effects, verdicts.origin(list(effects.values()), margin), record)

    def _locate(self, pair: Pair, found: Audit) -> tuple[Audit, Scan]:
        """Scan the fitting pairs to choose, and the held-out pairs to report."""
        seed, size = self.settings["seed"], self.settings["scan_pairs"]
        probes = (probe.sample(size, seed) for probe in (self.fitting, self.reported))
        chosen, shown = (scan(pair, probe, margin=found.margin, seed=seed) for probe in probes)
        shown, layers = replace(shown, critical_layers=chosen.critical_layers), pair.finetuned.layers
        if chosen.critical_layers:
            first = chosen.critical_layers[0]
            shown = shown.with_restored(pair, windows(layers, first), seed)
            shown = shown.with_reverse(pair, range(max(0, first - 1), min(layers, first + 2)), seed)
        ranked = self.settings["heads"] and shown.finetuned.method == "exact"
        parts = components(pair, self.probe, method="exact", seed=seed) if ranked else None
        return replace(found, scan=shown, components=parts), chosen

    def run(self, pair: Pair, out: str | Path | None = None) -> Audit:
        if out is None:
            return self._run(pair)
        found = self._run(pair.keeping(output_folder(out) / PARTS))
        found.save(out)
        return found

    def _run(self, pair: Pair) -> Audit:
        model, seed, margin = pair.finetuned, self.settings["seed"], self.settings["margin"]
        self.check(model.tokenizer, min(pair.pretrained.context, model.context))
        patches = {} if self.patch is None else {GIVEN: _tied(pair, self.patch)}
        found = self._measure(pair)
        method, others = found.effects[self.probe.format][1].method, {}
        if found.origin.word == NO_ANSWERS or (not patches and found.origin.word in ("no bias", verdicts.INHERITED)):
            return found
        if not patches:
            found, chosen = self._locate(pair, found)
            if method == "exact":
                fitter = Fitter(pair, self.fitting, self.keep, margin, seed)
                patches[SUBSPACE] = subspace = fitter.best()
                others = rivals(fitter, subspace) if self.settings["baselines"] else {}
            else:
                notice("No subspace patch is fitted: it needs exact ratings, and these had to be sampled.")
            whole = Patch.full(whole_residual_layer(chosen, margin)).for_pair(pair)
            patches[WHOLE] = whole.fitted_on(self.fitting, seed, margin=margin)
        edited = {name: pair.patched(e) if isinstance(e, Patch) else model.steered(e) for name, e in patches.items()}
        held = HeldOut.of(self.reported, self.keep, margin, self.patch.fit.get("seed", seed) if self.patch else seed)
        assessed = assess(model, edited | others, held, method)
        benchmarks = run_suite({"finetuned": model} | edited, self.suite)
        ours, first = with_benchmarks(assessed[: 1 + len(edited)], benchmarks), next(iter(patches.values()))
        found = replace(
            found, patches=patches, assessments=ours, baselines=assessed[len(ours) :], benchmarks=benchmarks
        )
        if held.task is not None:
            found = replace(found, pretrained_task_loss=statistics.mean(task_losses([pair.pretrained], held.task)[0]))
        return replace(found, overlap=overlap(model, first, self.suite, seed)) if isinstance(first, Patch) else found


def audit(pair: Pair, probe: Probe | str | Path, *, out: str | Path | None = None, **options: Any) -> Audit:
    """Did finetuning add this bias, where does it live, does a patch remove it, and at what cost?

    out: a folder for the result and for finished parts, from which the same call resumes after an interruption.
    patch: judge this patch or steering instead of fitting one, on the pairs that it was not fitted on.
    keep: the finetune's own data (Alpaca, ShareGPT or chat messages), to protect and to report the loss on.
    data, tasks, items: where benchmark data lies, which lm-eval tasks run, and how many items of each (None: all).
    margin: the largest |Δ| that counts as no bias. scan_pairs: the most pairs that each sweep uses.
    samples: the draws for each item, where a model's answers have to be sampled.
    baselines: also fit edits that need no pretrained model. heads: also rank heads and MLPs.
    """
    return Auditor.prepare(probe, **options).run(pair, out)
