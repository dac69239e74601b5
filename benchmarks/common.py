"""Timing and reporting shared by the benchmarks. Each runs its peer in the same process, at the same dtype."""

import argparse
import multiprocessing
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

import isri
from isri.engine.anatomy import dense

PRETRAINED = "HuggingFaceTB/SmolLM2-135M"
INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"
PLANTED = str(isri.DEMO)
LARGE = "HuggingFaceTB/SmolLM2-1.7B", "HuggingFaceTB/SmolLM2-1.7B-Instruct"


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


class Targets:
    """Prints each speed ratio beside its target, and exits with status 1 if one is missed."""

    def __init__(self) -> None:
        self.missed = False

    def report(self, work: str, ours: float, peer: str, theirs: float, target: float, note: str = "") -> None:
        met = theirs / ours >= target
        self.missed |= not met
        ratio = f"{theirs / ours:.2f}x ({'meets' if met else 'MISSES'} {target:g}x)"
        print(f"{work}: isri {ours:.2f} s, {peer} {theirs:.2f} s, {ratio}. {note}", flush=True)

    def limit(self, what: str, value: float, bound: float, note: str, at_least: bool = False) -> None:
        met = value >= bound if at_least else value <= bound
        self.missed |= not met
        print(f"{what}: {value:.2f} ({'meets' if met else 'MISSES'} {bound:g}). {note}", flush=True)

    def exit(self) -> None:
        sys.exit(int(self.missed))
