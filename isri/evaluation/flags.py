"""lm-eval's own command line, read by its own parser and answered by isri's models."""

import argparse
import logging
import math
import re
import secrets
import sys
from collections import ChainMap, defaultdict
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import asdict
from itertools import chain
from pathlib import Path
from pprint import pformat
from time import perf_counter
from typing import Any, NoReturn

from lm_eval._cli.run import Run
from lm_eval.config.evaluate_config import EvaluatorConfig
from lm_eval.loggers import EvaluationTracker

from isri.engine.journal import versions
from isri.engine.loading import Source
from isri.errors import InputError, described
from isri.evaluation.asking import Asking, seeded
from isri.evaluation.suite import DEFAULT_TASKS, Benchmark, load_suite, needs_index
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


def _check(config: Any) -> None:
    if refused := next((name for name in _REFUSED if getattr(config, name)), None):
        raise InputError(f"--{refused} is not supported: {_REFUSED[refused]}.")
    if config.model not in ("hf", "hf-auto", "huggingface", "isri"):
        raise InputError(f"isri takes the place of --model hf, and cannot be {config.model}.")
    if unknown := sorted(config.model_args.keys() - {*_MODEL_ARGS}):
        raise InputError(f"--model_args takes {', '.join(_MODEL_ARGS)}, not {', '.join(unknown)}.")
    if not (config.limit is None or 0 < config.limit < math.inf):
        raise InputError(f"--limit must be above 0, not {config.limit}.")
    if any((number or 0) < 0 for number in (config.num_fewshot, *(config.seed or ()))):
        raise InputError("--num_fewshot and --seed cannot be negative.")
    if config.include_path and not Path(config.include_path).is_dir():
        raise InputError(f"--include_path: there is no folder {config.include_path}.")
    if not isinstance(config.samples or {}, dict):
        raise InputError("--samples is a JSON object of each task's item numbers, or a file that holds one.")


def _named(model_args: dict[str, Any]) -> list[str]:
    """The model of --model_args, if any."""
    base, adapter = (str(model_args.get(key) or "") for key in ("pretrained", "peft"))
    if base and adapter and not Source.find(adapter).builds_on(Source.find(base)):
        raise InputError(f"isri runs an adapter on the base that it names, and that of {adapter} is not {base}.")
    return [adapter or base] if adapter or base else []


class Flags:
    def __init__(self, words: Sequence[str]) -> None:
        try:
            given = _parsed(words)
            models, given.tasks = vars(given).pop("models"), given.tasks or (None if given.config else [*DEFAULT_TASKS])
            logging.getLogger("lm_eval").setLevel(given.verbosity or logging.ERROR)
            with redirect_stdout(sys.stderr):
                self.config = config = EvaluatorConfig.from_cli(given)
            # lm-eval's default is cuda:0, and isri's is whatever there is.
            config.device = EvaluatorConfig.load_yaml_config(given.config).get("device") if given.config else None
        except (ValueError, TypeError, OSError, argparse.ArgumentTypeError) as error:
            raise InputError(str(error)) from error
        config.tasks = config.tasks.split(",") if isinstance(config.tasks, str) else config.tasks
        _check(config)
        if config.output_path:
            output_folder(self._folder)
        self.models: list[str] = models + _named(config.model_args)
        config.seed = [secrets.randbits(32) if seed is None else seed for seed in config.seed or [None] * 4]
        self._kept: defaultdict[str, list[dict[str, Any]]] = defaultdict(list)
        self._start = perf_counter()

    @property
    def _folder(self) -> Path:
        return path.parent if (path := Path(self.config.output_path)).suffix == ".json" else path

    @property
    def placement(self) -> dict[str, Any]:
        """What they say of how models load."""
        given = self.config.model_args
        return {
            "dtype": None if given.get("dtype") == "auto" else given.get("dtype"),
            "device": self.config.device,
            "device_map": "auto" if given.get("parallelize") else None,
            "bits": next((bits for bits in (4, 8) if given.get(f"load_in_{bits}bit")), None),
        }

    @property
    def chooses_items(self) -> bool:
        return bool(self.config.limit or self.config.samples)

    def suite(self, data: Path | None, items: int | None) -> list[Benchmark]:
        config, manager = self.config, None
        if config.include_path or config.metadata != config.model_args or any(map(needs_index, config.tasks)):
            try:
                manager = config.process_tasks()
            except Exception as error:  # a task is anyone's code
                hint = "Models go before --tasks, and `lm-eval ls tasks` lists the tasks."
                raise InputError(f"Cannot load the tasks. {described(error)}. {hint}") from error
        with seeded(*config.seed[:2]):  # some tasks shuffle their choices as they load
            suite = load_suite(config.tasks, data, items, config.seed[0], manager)
        sizes = {name: len(task.eval_docs) for benchmark in suite for name, task in benchmark.tasks.items()}
        for name, numbers in (config.samples or {}).items():
            if not (numbers and isinstance(numbers, list) and all(n in range(sizes.get(name, 0)) for n in numbers)):
                raise InputError(f"--samples: {name} has {sizes.get(name, 0)} items here, numbered from 0.")
        return suite

    def asking(self, truncate: bool) -> Asking:
        config, options = self.config, {name: getattr(self.config, name) for name in _PASSED}
        options["fewshot_as_multiturn"] = bool(config.fewshot_as_multiturn)
        if config.output_path:  # for the standard errors in its files
            options["bootstrap_iters"] = 100_000
        if self.chooses_items:  # in order, or lm-eval would log each item under another's number
            samples = {name: sorted(set(numbers)) for name, numbers in (config.samples or {}).items()}
            options |= {"limit": config.limit, "samples": samples or None}
        own = {name: getattr(config, name) for name in ("num_fewshot", "gen_kwargs", "predict_only", "use_cache")}
        seeds = {"seed": config.seed[2], "fewshot_seed": config.seed[3]}
        return Asking(**own, **seeds, truncate=truncate, options=options, kept=self._kept)

    def save(self) -> None:
        """Write lm-eval's own files for each model, under --output_path."""
        config = self.config
        for label, parts in self._kept.items():
            results = {key: dict(ChainMap(*(part.get(key, {}) for part in parts[::-1]))) for key in chain(*parts)}
            results["config"] = asdict(config) | {"model": "isri", "models": self.models, "versions": versions()}
            if config.show_config:
                notice(pformat(results["configs"]))
            if config.output_path:
                self._write(label, results)

    def _write(self, label: str, results: dict[str, Any]) -> None:
        config, tracker = self.config, EvaluationTracker(output_path=self.config.output_path)
        samples, template = results.pop("samples"), results.pop("chat")["template"]
        prompting = config.system_instruction, template if config.apply_chat_template else None
        about = tracker.general_config_tracker
        about.log_experiment_args("isri", {"pretrained": label}, *prompting, bool(config.fewshot_as_multiturn))
        about.start_time = self._start
        tracker.save_results_aggregated(results, samples if config.log_samples else None)
        if not any(self._folder.rglob(f"*{getattr(tracker, 'date_id', None)}.json")):  # lm-eval only logs a failure
            raise InputError(f"Cannot write the results of {label} in {self._folder}.")
        for task, rows in samples.items() if config.log_samples else ():
            tracker.save_results_samples(task, rows)
