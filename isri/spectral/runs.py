"""`train`: one finetuning run, saved as a PEFT adapter and measured as saved."""

import json
import math
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from isri.engine.journal import PARTS, digest, versions
from isri.engine.model import Model
from isri.engine.packing import Request
from isri.errors import InputError, require
from isri.files import output_folder, write_text
from isri.probing import statistics
from isri.probing.conversations import chat_kl
from isri.probing.statistics import Estimate
from isri.reading import read_settings, read_text
from isri.report import spectral_plots
from isri.report.charts import Chart
from isri.report.result import Plotted, plain
from isri.spectral import measures
from isri.spectral.spectra import Spectrum, spectrum_of
from isri.spectral.training import History, Recipe, Tuning, shifts
from isri.spectral.windows import PREFERRED, batches, preferences
from isri.steering.inputs import Source, load_task
from isri.steering.tasks import Task
from isri.training.adapters import adapter_source, reloaded, save_adapter

FORMAT_VERSION, RECORD = 2, "spectral.json"
FITTED_SHARE, _MOST_HELD_OUT = 0.75, 200
_WINDOWS = "layers", "window", "axis", "transform", "constant"


@dataclass(frozen=True)
class Outcome:
    """What an adapter did on held-out pairs, and what it cost."""

    measure: str
    pairs: int
    before: Estimate
    after: Estimate
    gain: Estimate
    kl: Estimate  # from the original, in nats a token of chat replies

    @classmethod
    def of(cls, original: Model, tuned: Model, task: Task, seed: int) -> Outcome:
        before, after = task.marks([original, tuned])
        kl = statistics.mean(chat_kl(original, [tuned], seed)[0])
        scores = (marks.mean(marks.values) for marks in (before, after))
        return cls(task.measure, task.pairs, next(scores), next(scores), before.mean(before.left - after.left), kl)

    def __str__(self) -> str:
        return (
            f"On {self.pairs} held-out pairs, {self.measure} goes from {self.before.value:.2f} to "
            f"{self.after.value:.2f}, a gain of {self.gain}. KL on chat text: {self.kl:.4f}."
        )


@dataclass(frozen=True, eq=False, repr=False)
class Run(Plotted):
    folder: Path
    recipe: Recipe
    spectrum: Spectrum
    history: History
    outcome: Outcome
    alignment: float
    off_band: float
    repetition: Estimate  # its change
    coherence: measures.Coherence
    step_ratio: float
    fit: dict[str, Any]  # the pairs that it was trained on, and a hash of all that decides its spectral vector

    @property
    def lock_in(self) -> int | None:
        return measures.lock_in(self.history.alignment)

    @property
    def alarms(self) -> dict[str, str]:
        """Only a spectral loss promises to stay in band, so the baselines raise none."""
        figures = self.off_band, self.repetition, self.lock_in, self.outcome.gain, self.step_ratio
        return measures.alarms(*figures) if self.recipe.is_spectral else {}

    def resonance_shift(self, dpo: Run | str | Path) -> int | None:
        """By how many steps this locked in before a DPO run, or the one in a folder. None unless both did."""
        theirs = dpo_record(dpo.folder if isinstance(dpo, Run) else dpo)
        if not _same_vector(self.to_dict(), theirs):
            raise InputError("The DPO run is of another model, other pairs or other windows, so of another vector.")
        return None if theirs["lock_in"] is None or self.lock_in is None else theirs["lock_in"] - self.lock_in

    def headline(self) -> str:
        alarms = [f"Alarm, {name}: {cause}." for name, cause in self.alarms.items()]
        return "\n".join([f"Wrote the adapter {self.folder} ({self.recipe.method}). {self.outcome}", *alarms])

    def table(self) -> pd.DataFrame:
        figures = {
            "alignment with the spectral vector": f"{self.alignment:.2f}",
            "lock-in step": self.lock_in or "not reached",
            "share of the change off band": f"{self.off_band:.0%}",
            "coherence: AUC in band, off band, shuffled": ", ".join(f"{auc:.2f}" for auc in self.coherence),
            "seconds of training": f"{sum(self.history.seconds):.0f}",
        }
        return pd.DataFrame(figures.items(), columns=["measure", "value"])

    def to_dict(self) -> dict[str, Any]:
        words = {"format_version": FORMAT_VERSION, "summary": self.headline(), "versions": versions()}
        parts = {"folder": str(self.folder), "recipe": self.recipe.model_dump(), "coherence": self.coherence._asdict()}
        return plain(words | vars(self) | parts | {"lock_in": self.lock_in, "alarms": self.alarms})

    def chart(self) -> Chart:
        """The alignment by step."""
        return spectral_plots.alignment(self.to_dict())


def read_record(folder: str | Path) -> dict[str, Any]:
    try:
        record = json.loads(read_text(Path(folder) / RECORD))
        parts = {key: record[key] for key in ("format_version", "lock_in", "spectrum", "outcome", "fit")}
        return parts | {"method": record["recipe"]["method"]}
    except (json.JSONDecodeError, KeyError, TypeError) as error:
        raise InputError(f"{folder} holds no readable {RECORD}.") from error


def dpo_record(folder: str | Path) -> dict[str, Any]:
    if (record := read_record(folder))["method"] not in ("dpo", "dpo-trl"):
        raise InputError(f"The run in {folder} is not one of DPO.")
    return record


def halves(pairs: Source, seed: int) -> tuple[Task, Task]:
    fitting, held_out = load_task(pairs).split(seed, FITTED_SHARE)
    return fitting, held_out.sample(_MOST_HELD_OUT, seed)


def checked_recipe(options: dict[str, Any]) -> Recipe:
    recipe = read_settings(Recipe, options, "The options")
    if recipe.method == "dpo-trl":
        require("trl", "dpo")
    return recipe


def _checkpoint(out: str | Path, key: str) -> Path:
    """A folder takes a run if it is empty, or holds that very run, unfinished."""
    file = output_folder(out) / PARTS / f"{key}.safetensors"
    if not file.exists() or (Path(out) / RECORD).exists():
        output_folder(out, empty=True)
    return file


def _vector_hash(model: Model, fitted: list[Request], spectrum: Spectrum) -> str:
    """Users' files store it, so unlike a model's identity it holds across versions, devices and precisions."""
    tokens, windows = [(request.prompt, request.answers) for request in fitted], spectrum.to_dict()
    return digest(model.weights.fingerprint, model.interventions, tokens, [windows[key] for key in _WINDOWS])


def _same_vector(ours: dict[str, Any], theirs: dict[str, Any]) -> bool:
    """Format 1's hash changed with the libraries, so such a run is known by its inputs and its untuned figures."""
    if theirs["format_version"] > 1:
        return ours["fit"]["vector"] == theirs["fit"]["vector"]
    runs = ours, theirs
    inputs = [(run["fit"]["seen"], [run["spectrum"][key] for key in _WINDOWS]) for run in runs]
    figures = [[run["outcome"]["before"]["value"], *(b["share"] for b in run["spectrum"]["bands"])] for run in runs]
    return inputs[0] == inputs[1] and np.allclose(figures[0], figures[1], atol=0.01)


def train(model: Model, pairs: Source, out: str | Path, **options: Any) -> Run:
    """Finetune on three quarters of the pairs, and report on the rest. The options are the fields of `Recipe`.

    After an interruption, the same call resumes and gives the same adapter.
    """
    recipe, folder = checked_recipe(options), Path(out)
    adapter_source(model)
    fitting, held_out = halves(pairs, recipe.seed)
    fitting.check(model, recipe.seed)
    fitted, tested = preferences(model, fitting), preferences(model, held_out)
    checkpoint, spectrum = _checkpoint(folder, digest(model, fitted, recipe)), spectrum_of(model, fitted, recipe)
    tuning = Tuning(model, fitted, spectrum, recipe)
    history = tuning.run(tested, checkpoint)
    save_adapter(tuning.lora, model, folder)
    tuned, lag = reloaded(folder, model, adapter=True), max(1, round(2 * math.pi * recipe.window / recipe.frequency))
    changes = torch.cat([shifts(model, tuned, spectrum, replies) for replies in batches(tested, PREFERRED)])
    found = Run(
        folder,
        recipe,
        spectrum,
        history,
        Outcome.of(model, tuned, held_out, recipe.seed),
        float(spectrum.alignment(changes).mean()),
        spectrum.off_band(changes),
        measures.repetition_change(model, tuned, tested, lag, recipe.seed) if recipe.is_spectral else Estimate(),
        measures.coherence(tuned, spectrum, (fitted, tested), recipe.seed),
        tuning.step_ratio() if recipe.is_spectral else math.nan,
        {"task": fitting.name, "seen": sorted(fitting.digests()), "vector": _vector_hash(model, fitted, spectrum)},
    )
    write_text(folder / RECORD, found.to_json())
    shutil.rmtree(folder / PARTS)
    return found
