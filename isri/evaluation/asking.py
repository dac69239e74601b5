"""How a benchmark is put to a model: as by lm-eval's `simple_evaluate`, on tasks that are already loaded."""

import random
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import lm_eval
import numpy as np
from lm_eval.api.model import CachingLM

from isri.errors import InputError
from isri.evaluation.suite import Benchmark


@contextmanager
def seeded(python: int, numpy: int) -> Iterator[None]:
    """The global generators, which tasks draw from, seeded for a while."""
    before = random.getstate(), np.random.get_state()
    random.seed(python)
    np.random.seed(numpy % 2**32)
    try:
        yield
    finally:
        random.setstate(before[0])
        np.random.set_state(before[1])


@dataclass(frozen=True)
class Asking:
    """The names are lm-eval's own."""

    num_fewshot: int | None = None
    truncate: bool = False  # whether a request longer than the context is cut from the left, rather than refused
    seed: int = 0  # of sampled answers
    fewshot_seed: int = 1234
    gen_kwargs: dict[str, Any] | None = None
    predict_only: bool = False
    use_cache: str | None = None
    options: dict[str, Any] = field(default_factory=dict)  # of `lm_eval.evaluate`
    kept: defaultdict[str, list[dict[str, Any]]] | None = None  # given, each model's results are added to it

    def _prepare(self, name: str, task: Any) -> None:
        if getattr(task, "MULTIMODAL", False):
            raise InputError(f"{name} has images or sound, and isri's models read only text.")
        if getattr(task, "UNSAFE_CODE", False) and not self.options.get("confirm_run_unsafe_code"):
            raise InputError(f"{name} runs the code that the model writes; that needs --confirm_run_unsafe_code.")
        own = task.get_config("num_fewshot")  # a task that says 0 must not be given examples
        shots = (own or 0) if self.num_fewshot is None or own == 0 else self.num_fewshot
        own_items = task.config.fewshot_split is not None and task.config.fewshot_split == task.config.test_split
        if shots and shots > (most := len(task.fewshot_docs() or ()) - own_items):  # an item is no example of its own
            raise InputError(f"{name} has only {most} examples to show, not {shots}.")
        task.set_config("num_fewshot", shots)
        task.set_fewshot_seed(self.fewshot_seed)  # anew, so that every model is given the same examples
        if self.gen_kwargs and task.OUTPUT_TYPE == "generate_until":
            task.set_config("generation_kwargs", self.gen_kwargs, update=True)
        if self.predict_only:
            task.override_metric("bypass")

    def results(self, label: str, lm: Any, benchmark: Benchmark) -> dict[str, Any]:
        """lm-eval's, with its samples."""
        for name, task in benchmark.tasks.items():
            self._prepare(name, task)
        asked = CachingLM(lm, f"{self.use_cache}_rank0.db") if self.use_cache else lm
        # lm-eval looks each item up in the list of those chosen, which for all of a large task takes seconds.
        some = {
            name: items for name, items in benchmark.items.items() if len(items) < len(benchmark.tasks[name].eval_docs)
        }
        options = {"bootstrap_iters": 0, "samples": some or None} | self.options
        # A prompt that is drawn by chance has to be the same for all models.
        with seeded(self.fewshot_seed, self.fewshot_seed):
            found = lm_eval.evaluate(asked, {"tasks": benchmark.tasks, "groups": benchmark.groups}, **options)
        if self.kept is not None:
            self.kept[label].append(found | {"sampled": some, "chat": {"template": lm.tokenizer.chat_template}})
        return found
