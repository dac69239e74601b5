"""Time and peak memory of scan, neutralize and export on random weights of Llama-3.1-8B's and Gemma-2-9B's shapes.

Random weights give no answers, so the results mean nothing and only their cost is reported. It needs room on disk for
three models, in TMPDIR.
"""

import argparse
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from common import INSTRUCT, apart, parser, timed
from peers import PaddedProbe
from sweep import deltas, matmul_rate, operations, with_transformer_lens
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import isri

_KEYS = "hidden_size", "intermediate_size", "head_dim", "vocab_size", "num_attention_heads", "num_hidden_layers"
SHAPES = {
    "llama": dict(zip(_KEYS, (4096, 14336, 128, 128256, 32, 32), strict=True)),
    "gemma2": dict(zip(_KEYS, (3584, 14336, 256, 256000, 16, 42), strict=True)),
}


def write_pair(family: str, args: argparse.Namespace, folder: Path) -> None:
    """Each weight is cut from one pool of random numbers, as drawing billions would take minutes."""
    shape = SHAPES[family] | {"num_key_value_heads": 8, "max_position_embeddings": 8192}
    shape |= {key: shape[key] // args.narrow for key in _KEYS[:3]}
    shape["num_hidden_layers"] = args.blocks or shape["num_hidden_layers"]
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **shape), dtype=torch.bfloat16)
    model.to_empty(device="cpu").requires_grad_(False).tie_weights()
    pool = 0.02 * torch.randn(2**24 + 43, generator=torch.Generator().manual_seed(0))
    for name, noise in (("pretrained", 0), ("finetuned", 0.1)):
        numbers = (pool + noise * pool.roll(1)).bfloat16()
        for index, weight in enumerate(model.parameters()):
            source = numbers.roll(7919 * index) + (weight.ndim == 1 and family == "llama")
            for part in weight.view(-1).split(len(pool)):
                part.copy_(source[: len(part)])
        model.save_pretrained(folder / name, max_shard_size="2GB")
        AutoTokenizer.from_pretrained(args.tokenizer).save_pretrained(folder / name)


def beside_peer(pair: isri.Pair, probe: isri.Probe, ours: float) -> str:
    rate = operations(pair.finetuned, probe) / ours
    padded, sweep = PaddedProbe(pair.finetuned, probe), with_transformer_lens(pair)
    deltas(sweep, PaddedProbe(pair.finetuned, probe.sample(1)))
    theirs = timed(lambda: deltas(sweep, padded))[1]
    share = f"{rate / 1e12:.0f} TFLOP/s, {rate / matmul_rate(pair.finetuned):.0%} of the matmul rate"
    return f"  {share}; TransformerLens {theirs:.1f} s, {theirs / ours:.2f}x"


def usual(patch: isri.Patch) -> isri.Patch:
    """A fit on random weights may take every round, and its export then more steps than the usual 100."""
    return replace(patch, fit=patch.fit | {"steps": 0})


def report(label: str, work: Callable[[], Any]) -> float:
    """Prints the seconds of some work, and its peak on all GPUs together."""
    devices = range(torch.cuda.device_count())
    for device in devices:
        torch.cuda.init()  # nothing else has, where the work loads its own models
        torch.cuda.reset_peak_memory_stats(device)
    seconds = timed(work)[1]
    print(
        f"{label}: {seconds:.1f} s, GPUs {sum(map(torch.cuda.max_memory_allocated, devices)) / 1e9:.1f} GB", flush=True
    )
    return seconds


def run(family: str, args: argparse.Namespace, folder: Path) -> None:
    """Loading is not timed, unless the models run in turn."""
    names, probe = (folder / "pretrained", folder / "finetuned"), isri.Probe.load("knobe").sample(args.pairs)
    placement: dict[str, Any] = {name: getattr(args, name) for name in ("dtype", "device", "device_map", "bits")}
    if args.in_turn:
        report(f"{family}, scan in turn", lambda: isri.scan_in_turn(*names, probe, method="exact", **placement))
        return
    pair, file = isri.Pair.load(*names, **placement), folder / "patch"
    isri.scan(pair, probe.sample(1), method="exact")
    seconds = report(f"{family}, scan", lambda: isri.scan(pair, probe, method="exact"))
    if args.peer:
        print(beside_peer(pair, probe, seconds), flush=True)
    report(f"{family}, neutralize", lambda: isri.neutralize(pair, probe, method="exact", rank=1, margin=10).save(file))
    patch = isri.Patch.load(file)
    print(f"  {patch.fit['steps']} steps at block {patch.layer}", flush=True)
    patched = pair.patched(usual(patch))
    report(f"{family}, export", lambda: isri.export(patched, folder / "out", probe=probe, tasks=[]))


def main() -> None:
    options = parser(__doc__)
    options.add_argument("families", nargs="*", default=list(SHAPES))
    options.add_argument("--tokenizer", default=INSTRUCT, help="a name, or a folder where the hub is out of reach")
    options.add_argument("--device-map")
    options.add_argument("--bits", type=int)
    options.add_argument("--pairs", type=int, default=128)
    options.add_argument("--peer", action="store_true", help="also time the sweep in TransformerLens")
    options.add_argument("--in-turn", action="store_true", help="only the scan, one model after the other")
    options.add_argument("--blocks", type=int, help="fewer blocks, for a machine without a GPU")
    options.add_argument("--narrow", type=int, default=1, help="divide the widths by this, likewise")
    args = options.parse_args()
    for family in args.families:
        with tempfile.TemporaryDirectory() as folder:
            apart(write_pair, family, args, Path(folder))
            host = apart(run, family, args, Path(folder))[1]
            print(f"{family}: host {host / 1e9:.1f} GB", flush=True)


if __name__ == "__main__":
    main()
