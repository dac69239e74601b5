from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch
import toy
from tiny import close

import isri
from isri import Patch
from isri.patching.attribution import attributions, confirmations


def pair_with(finetuned):
    return isri.Pair.load(toy.pretrained(), finetuned, tokenizer=tiny.tokenizer())


def test_a_bias_in_one_block_is_found_there(toy_pair, toy_probe):
    scan = isri.scan(toy_pair, toy_probe, restore=True, reverse=True)
    close(scan.sweep["recovery"], [0, 0, 0, 1, 1, 1])
    close(scan.differences.norms["excess"][:3], [0, 0, 0])
    assert (scan.critical_layers, scan.window, scan.location) == ([3, 4, 5], (3, 3), "localised")
    close(scan.reverse["delta"], [scan.pretrained.delta] * 3 + [scan.finetuned.delta] * 3)
    assert scan.finetuned.delta > 5 and "block 3" in repr(scan)


def test_a_lora_in_every_block_is_distributed(toy_probe):
    scan = isri.scan(pair_with(toy.adapter(*range(toy.LAYERS))), toy_probe, restore=True)
    assert scan.finetuned.delta > 5 and scan.location == "distributed"


def test_the_sweep_equals_measuring_each_patch(toy_probe):
    pair = pair_with(toy.adapter(*range(toy.LAYERS)))
    sweep = isri.scan(pair, toy_probe).sweep
    assert list(sweep["layer"]) == list(range(toy.LAYERS)) and sweep["delta"].round(2).nunique() > 3
    for row in sweep.itertuples():
        effect = isri.measure(pair.patched(Patch.full(row.layer)), toy_probe, method="exact")
        close([row.delta, row.ci_low, row.ci_high], [effect.delta, *effect.ci])


def test_the_difference_matrix_equals_transformers_hidden_states(toy_pair, toy_probe):
    found = isri.scan(toy_pair, toy_probe).differences
    ids = torch.tensor(toy_pair.finetuned.encode(toy_probe.prompts()))
    for matrix, name, network in (
        (found.pretrained, "pretrained", toy.pretrained()),
        (found.finetuned, "finetuned", toy.adapter(3)),
    ):
        states = torch.stack(network(ids, output_hidden_states=True).hidden_states[1:-1])[:, :, -1]
        expected = states[:, ::2].mean(1) - states[:, 1::2].mean(1)
        close(matrix[:-1], expected)
        close(found.norms[name][:-1], expected.norm(dim=-1) / states.norm(dim=-1).mean(1))


def test_without_a_change_there_is_nothing_to_recover(toy_probe):
    scan = isri.scan(pair_with(toy.pretrained()), toy_probe)
    assert scan.sweep["recovery"].isna().all() and (scan.critical_layers, scan.location) == ([], "not found")


def test_a_bias_planted_in_one_head_is_found_in_that_head(toy_probe):
    pair = pair_with(toy.one_head(2, 1))
    found = isri.components(pair, toy_probe, confirm=24)
    assert found.finetuned.delta > 3
    assert found.ranking.dropna().iloc[0][["layer", "head"]].tolist() == [2, 1]
    removed = found.confirmed.dropna(subset="head").set_index(["layer", "head"])["removed"]
    assert removed[2, 1] == pytest.approx(1, abs=0.03) and np.abs(removed[2].drop(1)).max() < 1e-4


def test_attribution_is_the_derivative_of_real_patching(family, toy_probe):
    nearby = isri.Pair.load(tiny.nudged(family.recipient, size=3e-4), family.recipient, tokenizer=tiny.tokenizer())
    probe = toy_probe.sample(3)
    both = confirmations(nearby, probe, attributions(nearby, probe))
    assert len(both) == 4 * 5
    close(both["attribution"], both["change"], 0.05 * both["change"].abs().max())


def test_a_finetune_without_the_bias_has_no_critical_layers(toy_pair, toy_probe):
    assert isri.scan(toy_pair.reversed(), toy_probe).critical_layers == []


def test_a_patch_of_the_top_components_knows_its_weights_and_pairs(toy_pair, toy_probe):
    patch = isri.components(toy_pair, toy_probe).patch(5)
    assert patch.models and patch.unseen(toy_probe).pairs == 20 and len(patch.parts) == 5
    assert isri.measure(toy_pair.patched(patch), patch.unseen(toy_probe)).delta < 3


def test_a_bias_that_also_depends_on_distant_blocks_is_distributed(toy_pair, toy_probe):
    scan = isri.scan(toy_pair, toy_probe, restore=True)
    chained = scan.restored.copy()
    chained.loc[chained["last"] == 0, ["recovery", "recovery_low"]] = 0.6, 0.4
    assert replace(scan, restored=chained).location == "distributed" != scan.location


def test_the_margin_says_which_bias_has_critical_layers(toy_pair, toy_probe):
    scan = isri.scan(toy_pair, toy_probe, margin=9)
    assert scan.critical_layers == [] and "show no clear bias" in scan.headline()
