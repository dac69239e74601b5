"""The whole-residual sweep over every layer, beside a TransformerLens hook loop and nnsight."""

from collections.abc import Callable
from typing import Any

import nnsight
import numpy as np
import torch
from common import PLANTED, PRETRAINED, Targets, parser, plain_copy, timed
from peers import PaddedProbe
from torch import Tensor
from transformer_lens.model_bridge.sources import build_bridge_from_module

import isri

Sweeper = Callable[[dict[str, Any]], list[Tensor]]  # a batch's logits under the patch at each layer


def with_transformer_lens(pair: isri.Pair) -> Sweeper:
    models = (plain_copy(model, "eager") for model in (pair.pretrained, pair.finetuned))
    donor, recipient = (build_bridge_from_module(m, type(m).__name__, hf_config=m.config) for m in models)
    names = [f"blocks.{layer}.hook_resid_post" for layer in range(pair.finetuned.layers)]

    def sweep(batch: dict[str, Any]) -> list[Tensor]:
        _, cache = donor.run_with_cache(**batch, names_filter=names, use_cache=False)
        hooks = [(name, lambda _, hook, name=name: cache[name]) for name in names]
        return [recipient.run_with_hooks(**batch, fwd_hooks=[hook], use_cache=False) for hook in hooks]

    return sweep


def with_nnsight(pair: isri.Pair) -> Sweeper:
    donor, recipient = (nnsight.NNsight(plain_copy(model)) for model in (pair.pretrained, pair.finetuned))

    def sweep(batch: dict[str, Any]) -> list[Tensor]:
        options = {key: batch[key] for key in ("attention_mask", "logits_to_keep")} | {"use_cache": False}
        states, results = [], []
        with donor.trace(batch["input"], **options):
            for block in donor.model.layers:
                states.append(block.output)
        for block, state in zip(recipient.model.layers, states, strict=True):
            with recipient.trace(batch["input"], **options):
                block.output = state
                results.append(recipient.lm_head.output)
        return results

    return sweep


@torch.no_grad()
def deltas(sweep: Sweeper, padded: PaddedProbe) -> list[float]:
    by_batch = [[padded.ratings(logits) for logits in sweep(batch)] for batch in padded.batches]
    return [padded.delta(list(ratings)) for ratings in zip(*by_batch, strict=True)]


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--probe", default="knobe", help="a 0-10 probe in plain format")
    args = options.parse_args()
    pair = isri.Pair.load(PRETRAINED, PLANTED, dtype=args.dtype, device=args.device)
    probe, targets = isri.Probe.load(args.probe).sample(40), Targets()
    isri.scan(pair, probe.sample(1))
    scan, ours = timed(lambda: isri.scan(pair, probe))
    padded = PaddedProbe(pair.finetuned, probe)
    for name, build in (("TransformerLens", with_transformer_lens), ("nnsight", with_nnsight)):
        sweep = build(pair)
        with torch.no_grad():
            sweep(PaddedProbe(pair.finetuned, probe.sample(1)).batches[0])
        found, theirs = timed(lambda sweep=sweep: deltas(sweep, padded))
        note = f"Largest difference in Δ: {np.abs(scan.sweep['delta'] - found).max():.3f}"
        targets.report(f"Sweep, {len(probe.rows)} items x {len(found)} layers", ours, name, theirs, 3, note)
    targets.exit()


if __name__ == "__main__":
    main()
