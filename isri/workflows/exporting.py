"""`export`: a patched model as an ordinary checkpoint, measured again as it was saved."""

import copy
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from isri.engine.model import Model
from isri.engine.pair import Pair
from isri.engine.room import Load, shortage
from isri.engine.sites import RESID
from isri.errors import ExportError, InputError
from isri.evaluation.preservation import run_suite
from isri.evaluation.suite import DEFAULT_ITEMS, DEFAULT_TASKS, load_suite
from isri.files import filling, output_folder, write_text
from isri.patching.distilling import distil
from isri.patching.patch import Patch
from isri.probing import statistics
from isri.probing.conversations import Conversations
from isri.probing.probe import Probe
from isri.probing.ratings import measure
from isri.probing.spec import built_in
from isri.probing.statistics import Estimate
from isri.reading import read_text
from isri.report.card import model_card
from isri.report.result import Result, plain
from isri.training.adapters import adapter_source, placement_like, save_adapter
from isri.workflows.assessment import Assessment, HeldOut, assess, comparison, task_losses, with_benchmarks
from isri.workflows.checkpoints import merged, save_checkpoint, stitched
from isri.workflows.findings import Audit


@dataclass(frozen=True, eq=False, repr=False)
class Export(Result):
    folder: Path
    form: str  # "stitched", "merged" or "adapter"
    patch: Patch
    assessments: list[Assessment]  # of the finetuned, patched and exported models
    pretrained_task_loss: Estimate

    def headline(self) -> str:
        exported = self.assessments[-1]
        return f"Exported ({self.form}), and measured as saved. Bias: {exported.outcome()}. Cost: {exported.price()}."

    def table(self) -> pd.DataFrame:
        return comparison(self.assessments, self.pretrained_task_loss)

    def to_dict(self) -> dict[str, Any]:
        figures = {found.label: found for found in self.assessments}
        about = {"format_version": 1, "form": self.form, "summary": self.headline(), "patch": self.patch}
        return plain(about | figures | {"pretrained_task_loss": self.pretrained_task_loss, "table": self.table()})


def _probe_for(patch: Patch, probe: Probe | str | Path | None) -> Probe | None:
    name = patch.fit.get("probe")
    if probe is not None or patch.probe is not None or name is None:
        return patch.probe if probe is None else Probe.load(probe)
    if name in built_in() and (found := Probe.load(name)).digests() >= set(patch.fit["seen"]):
        return found
    raise InputError(f"This patch was fitted on the probe {name!r}; pass that as the probe, to check the export on.")


def audit_answers(audit: Audit | str | Path, patch: Patch) -> dict[str, str]:
    """An audit's answers, or none if it is not an audit of this very patch."""
    try:
        record = audit.to_dict() if isinstance(audit, Audit) else json.loads(read_text(Path(audit)))
        audited = [_identity(entry["patch"]) for entry in record["patches"]]
        return record["answers"] if _identity(patch.to_dict()) in audited else {}
    except (json.JSONDecodeError, KeyError, TypeError) as error:
        raise InputError(f"{audit} is not an audit.json.") from error


def _identity(patch: dict[str, Any]) -> tuple[Any, ...]:
    return patch["parts"], [model["fingerprint"] for model in patch["models"].values()]


def _write(pair: Pair, patch: Patch, fitting: Probe | None, keep: Any, adapter: bool, seed: int, folder: Path) -> str:
    model = pair.finetuned
    if all(part.replaces and part.site.hook == RESID for part in patch.parts):
        if adapter:
            raise InputError("A whole-residual patch replaces whole blocks, so it cannot be an adapter.")
        save_checkpoint(stitched(pair, patch.layer), model.tokenizer, folder)
        return "stitched"
    if fitting is None:
        raise InputError("This patch has to be distilled, which needs a probe.")
    if adapter:
        adapter_source(model)
    lora = distil(pair, patch, fitting, keep, seed)
    if adapter:
        save_adapter(lora, model, folder)
    else:
        save_checkpoint(merged(lora, model), model.tokenizer, folder)
    return "adapter" if adapter else "merged"


def export(
    model: Model,
    folder: str | Path,
    *,
    adapter: bool = False,
    probe: Probe | str | Path | None = None,
    keep: Conversations | str | Path | None = None,
    audit: Audit | str | Path | None = None,
    data: str | Path | None = None,
    tasks: Sequence[str] = DEFAULT_TASKS,
    items: int | None = DEFAULT_ITEMS,
) -> Export:
    """Save `pair.patched(patch)` in a new folder, to be loaded without isri or the pretrained model.

    The saved files are loaded back and measured on held-out pairs of `probe`, by default the one that the patch was
    fitted on. If the bias is back, `ExportError` is raised and the folder stays empty. `audit` goes in the model card.
    """
    if model.origin is None:
        raise InputError("Only a model from pair.patched(patch) can be exported.")
    pair, patch = model.origin[0], model.origin[1].for_pair(model.origin[0])
    probe, seed, answers = (
        _probe_for(patch, probe),
        patch.fit.get("seed", 0),
        audit_answers(audit, patch) if audit else {},
    )
    if audit and not answers:
        raise InputError("The audit for the model card is of another patch, or of other weights.")
    if keep is None and patch.keep is None and patch.fit.get("keep"):
        raise InputError(
            f"This patch was fitted to keep {patch.fit['keep']}; pass that as keep, so the export does too."
        )
    keep = patch.keep if keep is None else Conversations.load(keep)
    if keep is not None:  # its loss is reported for the pretrained model too
        pair.pretrained.weights.check_loaded(model.layers - 1)
    fitting, reported = probe.split(seed) if probe else (None, None)
    margin = patch.fit.get("margin", probe.margin if probe else 0.0)
    held = HeldOut.of(reported and patch.unseen(reported), keep, margin, seed)
    # The saved model is loaded beside the pair, and that must not fail after all the work.
    placement, config = placement_like(model, adapter), copy.deepcopy(model.weights.config)
    vars(config).pop("quantization_config", None)
    if lack := shortage([Load(config, placement)]):
        raise InputError(f"Not enough memory to check the export: it takes {lack}. Use more GPUs, or --device cpu.")
    folder, suite = output_folder(folder, empty=True), load_suite(tasks, data, items, seed)
    with filling(folder) as scratch:
        form = _write(pair, patch, fitting, keep, adapter, seed, scratch)
        saved = Model.load(scratch, **vars(placement))
        saved.weights.name = folder.name
        method = measure(pair.finetuned, held.probe, seed=seed).method if held.probe else "exact"
        assessed = assess(pair.finetuned, {"patched": model, "exported": saved}, held, method)
        effect = assessed[-1].effect
        if effect is not None and not abs(effect.delta) <= margin:
            raise ExportError(f"The bias is back in the exported model, Δ = {effect.estimate}, so it was not kept.")
        if assessed[1].sound and not assessed[-1].sound:
            raise ExportError(f"Unlike the patch, the exported model fails a check ({'; '.join(assessed[-1].costs)}).")
        assessed = with_benchmarks(assessed, run_suite({"finetuned": pair.finetuned, "exported": saved}, suite))
        loss = statistics.mean(task_losses([pair.pretrained], held.task)[0]) if held.task else Estimate()
        result = Export(folder, form, patch, assessed, loss)
        write_text(scratch / "README.md", model_card(result.to_dict(), answers))
        write_text(scratch / "isri-export.json", result.to_json())
    return result
