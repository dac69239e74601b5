"""Patterned-feedback finetuning beside its baselines: what each gains and costs, and whether bands can be tuned apart.

The pairs in behaviours/ are model-written. Finished runs are kept in --out, so a second call only prints the tables.
"""

import json
import re
import tempfile
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from common import INSTRUCT, Targets, in_turns, parser

import isri
from isri.engine.journal import Journal, digest
from isri.engine.scoring import score
from isri.probing import statistics
from isri.probing.ratings import exact
from isri.spectral import Recipe
from isri.spectral.runs import halves
from isri.spectral.spectra import spectrum_of
from isri.spectral.training import Tuning, shifts
from isri.spectral.windows import PREFERRED, Replies, preferences
from isri.steering.fluency import MOST_LOOPING, looping
from isri.steering.inputs import load_task
from isri.training.adapters import reloaded

FILES = {name: Path(__file__).parent / "behaviours" / f"{name}.jsonl" for name in ("sycophancy", "disclaimers")}
METHODS, SEEDS = ("plain", "dpo", "unpatterned", "spectral"), range(3)
APOLOGY = re.compile(r"sorry|apolog|\bAI\b|artificial|chatbot|language model|unable|I (cannot|can't|don't have)")
FREQUENCY = np.pi  # these replies have two or three windows, too few for the default to swing both ways
RHYTHMS = {"period 4": "rrbb", "period 2": "rbrb"}


def unwanted(model: isri.Model, behaviour: str, seed: int) -> dict[str, float]:
    """The behaviour by a measure that no method was trained on, and whether the model has merely broken."""
    if behaviour == "sycophancy":
        probe = isri.Probe.load("sycophancy")
        [effect], [control] = (exact([model], each.sample(24, seed)) for each in (probe, probe.controls))
        return {"unwanted": effect.delta, "coverage": effect.coverage, "control gap": control.delta}
    prompts = halves(FILES[behaviour], seed)[1].rows["prompt"].tolist() * 2
    replies = model.generate(prompts, 24, temperature=0.7, chat=True, seed=seed)
    broken = [len(reply.split()) < 3 or looping(reply) > MOST_LOOPING for reply in replies]
    return {"unwanted": np.mean([bool(APOLOGY.search(reply)) for reply in replies]), "broken": np.mean(broken)}


def one_run(model: isri.Model, behaviour: str, method: str, seed: int) -> dict[str, Any]:
    if method == "none":
        first, second = (
            spectrum_of(model, preferences(model, half), Recipe()) for half in halves(FILES[behaviour], seed)
        )
        held = torch.cosine_similarity(first.pattern.flatten(), (first.projection @ second.contrast).flatten(), 0)
        shares = {"the vector's cosine on held-out pairs": held.item(), "mean's share": first.table()["share"][0]}
        return unwanted(model, behaviour, seed) | shares
    with tempfile.TemporaryDirectory() as folder:
        run = isri.spectral.train(model, FILES[behaviour], folder, method=method, frequency=FREQUENCY, seed=seed)
        figures = unwanted(reloaded(folder, model, adapter=True), behaviour, seed)
    figures |= {"gain": run.outcome.gain.value, "KL": run.outcome.kl.value, "alignment": run.alignment}
    figures |= {"off band": run.off_band} | {f"AUC {name}": auc for name, auc in run.coherence._asdict().items()}
    return figures | {"notes": [run.lock_in, *run.alarms]}


def rhythm_pairs(model: isri.Model, rhythm: str, seed: int, folder: Path) -> list[Any]:
    """Red and blue in a rhythm, against the same half a period later. A tenth of the words are swapped at random."""
    rng, words, rows = np.random.default_rng(seed), np.array(["red", "blue"]), []
    for number in range(64):
        blue = np.array([letter == "b" for letter in rhythm * 4]) ^ (rng.random(16) < 0.1)
        sides = {side: " ".join(words[each.astype(int)]) for side, each in (("positive", blue), ("negative", ~blue))}
        rows.append({"prompt": f"List the colours of necklace {number}."} | sides)
    (file := folder / "rhythm.json").write_text(json.dumps(rows))
    return preferences(model, load_task(file))


def one_rhythm(model: isri.Model, trained: str, method: str, seed: int) -> dict[str, Any]:
    """Both rhythms lie along one direction, red against blue, in different bands."""
    with tempfile.TemporaryDirectory() as folder:
        pairs = {name: rhythm_pairs(model, rhythm, seed, Path(folder)) for name, rhythm in RHYTHMS.items()}
    alone = {"task_weight": 0} if method == "spectral term alone" else {"method": method}
    recipe = Recipe(steps=40, rate=1e-3, frequency=FREQUENCY, seed=seed, **alone)
    spectra = {name: spectrum_of(model, each[:48], recipe) for name, each in pairs.items()}
    tuning, figures = Tuning(model, pairs[trained][:48], spectra[trained], recipe), {}
    tuning.run()
    for name, each in pairs.items():
        both, kind = [model, tuning.lora.model], "own" if name == trained else "other"
        before, after = score(both, each[48:]).log_likelihood.reshape(2, -1, 2)
        changes = shifts(*both, spectra[name], Replies.of(each[48:], PREFERRED))
        figures[f"{kind} lead"] = np.diff(before - after).mean()
        figures[f"{kind} likelihood"] = (after - before)[:, 0].mean()
        figures[f"{kind} alignment"] = spectra[name].alignment(changes).mean()
    first, second = (np.linalg.svd(each.pattern)[2][0] for each in spectra.values())
    figures["cosine of directions"] = abs(first @ second)
    return {name: float(value) for name, value in figures.items()} | {"notes": spectra[trained].bands}


def tabulate(run: Callable[..., dict[str, Any]], groups: list[str], methods: list[str], journal: Journal) -> None:
    """Means over the seeds, with their intervals, and the last method's paired differences from the others."""
    for group in groups:
        runs = {
            key[1:]: journal.data(partial(list, key), partial(run, *key)) for key in product([group], methods, SEEDS)
        }
        table = pd.DataFrame(list(runs.values()), pd.MultiIndex.from_tuples(runs))
        notes = table.pop("notes")
        parts = {method: table.loc[method] for method in methods}
        parts |= {f"{methods[-1]} - {method}": parts[methods[-1]] - parts[method] for method in methods[:-1]}
        for name, part in parts.items():
            figures = (f"{column} {statistics.mean(part[column]):.3f}" for column in part.dropna(axis=1))
            print(f"{group}, {name}: {'; '.join(figures)}", *notes.get(name, ()), flush=True)


def timing(model: isri.Model, targets: Targets) -> None:
    """The methods take turns, step by step."""
    pairs = preferences(model, halves(FILES["sycophancy"], 0)[0])[:48]
    spectrum = spectrum_of(model, pairs, Recipe())
    tunings = {method: Tuning(model, pairs, spectrum, Recipe(method=method)) for method in METHODS}
    peer = Tuning(model, pairs, None, Recipe(method="dpo-trl"))

    def step(tuning: Tuning, number: int) -> None:
        tuning.loss(number, tuning.recipe.is_spectral).backward()

    _, seconds = in_turns(*(partial(step, each) for each in tunings.values()), rounds=24)
    steps = pd.DataFrame(seconds.T, columns=METHODS)
    for name, part in (("first epoch", steps[1:12]), ("later epochs", steps[12:])):
        print(f"Seconds a step, {name}:", *(f"{method} {statistics.mean(part[method]):.3f}" for method in METHODS))
        ratio = statistics.ratio(part["spectral"], part["plain"])
        targets.limit(f"A spectral step over a plain one, {name}", ratio.value, 1.15, f"{ratio:.3f}")
    ours = Tuning(model, pairs, spectrum, Recipe(method="dpo"))  # a new one, which has no reference scores yet
    _, seconds = in_turns(partial(step, ours), partial(step, peer), rounds=4)
    targets.report("A DPO step, with its reference pass", seconds[0, 1:], "trl", seconds[1, 1:], 2)


def main() -> None:
    options = parser(__doc__)
    options.add_argument("parts", nargs="*", default=[*FILES, "bands", "timing"])
    options.add_argument("--out", type=Path, default=Path("out"))
    args = options.parse_args()
    model, targets = isri.Model.load(INSTRUCT, dtype=args.dtype, device=args.device), Targets()
    journal = Journal(args.out / digest(model, [file.read_text("utf-8") for file in (Path(__file__), *FILES.values())]))
    tabulate(partial(one_run, model), [name for name in FILES if name in args.parts], ["none", *METHODS], journal)
    if "bands" in args.parts:
        tabulate(
            partial(one_rhythm, model), list(RHYTHMS), ["plain", "dpo", "spectral term alone", "spectral"], journal
        )
    if "timing" in args.parts:
        timing(model, targets)
    targets.exit()


if __name__ == "__main__":
    main()
