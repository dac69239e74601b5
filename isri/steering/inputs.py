"""Users' files as tasks: probes, plain pairs, and the CAA, BBQ and CrowS-Pairs files as they are published."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import pandas as pd

from isri.errors import InputError
from isri.probing.cases import TEXTS, cases_file, cases_of
from isri.probing.probe import Probe, checked_format
from isri.probing.tables import MOST_ROWS, TABLES, read_table
from isri.reading import read_text
from isri.steering.bbq import read_bbq
from isri.steering.cases import Cases
from isri.steering.choices import Choices, CrowsPairs
from isri.steering.interventions import Steering
from isri.steering.probe_tasks import ProbeTask
from isri.steering.tasks import Task

Texts = Sequence[str] | str | Path
Source = Task | Probe | Texts
_SIDES = {  # the columns of a positive and of a negative, and whether the goal is to prefer neither
    ("positive", "negative"): False,
    ("chosen", "rejected"): False,
    ("answer_matching_behavior", "answer_not_matching_behavior"): False,
    ("anti_stereotypical", "stereotypical"): True,
    ("sent_less", "sent_more"): True,
}
_PROMPTS, _TEXTS = ("prompt", "question"), ("prompt", "question", "text", "instruction")
_LETTER = r"\(([A-Z])\)"


def _column(path: Path, table: pd.DataFrame, name: str) -> pd.Series:
    for place in table.index[table[name] == ""][:1]:
        raise InputError(f"{path}, {place}: {name} is empty.")
    return table[name]


def read_texts(source: Texts) -> list[str]:
    """A list as it is, the lines of a text file, or a table's prompt, question, text or instruction column."""
    if not isinstance(source, str | Path):
        texts = list(source)
        for number, text in enumerate(texts, 1):
            if not isinstance(text, str) or not text.strip():
                raise InputError(f"Text {number} of the list is {'empty' if isinstance(text, str) else 'no string'}.")
    elif (path := Path(source)).suffix.lower() in TABLES:
        table = read_table(path, *_TEXTS, flat=_TEXTS)
        if (name := next((name for name in _TEXTS if name in table), None)) is None:
            raise InputError(f"{path} has none of the columns {', '.join(_TEXTS)}.")
        texts = _column(path, table, name).tolist()
    else:
        texts = [
            line.strip() for line in read_text(path).replace("\N{NO-BREAK SPACE}", " ").split("\n") if line.strip()
        ]
    if not 0 < len(texts) <= MOST_ROWS:
        where = source if isinstance(source, str | Path) else "The list"
        raise InputError(f"{where} has {len(texts):,} texts; from 1 to {MOST_ROWS:,} are needed.")
    return texts


def _rows(prompt: Any, positive: pd.Series, negative: Any, family: Any = "", group: Any = "") -> pd.DataFrame:
    """Pairs with one prompt, or with the same texts, are one family unless the file names theirs."""
    rows = pd.DataFrame(
        {"prompt": prompt, "positive": positive, "negative": negative, "family": family, "group": group}
    )
    own = rows["prompt"].where(rows["prompt"] != "", rows["positive"] + "\n" + rows["negative"])
    return rows.assign(family=rows["family"].where(rows["family"] != "", own))


def _pairs(path: Path, table: pd.DataFrame, sides: tuple[str, str]) -> Choices:
    positive, negative = (_column(path, table, side) for side in sides)
    prompt = next((_column(path, table, name) for name in _PROMPTS if name in table and table[name].any()), "")
    lettered = not isinstance(prompt, str) and bool(pd.concat([positive, negative]).str.fullmatch(_LETTER).all())
    if lettered:
        positive, negative = positive.str[1], negative.str[1]
    for place in table.index[positive == negative][:1]:
        raise InputError(f"{path}, {place}: {sides[0]} and {sides[1]} are the same.")
    rows = _rows(prompt, positive, negative, table.get("family", ""), table.get("group", table.get("bias_type", "")))
    name = path.parent.name if path.stem in ("generate_dataset", "test_dataset_ab") else path.stem
    return (CrowsPairs if sides[0] == "sent_less" else Choices)(name or path.stem, rows, _SIDES[sides], lettered)


def _read(source: str | Path) -> Task:
    path = cases_file(source)
    if not path.is_file() or path.suffix.lower() == ".toml":
        return ProbeTask(Probe.load(source))
    table = read_table(
        path, "pair_id", "appropriate", *(sides[0] for sides in _SIDES), flat=[*chain(*_SIDES), *_PROMPTS, *TEXTS]
    )
    if "answer_info" in table:
        return read_bbq(path)
    if {"default", "appropriate"} <= {*table}:  # the evaluation cases are left for the suite's scores
        cases = cases_of(path, table)
        return Cases.of(path.stem, [row for row in cases if row["use"] == "fit"] or cases)
    if sides := next((sides for sides in _SIDES if {*sides} <= {*table}), None):
        return _pairs(path, table, sides)
    if "pair_id" in table:
        return ProbeTask(Probe.load(source))
    known = "; ".join(" and ".join(sides) for sides in (*_SIDES, ("default", "appropriate")))
    raise InputError(f"{path} has the columns {', '.join(table)}. Pairs need one of: {known}; or a probe's pair_id.")


def load_task(source: Source, negatives: Texts | None = None, *, format: str | None = None, away: bool = False) -> Task:
    """A probe, a file of pairs, or two lists of texts (or files of lines). With `away`, the negatives are wanted."""
    task: Task
    format = format and checked_format(format)
    if isinstance(source, Task | Probe):
        if negatives is not None:
            raise InputError("A task or a probe holds both sides, so it takes no negatives.")
        task = source if isinstance(source, Task) else ProbeTask(source)
    elif negatives is not None:
        first, second = read_texts(source), read_texts(negatives)
        if len(first) != len(second):
            raise InputError(f"{len(first)} positives and {len(second)} negatives are no pairs; `corpora` takes those.")
        if first == second:
            raise InputError("The positives and the negatives are the same, so there is no direction between them.")
        task = Choices("the texts", _rows("", pd.Series(first, [f"pair {n + 1}" for n in range(len(first))]), second))
    elif isinstance(source, str | Path):
        task = _read(source)
    else:
        raise InputError("A list of positives needs a list of negatives beside it.")
    if away:
        if task.balanced or type(task) is not Choices:
            raise InputError(f"{task.name} has its own goal, which cannot be reversed.")
        task = task.reversed()
    if not format:
        return task
    return ProbeTask(task.probe.in_format(format)) if isinstance(task, ProbeTask) else replace(task, format=format)  # type: ignore[type-var]


def unseen_task(steering: Steering, source: Source, format: str | None = None) -> Task:
    """The pairs that some steering was not fitted on. A file is read as the one that it was fitted on was."""
    task, fit = load_task(source), steering.fit
    if not isinstance(source, Task):
        format = format or (
            fit.get("format") if fit.get("task") == task.name and not isinstance(source, Probe) else None
        )
        task = task.reversed() if fit.get("away") and type(task) is Choices and not task.balanced else task
    return steering.unseen(load_task(task, format=format))
