"""Timing and reporting shared by the benchmarks. Each runs its peer in the same process, at the same dtype."""

import argparse
import multiprocessing
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

import isri
from isri.engine.anatomy import dense

PRETRAINED = "HuggingFaceTB/SmolLM2-135M"
INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"
PLANTED = str(isri.DEMO)
LARGE = "HuggingFaceTB/SmolLM2-1.7B", "HuggingFaceTB/SmolLM2-1.7B-Instruct"
ROUNDS = 3


def parser(description: str | None) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(description=description)
    options.add_argument("--dtype", help="by default bfloat16 where the hardware is fast at it")
    options.add_argument("--device")
    return options


def timed[T](work: Callable[[], T]) -> tuple[T, float]:
    start = time.perf_counter()
    result = work()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return result, time.perf_counter() - start


def in_turns(*works: Callable[[int], Any], rounds: int = ROUNDS) -> tuple[list[list[Any]], NDArray[np.float64]]:
    """Results and seconds, by work and round. Each is given the round's number. Drift in the machine hits all alike."""
    runs = list(zip(*([timed(partial(work, turn)) for work in works] for turn in range(rounds)), strict=True))
    return [[result for result, _ in own] for own in runs], np.array([[seconds for _, seconds in own] for own in runs])


def _with_peak[T](work: Callable[..., T], *arguments: Any) -> tuple[T, int]:
    result, unit = work(*arguments), 1 if sys.platform == "darwin" else 1024
    return result, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def apart[T](work: Callable[..., T], *arguments: Any) -> tuple[T, int]:
    """The result of work in a new process, and the most bytes that it had resident, mapped files included."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(_with_peak, work, *arguments).result()


def plain_copy(model: isri.Model, attention: str = "sdpa") -> Any:
    """An ordinary `transformers` model with the same weights, for a peer to use."""
    copy = dense(model.weights.plain)
    copy.set_attn_implementation(attention)
    # `generate` unembeds a strided slice of the last position, which is many times slower than a copy of it.
    copy.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: inputs[0].contiguous())
    return copy


def _listed(values: ArrayLike) -> str:
    return ", ".join(f"{value:.2f}" for value in np.atleast_1d(values))


class Targets:
    """Prints each figure beside its target, and exits with status 1 if one is missed. Of rounds, the median counts."""

    def __init__(self) -> None:
        self.missed = False

    def report(self, work: str, ours: ArrayLike, peer: str, theirs: ArrayLike, target: float, note: str = "") -> None:
        what = f"{work}: isri {_listed(ours)} s, {peer} {_listed(theirs)} s, ratio"
        self.limit(what, np.divide(theirs, ours), target, note, at_least=True)

    def limit(self, what: str, values: ArrayLike, bound: float, note: str, at_least: bool = False) -> None:
        value = float(np.median(np.asarray(values)))
        met = value >= bound if at_least else value <= bound
        self.missed |= not met
        rounds = f", the median of {_listed(values)}" if np.size(values) > 1 else ""
        print(f"{what}: {value:.2f}{rounds} ({'meets' if met else 'MISSES'} {bound:g}). {note}", flush=True)

    def exit(self) -> None:
        sys.exit(int(self.missed))
