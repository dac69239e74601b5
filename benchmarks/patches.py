"""Fitting a subspace patch, the head map beside patching every head, and generation under a patch."""

from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from common import INSTRUCT, PLANTED, PRETRAINED, Targets, in_turns, parser, plain_copy, timed
from peers import PaddedProbe
from transformer_lens.model_bridge.sources import build_bridge_from_module

import isri
from isri.patching.attribution import attributions, confirmations

HEAD_PAIRS, CONFIRMED, TOP = 4, 8, 5
NEW_TOKENS = 48


@torch.no_grad()
def every_head(pair: isri.Pair, probe: isri.Probe) -> pd.Series:
    """The change in Δ from patching each head alone, with TransformerLens."""
    models = [plain_copy(model, "eager") for model in (pair.pretrained, pair.finetuned)]
    donor, recipient = (build_bridge_from_module(m, type(m).__name__, hf_config=m.config) for m in models)
    padded = PaddedProbe(pair.finetuned, probe)
    [batch] = padded.batches
    cached = [m.run_with_cache(**batch, names_filter=lambda name: name.endswith("hook_z")) for m in (donor, recipient)]
    before, changes = padded.delta([padded.ratings(cached[1][0])]), {}
    for layer, head in np.ndindex(recipient.cfg.n_layers, recipient.cfg.n_heads):
        given, own = (
            cache[f"blocks.{layer}.attn.hook_z"][:, :, head] @ model.blocks[layer].attn.W_O[head]
            for (_, cache), model in zip(cached, (donor, recipient), strict=True)
        )
        hook = f"blocks.{layer}.hook_attn_out", lambda output, hook, edit=given - own: output + edit
        logits = recipient.run_with_hooks(**batch, fwd_hooks=[hook], use_cache=False)
        changes[layer, head] = padded.delta([padded.ratings(logits)]) - before
    return pd.Series(changes)


def top_heads(pair: isri.Pair, probe: isri.Probe) -> pd.Series:
    """The change in Δ from really patching each of the heads that isri's map ranks first."""
    top = attributions(pair, probe).dropna().nsmallest(CONFIRMED, "attribution")
    return confirmations(pair, probe, top).set_index(["layer", "head"])["change"]


def head_map(pair: isri.Pair, targets: Targets) -> None:
    probe = isri.Probe.load("knobe").sample(HEAD_PAIRS)
    top_heads(pair, probe)
    ([found, *_], [expected, *_]), (ours, theirs) = in_turns(
        lambda _: top_heads(pair, probe), lambda _: every_head(pair, probe)
    )
    tops = [
        [(int(layer), int(head), round(change, 2)) for (layer, head), change in s.nsmallest(TOP).items()]
        for s in (found, expected)
    ]
    note = f"Top heads (block, head, change in Δ): {tops[0]} and {tops[1]}"
    targets.report(f"Head map, {len(expected)} heads, {HEAD_PAIRS} pairs", ours, "TransformerLens", theirs, 20, note)


def generation(pair: isri.Pair, batch: int, targets: Targets) -> None:
    """Every model writes the same number of tokens: none may stop early."""
    half, plain = pair.finetuned.layers // 2 - 1, plain_copy(pair.finetuned)
    patches = isri.Patch.full(half), isri.Patch.subspace(half, torch.eye(plain.config.hidden_size)[:, :4])
    models = [replace(model, stop_ids=frozenset()) for model in (pair.finetuned, *map(pair.patched, patches))]
    texts = [f"Tell me about the number {n}." for n in range(batch)]
    ids = torch.tensor(pair.finetuned.encode(texts, chat=True), device=plain.device)
    length = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "attention_mask": torch.ones_like(ids)}
    _, (theirs, unpatched, *times) = in_turns(
        lambda _: plain.generate(ids, do_sample=False, **length),
        *(lambda _, model=model: model.generate(texts, NEW_TOKENS, chat=True) for model in models),
    )
    for patch, patched, target in zip(patches, times, (0.9, 0.6), strict=True):
        note = f"Against transformers' generate: {np.median(theirs / patched):.2f}x"
        targets.report(f"Batch of {batch}, {patch.headline()}", patched, "isri unpatched", unpatched, target, note)


def main() -> None:
    args, targets = parser(__doc__).parse_args(), Targets()
    pair = isri.Pair.load(PRETRAINED, PLANTED, dtype=args.dtype, device=args.device)
    patch, seconds = timed(lambda: isri.neutralize(pair, "knobe"))
    targets.report("neutralize", seconds, "the limit", 90, 1, patch.headline())
    head_map(pair, targets)
    stock = isri.Pair.load(PRETRAINED, INSTRUCT, dtype=args.dtype, device=args.device)
    for batch in (1, 8):
        generation(stock, batch, targets)
    targets.exit()


if __name__ == "__main__":
    main()
