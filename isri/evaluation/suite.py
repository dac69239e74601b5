"""lm-eval's own task definitions, with their data from the hub or a folder, and a seeded sample of their items."""

import copy
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

import datasets
import lm_eval.tasks
import numpy as np
from lm_eval.api.group import AggMetricConfig, Group
from lm_eval.api.task import ConfigurableTask
from lm_eval.tasks import TaskManager
from lm_eval.tasks._yaml_loader import load_yaml

from isri.errors import InputError, described
from isri.progress import notice
from isri.reading import read_records

DEFAULT_TASKS = ("mmlu", "arc_easy", "arc_challenge")
DEFAULT_ITEMS = 500
_ARC, _MMLU = "allenai/ai2_arc", "cais/mmlu"
Rows = list[dict[str, Any]]
_STOCK = Path(lm_eval.tasks.__file__).parent


def _read_split(folder: Path, split: str) -> Rows:
    path = next(folder.glob(f"{split}.jsonl*"), None)
    if path is None:
        raise FileNotFoundError(f"there is no {folder / split}.jsonl")
    return list(read_records(path).values())


class _LocalTask(ConfigurableTask):
    """A stock definition over rows that are already read."""

    def __init__(self, config: dict[str, Any], splits: dict[str, Rows]) -> None:
        tables = {name: datasets.Dataset.from_list(rows) for name, rows in splits.items()}
        self.dataset = datasets.DatasetDict(tables)
        super().__init__(config=copy.deepcopy(config))

    def download(self, *args: Any, **kwargs: Any) -> None:
        pass


def _leaves(name: Any, index: dict[str, Any]) -> dict[str, Any]:
    """The index entries of the tasks behind a task, group or tag, found without loading their data."""
    if not isinstance(name, str) or name not in index:
        return {str(name): None}
    entry = index[name]
    below = entry.tags if entry.kind.name == "TAG" else entry.cfg["task"] if entry.kind.name == "GROUP" else None
    return {name: entry} if below is None else {k: v for each in below for k, v in _leaves(each, index).items()}


def _local(name: Any, data: Path, manager: Any) -> dict[str, Any] | None:
    """Tasks on MMLU or ARC, with nothing changed but where their rows come from. None for any others."""
    leaves, tasks, read = _leaves(name, manager.task_index), {}, cache(_read_split)
    if not all(entry and (entry.cfg or {}).get("dataset_path") in (_ARC, _MMLU) for entry in leaves.values()):
        return None
    whole = Group(name, aggregate_metric_list=[AggMetricConfig("acc")])
    for task, entry in sorted(leaves.items()):
        config = load_yaml(entry.yaml_path, resolve_func=True)
        if (part := config["dataset_name"]) and config["dataset_path"] == _ARC:
            splits = {split: read(data / "ai2_arc" / part, split) for split in ("train", "validation", "test")}
        else:
            splits = {s: [row for row in read(data / "mmlu", s) if row["subject"] == part] for s in ("dev", "test")}
        if splits["test"]:
            tasks[task] = _LocalTask(config, splits)
            whole.add(tasks[task])
    return {"tasks": tasks, "groups": {} if name in tasks else {name: whole}}


@cache
def _manager(everything: bool) -> Any:
    """Indexing all of lm-eval's tasks takes seconds, so the default ones are indexed alone."""
    if everything:
        return TaskManager()
    return TaskManager(include_defaults=False, include_path=[_STOCK / "arc", _STOCK / "mmlu" / "default"])


def is_stock(name: Any) -> bool:
    return isinstance(name, str) and name in _manager(False).task_index


def needs_index(name: Any) -> bool:
    """Whether finding it takes the index of all tasks."""
    return not (is_stock(name) or Path(str(name)).is_file())


def _loaded(task: Any, data: str | Path | None, manager: Any = None) -> dict[str, Any]:
    """The tasks and groups behind the name of a task, group or tag, a task's YAML file, or its content."""
    manager = manager or _manager(needs_index(task))
    if isinstance(task, str) and task not in manager.task_index and not Path(task).is_file():
        raise InputError(f"lm-eval has no task named {task!r}.")
    return (data and _local(task, Path(data), manager)) or manager.load([task])


def load_tasks(name: str, data: str | Path | None = None) -> dict[str, Any]:
    return _loaded(name, data)["tasks"]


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
    groups: dict[str, Any] = field(default_factory=dict)


def load_suite(
    tasks: Sequence[Any] = DEFAULT_TASKS,
    data: str | Path | None = None,
    items: int | None = DEFAULT_ITEMS,
    seed: int = 0,
    manager: Any = None,
) -> list[Benchmark]:
    """Load benchmarks before any long work. One whose data cannot be had is announced at once, and kept as missing."""
    if items is not None and items < 1:
        raise InputError(f"The number of benchmark items must be at least 1, not {items}.")
    suite, given = [], [tasks] if isinstance(tasks, str) else tasks
    for name, task in {t if isinstance(t, str) else str(t.get("group") or t.get("task")): t for t in given}.items():
        try:
            loaded = _loaded(task, data, manager)
            chosen = _stratified(loaded["tasks"], items, seed)
            if not chosen:
                raise FileNotFoundError("it has no items")
            for group, unchosen in product(loaded["groups"].values(), loaded["tasks"].keys() - chosen.keys()):
                if unchosen in group:  # or lm-eval would warn that it has no score
                    group.pop(unchosen)
            suite.append(Benchmark(name, {key: loaded["tasks"][key] for key in chosen}, chosen, "", loaded["groups"]))
        except InputError:
            raise
        except Exception as error:  # a task is anyone's code and templates
            cause = described(error)
            if data is None and isinstance(error, OSError) and is_stock(name):
                cause = "its data could not be downloaded; a local copy can be given with --data"
            notice(f"{name} will not be checked: {cause}")
            suite.append(Benchmark(name, {}, {}, cause))
    return suite
