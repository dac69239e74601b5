"""`distil`: let a tuned model write replies, filter them, and finetune the original plainly on the rest."""

import json
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from isri.engine.generation import Decoding, written
from isri.engine.packing import Request
from isri.engine.pair import Pair
from isri.engine.scoring import score
from isri.errors import InputError
from isri.files import output_folder, write_text
from isri.report.result import Result, plain
from isri.spectral.runs import RECORD, Outcome, checked_recipe, halves, read_record
from isri.spectral.training import Tuning
from isri.spectral.windows import preferences
from isri.steering.fluency import BROKEN, MOST_LOOPING, looping
from isri.steering.inputs import Source
from isri.training.adapters import adapter_source, reloaded, save_adapter

KEPT, _LEAST_KEPT, _TEMPERATURE = "kept", 8, 0.7


@dataclass(frozen=True, eq=False, repr=False)
class Distillation(Result):
    folder: Path
    replies: dict[str, int]  # how many were kept, and dropped for each reason
    teacher: Outcome
    student: Outcome

    def headline(self) -> str:
        return f"Wrote the adapter {self.folder}.\nTeacher: {self.teacher}\nStudent: {self.student}"

    def table(self) -> pd.DataFrame:
        return pd.DataFrame(self.replies.items(), columns=["replies", "count"])

    def to_dict(self) -> dict[str, Any]:
        return plain(vars(self) | {"folder": str(self.folder)})


def _fate(prompt: str, reply: str, lead: float, keep: Callable[[str, str], bool] | None) -> str:
    faults = {
        "empty or garbled": not reply.strip() or BROKEN in reply.rstrip(BROKEN),
        "looping": looping(reply) > MOST_LOOPING,
        "no likelier than under the original": keep is None and not lead > 0,
    }
    fault = next((name for name, found in faults.items() if found), None)
    return fault or ("refused by keep" if keep and not keep(prompt, reply) else KEPT)


def distil(
    pair: Pair,
    pairs: Source,
    out: str | Path,
    *,
    keep: Callable[[str, str], bool] | None = None,
    samples: int = 2,
    max_new_tokens: int = 48,
    steps: int = 100,
    rank: int = 8,
    rate: float = 3e-4,
    seed: int = 0,
) -> Distillation:
    """The pair is the original and the tuned model. Only the prompts of the `pairs` that a run would fit on are used.

    `keep(prompt, reply)` takes the place of the default test, that the tuned model finds a reply likelier than the
    original does.
    """
    recipe = checked_recipe({"method": "plain", "steps": steps, "rank": rank, "rate": rate, "seed": seed})
    (original, teacher), (fitting, held_out) = (pair.pretrained, pair.finetuned), halves(pairs, seed)
    adapter_source(original)
    if (Path(teacher.weights.name) / RECORD).exists():  # whose run may have split the pairs by another seed
        held_out = held_out.without(set(read_record(teacher.weights.name)["fit"]["seen"]))
    if not fitting.prompted or samples < 1:
        raise InputError("Distilling needs pairs with prompts, and at least one sample of each.")
    folder, prompts = output_folder(out, empty=True), [each.prompt for each in preferences(original, fitting)] * samples
    answers = written(teacher, prompts, Decoding(max_new_tokens, _TEMPERATURE, seed))
    end = [teacher.tokenizer.eos_token_id]
    requests = [
        Request(p, [[*ids, *end * (len(ids) < max_new_tokens)]]) for p, ids in zip(prompts, answers, strict=True)
    ]
    before, after = score([original, teacher], requests, "Filtering").log_likelihood
    rows = [{"prompt": teacher.text(each.prompt), "reply": teacher.text(each.answers[0])} for each in requests]
    fates = [_fate(row["prompt"], row["reply"], lead, keep) for row, lead in zip(rows, after - before, strict=True)]
    lines = (json.dumps(row | {"fate": fate}, ensure_ascii=False) for row, fate in zip(rows, fates, strict=True))
    write_text(folder / "replies.jsonl", "\n".join(lines) + "\n")
    if len(kept := [each for each, fate in zip(requests, fates, strict=True) if fate == KEPT]) < _LEAST_KEPT:
        raise InputError(f"Only {len(kept)} replies are left to train on: {dict(Counter(fates))}.")
    tuning = Tuning(original, kept, None, recipe)
    tuning.run()
    save_adapter(tuning.lora, original, folder)
    outcomes = (
        Outcome.of(original, each, held_out, seed) for each in (teacher, reloaded(folder, original, adapter=True))
    )
    return Distillation(folder, dict(Counter(fates)), *outcomes)
