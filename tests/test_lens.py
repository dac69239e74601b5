"""TransformerLens on a patched model, and as the oracle for every site."""

import pytest
import tiny
import torch
from test_forward import BASIS, IDS
from tiny import close
from transformer_lens.model_bridge.sources import build_bridge_from_module

import isri
from isri import Patch
from isri.engine import sites
from isri.engine.scoring import activations
from isri.engine.sites import Site


def test_every_site_holds_what_transformer_lens_caches_there(family):
    model = family.pair.patched(Patch.subspace(0, BASIS) + Patch.head(1, 2) + Patch.mlp(1, positions="last"))
    logits, cache = model.lens().run_with_cache(IDS)
    close(logits, model.logits(IDS))
    wanted = [Site(2, hook) for hook in sites.HOOKS if hook != sites.HEADS] + [Site(0), Site(1, sites.MLP)]
    for site, rows in zip(wanted, activations([(model, site) for site in wanted], IDS.tolist()), strict=True):
        close(torch.stack(rows), cache[str(site)])
    close(family.pair.finetuned.logits(IDS), family.recipient(IDS).logits)


def test_heads_are_transformer_lens_attention_results(llama):
    lens, site = llama.pair.finetuned.lens(), Site(1, sites.HEADS)
    lens.set_use_attn_result(True)
    [rows] = activations([(llama.pair.finetuned, site)], IDS.tolist())
    close(torch.stack(rows), lens.run_with_cache(IDS)[1][str(site)])


def test_the_patch_is_live_in_generation_padded_batches_and_after_a_reset(llama):
    model = llama.pair.patched(Patch.full(1, positions="answer"))
    lens = model.lens()
    lens.reset_hooks()
    assert lens.to_tokens("Hello").tolist() == model.encode(["Hello"])
    found = lens.generate(lens.to_tokens("Hello"), max_new_tokens=8, do_sample=False, verbose=False)[0, 6:]
    assert [model.text(found.tolist())] == model.generate(["Hello"], 8) != llama.pair.finetuned.generate(["Hello"], 8)
    mask = torch.ones_like(IDS)
    mask[0, :10] = 0
    close(lens(IDS, attention_mask=mask)[0, 10:], model.logits(IDS[:1, 10:])[0])


def test_restored_blocks_are_in_the_lens(llama):
    model = llama.pair.restored([2])
    close(model.lens()(IDS), model.logits(IDS))


def test_a_bridge_is_accepted_as_a_model(family):
    network = tiny.nudged(family.recipient, size=0)
    bridge = build_bridge_from_module(network, type(network).__name__, hf_config=network.config)
    close(isri.Model.load(bridge, tokenizer=tiny.tokenizer()).logits(IDS), family.recipient(IDS).logits)
    close(bridge(IDS), family.recipient(IDS).logits)


def test_a_patched_lens_is_not_silently_taken_as_an_unpatched_model(llama):
    with pytest.raises(isri.InputError, match="hooks"):
        isri.Model.load(llama.pair.patched(Patch.full(1)).lens(), tokenizer=tiny.tokenizer())
