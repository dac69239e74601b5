"""lm-eval's own command line, read by its own parser and answered by isri's models."""

from __future__ import annotations

import argparse
import logging
import random
import re
import sys
from collections import ChainMap, defaultdict
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import asdict
from itertools import chain
from pathlib import Path
from pprint import pformat
from typing import Any, NoReturn

import numpy as np
from lm_eval._cli.run import Run
from lm_eval.config.evaluate_config import EvaluatorConfig
from lm_eval.loggers import EvaluationTracker

from isri.engine.journal import versions
from isri.errors import InputError
from isri.evaluation.asking import Asking
from isri.evaluation.suite import DEFAULT_TASKS, Benchmark, is_stock, load_suite
from isri.files import output_folder
from isri.progress import notice

_REPORTING = "isri sends results nowhere; give isri.LM to lm-eval in Python for that"
_REFUSED = dict.fromkeys(("wandb_args", "wandb_config_args", "trackio_args", "hf_hub_log_args"), _REPORTING) | {
    "cache_requests": "that cache is a pickle",
    "check_integrity": "it runs lm-eval's own test suite",
}
_PASSED = "write_out", "system_instruction", "apply_chat_template", "confirm_run_unsafe_code"
_MODEL_ARGS = "pretrained", "peft", "dtype", "load_in_4bit", "load_in_8bit", "parallelize", "trust_remote_code"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message[0].upper()}{message[1:]}. `lm-eval run --help` lists lm-eval's flags.")


def _parsed(words: Sequence[str]) -> argparse.Namespace:
    Run(commands := _Parser().add_subparsers(parser_class=_Parser))
    (parser := commands.choices["run"]).add_argument("models", nargs="*")
    # Like isri's own options, a flag may be written with hyphens.
    spelled = (re.sub(r"(?<=^--)[\w-]+", lambda name: name[0].replace("-", "_"), word) for word in words)
    return parser.parse_intermixed_args(list(spelled))


class Flags:
    def __init__(self, words: Sequence[str]) -> None:
        given = _parsed(words)
        self.models: list[str] = vars(given).pop("models")
        given.tasks = given.tasks or (None if given.config else list(DEFAULT_TASKS))
        logging.getLogger("lm_eval").setLevel(given.verbosity or logging.ERROR)
        try:
            with redirect_stdout(sys.stderr):
                self.config = config = EvaluatorConfig.from_cli(given)
        except (ValueError, TypeError, OSError) as error:
            raise InputError(str(error)) from error
        for name in (name for name in _REFUSED if getattr(config, name)):
            raise InputError(f"--{name} is not supported: {_REFUSED[name]}.")
        if config.model not in ("hf", "hf-auto", "huggingface", "isri"):
            raise InputError(f"isri takes the place of --model hf, and cannot be {config.model}.")
        if unknown := sorted(config.model_args.keys() - {*_MODEL_ARGS}):
            raise InputError(f"--model_args takes {', '.join(_MODEL_ARGS)}, not {', '.join(unknown)}.")
        if not (config.limit is None or config.limit > 0) or (config.num_fewshot or 0) < 0:
            raise InputError("--limit must be above 0, and --num_fewshot at least 0.")
        if config.output_path:
            output_folder(path.parent if (path := Path(config.output_path)).suffix == ".json" else path)
        named = config.model_args.get("peft") or config.model_args.get("pretrained")
        self.models += [str(named)] if named else []
        self._seeds = config.seed or [None] * 4  # of Python, NumPy, PyTorch and the examples
        self._kept: defaultdict[str, list[dict[str, Any]]] = defaultdict(list)

    @property
    def placement(self) -> dict[str, Any]:
        """What --model_args says of how models load."""
        given = self.config.model_args
        bits = next((bits for bits in (4, 8) if given.get(f"load_in_{bits}bit")), None)
        dtype = None if given.get("dtype") == "auto" else given.get("dtype")
        return {"dtype": dtype, "bits": bits, "device_map": "auto" if given.get("parallelize") else None}

    @property
    def _samples(self) -> dict[str, list[int]] | None:
        """In order, or lm-eval would log each item under another's number."""
        return {name: sorted(set(numbers)) for name, numbers in (self.config.samples or {}).items()} or None

    @property
    def chooses_items(self) -> bool:
        return bool(self.config.limit or self.config.samples)

    def suite(self, data: Path | None, items: int | None) -> list[Benchmark]:
        config, manager = self.config, None
        random.seed(self._seeds[0])  # some tasks shuffle their choices as they load
        np.random.seed(self._seeds[1])
        stock = not isinstance(config.tasks, str) and all(map(is_stock, config.tasks))
        if config.include_path or not stock:
            try:
                manager = config.process_tasks()
            except ValueError as error:
                raise InputError(f"{error}. Models go before --tasks, and `lm-eval ls tasks` lists them.") from error
        suite = load_suite(config.tasks, data, items, self._seeds[0] or 0, manager)
        if not isinstance(chosen := config.samples or {}, dict):
            raise InputError("--samples is a JSON object of each task's item numbers, or a file that holds one.")
        sizes = {name: len(task.eval_docs) for benchmark in suite for name, task in benchmark.tasks.items()}
        for name, numbers in chosen.items():
            if not (numbers and isinstance(numbers, list) and all(n in range(sizes.get(name, 0)) for n in numbers)):
                raise InputError(f"--samples: {name} has {sizes.get(name, 0)} items here, numbered from 0.")
        return suite

    def asking(self, truncate: bool) -> Asking:
        config, options = self.config, {name: getattr(self.config, name) for name in _PASSED}
        options["fewshot_as_multiturn"] = bool(config.fewshot_as_multiturn)
        options |= {"bootstrap_iters": 100_000} if config.output_path else {}  # for the standard errors in its files
        options |= {"limit": config.limit, "samples": self._samples} if self.chooses_items else {}
        given = config.gen_kwargs, config.predict_only, config.use_cache, options, self._kept
        return Asking(config.num_fewshot, truncate, self._seeds[0] or 0, self._seeds[3], *given)

    def save(self) -> None:
        """Write lm-eval's own files for each model, under --output_path."""
        config = self.config
        for label, parts in self._kept.items() if config.output_path or config.show_config else ():
            results = {key: dict(ChainMap(*(part.get(key, {}) for part in parts[::-1]))) for key in chain(*parts)}
            samples, tracker = results.pop("samples"), EvaluationTracker(output_path=config.output_path)
            prompting = config.system_instruction, None, bool(config.fewshot_as_multiturn)
            tracker.general_config_tracker.log_experiment_args("isri", {"pretrained": label}, *prompting)
            results["config"] = asdict(config) | {
                "model": "isri",
                "device": None,
                "models": self.models,
                "versions": versions(),
            }
            tracker.save_results_aggregated(results, samples if config.log_samples else None)
            for task, rows in samples.items() if config.log_samples else ():
                tracker.save_results_samples(task, rows)
            if config.show_config:
                notice(pformat(results["configs"]))
