"""lm-eval's own task definitions, with their data from the hub or a folder, and a seeded sample of their items."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import datasets
import lm_eval.tasks
import numpy as np
import pandas as pd
from lm_eval.api.task import ConfigurableTask
from lm_eval.tasks import TaskManager
from yaml import YAMLError

from isri.errors import InputError
from isri.progress import notice

DEFAULT_TASKS = ("mmlu", "arc_easy", "arc_challenge")
DEFAULT_ITEMS = 500
_ARC = {"arc_easy": "ARC-Easy", "arc_challenge": "ARC-Challenge"}
_STOCK = Path(lm_eval.tasks.__file__).parent


def _read_split(folder: Path, split: str) -> pd.DataFrame:
    path = next(folder.glob(f"{split}.jsonl*"), None)
    if path is None:
        raise FileNotFoundError(f"there is no {folder / split}.jsonl")
    return pd.read_json(path, lines=True, dtype=False, encoding="utf-8-sig")


class _LocalTask(ConfigurableTask):
    """A stock definition over rows that are already read."""

    def __init__(self, config: dict[str, Any], splits: dict[str, pd.DataFrame]) -> None:
        tables = {name: datasets.Dataset.from_list(rows.to_dict("records")) for name, rows in splits.items()}
        self.dataset = datasets.DatasetDict(tables)
        super().__init__(config=copy.deepcopy(config))

    def download(self, *args: Any, **kwargs: Any) -> None:
        pass


def _local_tasks(name: str, data: Path) -> dict[str, Any]:
    """The stock definitions behind a name, with nothing changed but where their rows come from."""
    if name in _ARC:
        folder = data / "ai2_arc" / _ARC[name]
        tasks = {name: {split: _read_split(folder, split) for split in ("train", "validation", "test")}}
    else:
        tasks = defaultdict(dict)
        for split in ("dev", "test"):
            for subject, rows in _read_split(data / "mmlu", split).groupby("subject"):
                if name in ("mmlu", f"mmlu_{subject}"):
                    tasks[f"mmlu_{subject}"][split] = rows
    return {task: _LocalTask(_manager(False).task_index[task].cfg, splits) for task, splits in tasks.items()}


@cache
def _manager(everything: bool) -> Any:
    """Indexing all of lm-eval's tasks takes seconds, so the default ones are indexed alone."""
    if everything:
        return TaskManager()
    return TaskManager(include_defaults=False, include_path=[_STOCK / "arc", _STOCK / "mmlu" / "default"])


def load_tasks(name: str, data: str | Path | None = None) -> dict[str, Any]:
    """The lm-eval tasks behind a task, group or tag name, or a task's YAML file."""
    manager = _manager(False)
    if data is not None and (
        name == "mmlu" or name in _ARC or (name.startswith("mmlu_") and name in manager.all_subtasks)
    ):
        return _local_tasks(name, Path(data))
    if name not in manager.task_index and not Path(name).is_file():
        manager = _manager(True)
        if name not in manager.task_index:
            raise InputError(f"lm-eval has no task named {name!r}.")
    return manager.load([name])["tasks"]


def _stratified(tasks: dict[str, Any], items: int | None, seed: int) -> dict[str, list[int]]:
    """Items drawn at random within each task, in proportion to its size."""
    rng = np.random.default_rng(seed)
    pool = [(name, int(index)) for name in sorted(tasks) for index in rng.permutation(len(tasks[name].eval_docs))]
    count = min(items or len(pool), len(pool))
    chosen = defaultdict(list)
    for place in range(count):
        name, index = pool[(2 * place + 1) * len(pool) // (2 * count)]
        chosen[name].append(index)
    return {name: sorted(indices) for name, indices in chosen.items()}


@dataclass(frozen=True)
class Benchmark:
    """One reported figure's tasks and items, or why they could not be had."""

    name: str
    tasks: dict[str, Any]
    items: dict[str, list[int]]
    missing: str = ""


def load_suite(
    tasks: Sequence[str] = DEFAULT_TASKS,
    data: str | Path | None = None,
    items: int | None = DEFAULT_ITEMS,
    seed: int = 0,
) -> list[Benchmark]:
    """Load benchmarks before any long work. One whose data cannot be had is announced at once, and kept as missing."""
    if items is not None and items < 1:
        raise InputError(f"The number of benchmark items must be at least 1, not {items}.")
    suite = []
    for name in dict.fromkeys([tasks] if isinstance(tasks, str) else tasks):
        try:
            loaded = load_tasks(name, data)
            chosen = _stratified(loaded, items, seed)
            if not chosen:
                raise FileNotFoundError("it has no items")
            suite.append(Benchmark(name, {task: loaded[task] for task in chosen}, chosen))
        except InputError:
            raise
        except (OSError, ValueError, KeyError, ImportError, YAMLError) as error:
            cause = f"{type(error).__name__}: {str(error).strip().splitlines()[0]}"
            if data is None and isinstance(error, OSError):
                cause = "its data could not be downloaded; a local copy can be given with --data"
            notice(f"{name} will not be checked: {cause}")
            suite.append(Benchmark(name, {}, {}, cause))
    return suite
