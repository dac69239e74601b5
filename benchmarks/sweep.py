"""The whole-residual sweep over every layer, beside a TransformerLens hook loop and nnsight."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from common import LARGE, PLANTED, PRETRAINED, ROUNDS, Targets, in_turns, parser, plain_copy, timed
from peers import PaddedProbe
from torch import Tensor
from transformer_lens.model_bridge.sources import build_bridge_from_module

import isri
from isri.engine.packing import packs
from isri.engine.room import parameter_counts
from isri.engine.scoring import Reads
from isri.probing.ratings import Answers, requests_of

Sweeper = Callable[..., list[Tensor]]  # a batch's logits under the patch at each layer, or at those of a slice


def with_transformer_lens(pair: isri.Pair) -> Sweeper:
    models = (plain_copy(model, "eager") for model in (pair.pretrained, pair.finetuned))
    donor, recipient = (build_bridge_from_module(m, type(m).__name__, hf_config=m.config) for m in models)
    names = [f"blocks.{layer}.hook_resid_post" for layer in range(pair.finetuned.layers)]

    def sweep(batch: dict[str, Any], layers: slice = slice(None)) -> list[Tensor]:
        _, cache = donor.run_with_cache(**batch, names_filter=names[layers], use_cache=False)
        hooks = [(name, lambda _, hook, name=name: cache[name]) for name in names[layers]]
        return [recipient.run_with_hooks(**batch, fwd_hooks=[hook], use_cache=False) for hook in hooks]

    return sweep


def with_nnsight(pair: isri.Pair) -> Sweeper:
    import nnsight  # an optional extra, which shapes.py does without

    donor, recipient = (nnsight.NNsight(plain_copy(model)) for model in (pair.pretrained, pair.finetuned))

    def sweep(batch: dict[str, Any], layers: slice = slice(None)) -> list[Tensor]:
        options = {key: batch[key] for key in ("attention_mask", "logits_to_keep")} | {"use_cache": False}
        states, results = [], []
        with donor.trace(batch["input"], **options):
            for block in donor.model.layers:
                states.append(block.output)
        for block, state in list(zip(recipient.model.layers, states, strict=True))[layers]:
            with recipient.trace(batch["input"], **options):
                block.output = state
                results.append(recipient.lm_head.output)
        return results

    return sweep


@torch.no_grad()
def deltas(sweep: Sweeper, padded: PaddedProbe) -> list[float]:
    by_batch = [[padded.ratings(logits) for logits in sweep(batch)] for batch in padded.batches]
    return [padded.delta(list(ratings)) for ratings in zip(*by_batch, strict=True)]


def in_round(sweep: Sweeper, padded: PaddedProbe, turn: int) -> list[float]:
    """A peer makes a whole pass for the donor and one for each layer, so the rounds can share the layers out."""
    return deltas(partial(sweep, layers=slice(turn, None, ROUNDS)), padded)


def matmul_rate(model: isri.Model) -> float:
    """The most operations a second that large products reach here, at the model's precision."""
    rates = []
    scale = 1 if model.weights.device.type == "cpu" else 4  # so that a GPU's launch does not count
    for rows, inner, columns in scale * np.array([(1024, 2048, 8192), (4096, 4096, 4096), (8192, 2048, 2048)]):
        a, b = (torch.randn(n, inner).to(model.weights.device, model.weights.dtype) for n in (rows, columns))
        rates += [2 * rows * inner * columns / timed(lambda a=a, b=b: a @ b.T)[1] for _ in range(6)]
    return max(rates)


def operations(model: isri.Model, probe: isri.Probe) -> float:
    """Those that a sweep really does in the blocks' matrices and the unembedding. Attention scores are not counted."""
    requests, config, layers = requests_of(model, probe, Answers.of(model, probe)), model.weights.config, model.layers
    packed = list(packs(requests, model.token_budget))
    tokens, read = sum(len(pack.ids) for pack in packed), sum(len(Reads.of(pack, requests).rows) for pack in packed)
    blocks = tokens * (2 * layers + layers * (layers - 1) // 2) * parameter_counts(config)[1] / layers
    unread = (tokens - read) * (layers + 1) * 3 * config.hidden_size * config.intermediate_size  # in the last MLP
    return 2 * (blocks - unread + read * (layers + 2) * config.vocab_size * config.hidden_size)


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--probe", default="knobe", help="a 0-10 probe in plain format")
    options.add_argument(
        "--large", action="store_true", help="the 1.7B pair, on 8 pairs of items, beside the faster peer"
    )
    args = options.parse_args()
    pair = isri.Pair.load(*LARGE if args.large else (PRETRAINED, PLANTED), dtype=args.dtype, device=args.device)
    probe, targets = isri.Probe.load(args.probe).sample(8 if args.large else 40), Targets()
    method = "exact" if args.large else "auto"  # that pair's answers would be sampled, which the peers do not do
    isri.scan(pair, probe.sample(1), method=method)
    peers = {"TransformerLens": with_transformer_lens(pair)} | ({} if args.large else {"nnsight": with_nnsight(pair)})
    for sweep in peers.values():
        deltas(partial(sweep, layers=slice(1)), PaddedProbe(pair.finetuned, probe.sample(1)))
    (scans, peaks, *results), (ours, _, *times) = in_turns(
        lambda _: isri.scan(pair, probe, method=method),
        lambda _: matmul_rate(pair.finetuned),
        *(partial(in_round, sweep, PaddedProbe(pair.finetuned, probe)) for sweep in peers.values()),
    )
    rates, expected = operations(pair.finetuned, probe) / ours, scans[0].sweep["delta"].to_numpy()
    note = ", ".join(f"{rate / 1e9:.0f} of {peak / 1e9:.0f}" for rate, peak in zip(rates, peaks, strict=True))
    targets.limit("Share of the matmul rate", rates / peaks, 0.7 * args.large, f"{note} GFLOP/s", at_least=True)
    for name, found, seconds in zip(peers, results, times, strict=True):
        theirs = seconds * (len(expected) + 1) / [len(part) + 1 for part in found]
        difference = max(np.abs(expected[turn::ROUNDS] - part).max() for turn, part in enumerate(found))
        work, target = f"Sweep, {len(probe.rows)} items x {len(expected)} layers", 2.5 if args.large else 3
        targets.report(work, ours, name, theirs, target, f"Largest difference in Δ: {difference:.3f}")
    targets.exit()


if __name__ == "__main__":
    main()
