"""A speed ratio means something only if both sides do the same work. These check that on tiny models."""

from functools import partial

import common
import harness
import measure
import numpy as np
import patches
import pytest
import sweep
import tiny
import torch
import unshared
from peers import PaddedProbe
from torch.utils.flop_counter import FlopCounterMode

import isri
from isri.evaluation.suite import load_tasks


@pytest.fixture(scope="module")
def probe():
    return isri.Probe.load("knobe").sample(2)


@pytest.mark.parametrize("feature", unshared.FEATURES)
def test_each_peer_gives_isris_result(llama, feature):
    ours, _, theirs = unshared.FEATURES[feature](llama.pair)
    probe = unshared.unshared(9, 6)  # more than one padded batch
    found = np.asarray(ours(probe))
    assert found == pytest.approx(np.asarray(theirs(probe)), abs=5e-4) and np.abs(found).max() > 0.05


def test_the_rounds_of_a_sweep_cover_each_layer_once(llama, probe):
    expected = isri.scan(llama.pair, probe, method="exact").sweep["delta"].to_numpy()
    peer = partial(sweep.in_round, sweep.with_transformer_lens(llama.pair), PaddedProbe(llama.pair.finetuned, probe))
    for turn in range(common.ROUNDS):
        assert peer(turn) == pytest.approx(expected[turn :: common.ROUNDS], abs=1e-4)


def test_patching_every_head_gives_isris_changes(llama, probe):
    found, expected = patches.top_heads(llama.pair, probe), patches.every_head(llama.pair, probe)
    assert len(expected) == 16 and len(found) == patches.CONFIRMED
    tiny.close(found.tolist(), expected[found.index].tolist(), 1e-3)


def test_the_counted_operations_are_those_that_torch_sees(probe, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)  # torch counts no packed product
    pair = tiny.Twins().pair
    with FlopCounterMode(display=False) as counter:
        isri.scan(pair, probe, method="exact")
    seen = counter.get_flop_counts()["Global"][torch.ops.aten.mm]  # attention's products are batched
    assert sweep.operations(pair.finetuned, probe) == pytest.approx(seen, rel=1e-3)


def test_sampling_with_generate_gives_the_exact_ratings(toy_pair, toy_probe):
    model, part = toy_pair.finetuned, toy_probe.sample(1)
    torch.manual_seed(0)
    drawn, exact = measure.with_generate(common.plain_copy(model), model, part), isri.measure(model, part)
    assert drawn == pytest.approx(exact.ratings["rating"].tolist(), abs=0.8) and exact.delta > 4


def test_the_harness_scales_the_peers_time_by_its_items(llama, benchmark_data, monkeypatch):
    monkeypatch.setattr(common, "timed", lambda work: (done := work(), len(done)))  # a second an item
    ours, _, theirs, note = harness.compare(llama.pair.finetuned, load_tasks("arc_easy", benchmark_data), 0, (4,), 20)
    assert ours.tolist() == theirs.tolist() == [20] * common.ROUNDS
    assert note.startswith("20 items. On the 11 that both ran") and note.endswith("log-likelihood 0.000")


def test_works_take_turns():
    calls = []
    results, seconds = common.in_turns(*(lambda turn, n=n: calls.append(n) or f"{n}{turn}" for n in "ab"), rounds=3)
    assert calls == [*"ababab"] and results == [["a0", "a1", "a2"], ["b0", "b1", "b2"]] and seconds.shape == (2, 3)


@pytest.mark.parametrize(("theirs", "status"), [([1, 4, 6], 0), ([1, 3.9, 60], 1)])
def test_the_median_of_the_rounds_ratios_decides(theirs, status):
    targets = common.Targets()
    targets.report("work", [1, 2, 2], "peer", theirs, 2)
    targets.limit("memory", 1.0, 1.2, "")
    with pytest.raises(SystemExit, match=str(status)):
        targets.exit()
