"""Timing and reporting shared by the benchmarks. Each runs its peer in the same process, at the same dtype."""

import argparse
import sys
import time
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from transformers import AutoModelForCausalLM

import isri
from isri.files import DATA

T = TypeVar("T")
PRETRAINED = "HuggingFaceTB/SmolLM2-135M"
INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"
PLANTED = str(DATA / "demo")


def parser(description: str | None) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(description=description)
    options.add_argument("--dtype", help="by default bfloat16 where the hardware is fast at it")
    options.add_argument("--device")
    return options


def timed(work: Callable[[], T]) -> tuple[T, float]:
    start = time.perf_counter()
    result = work()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return result, time.perf_counter() - start


def plain_copy(model: isri.Model, attention: str = "sdpa") -> Any:
    """An ordinary `transformers` model with the same weights, for a peer to use."""
    weights = model.weights
    config = type(weights.config).from_dict(weights.config.to_dict())
    copy = AutoModelForCausalLM.from_config(config, dtype=weights.dtype, attn_implementation=attention)
    copy.load_state_dict(weights.plain.state_dict())
    # `generate` unembeds a strided slice of the last position, which is many times slower than a copy of it.
    copy.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: inputs[0].contiguous())
    return copy.to(weights.device).eval().requires_grad_(False)


class Targets:
    """Prints each speed ratio beside its target, and exits with status 1 if one is missed."""

    def __init__(self) -> None:
        self.missed = False

    def report(self, work: str, ours: float, peer: str, theirs: float, target: float, note: str = "") -> None:
        met = theirs / ours >= target
        self.missed |= not met
        ratio = f"{theirs / ours:.2f}x ({'meets' if met else 'MISSES'} {target:g}x)"
        print(f"{work}: isri {ours:.2f} s, {peer} {theirs:.2f} s, {ratio}. {note}", flush=True)

    def exit(self) -> None:
        sys.exit(int(self.missed))
