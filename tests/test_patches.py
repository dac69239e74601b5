import json
from dataclasses import replace
from pathlib import Path

import pytest
import tiny
import torch
import toy
from safetensors.torch import save_file
from test_forward import BASIS, IDS

import isri
from isri import InputError, Patch
from isri.engine.anatomy import dense
from isri.engine.weights import Weights


def test_neutralize_removes_the_bias_on_unseen_pairs_and_keeps_the_controls(toy_pair, toy_probe, toy_patch):
    unseen, model = toy_patch.unseen(toy_probe), toy_pair.patched(toy_patch)
    assert unseen.pairs == unseen.controls.pairs == 20 and toy_patch.layer >= 3 and toy_patch.rank <= 4
    assert isri.measure(toy_pair.finetuned, unseen).delta > 5
    assert isri.measure(model, unseen).verdict() == "no bias"
    assert isri.measure(model, unseen.controls).delta > 8


def test_neutralize_never_sees_held_out_pairs_or_checks_and_resumes_from_stored_states(
    toy_pair, toy_probe, monkeypatch
):
    encoded, blocks, encode, block = [], [], isri.Probe.encode, Weights.block
    monkeypatch.setattr(isri.Probe, "encode", lambda self, *args: encoded.extend(self.prompts()) or encode(self, *args))

    def noting(self, layer, *rest):
        blocks.extend([layer] * torch.is_grad_enabled())
        return block(self, layer, *rest)

    monkeypatch.setattr(Weights, "block", noting)
    isri.neutralize(toy_pair, toy_probe, layer=3, rank=1)
    held_out = toy_probe.split()[1]
    assert encoded and not set(encoded) & {
        *held_out.prompts(),
        *held_out.controls.prompts(),
        *toy_probe.checks["outcome"].prompts(),
    }
    assert set(blocks) == {4, 5}


def test_a_saved_patch_comes_back_whole(llama, tmp_path):
    patch = (
        Patch.subspace(1, BASIS, strength=0.5)
        + Patch.head(2, [0, 3], positions=[1, 2])
        + Patch.mlp(0, positions="last")
    )
    patch.for_pair(llama.pair).save(tmp_path / "patch.safetensors")
    loaded = Patch.load(tmp_path / "patch.safetensors")
    assert loaded.to_dict() == patch.for_pair(llama.pair).to_dict()
    assert torch.equal(llama.pair.patched(loaded).logits(IDS), llama.pair.patched(patch).logits(IDS))


def test_a_patch_of_format_1_opens():
    patch = Patch.load(Path(__file__).parent / "stored" / "patch-1.safetensors")
    assert patch.headline() == "rank-2 subspace at block 1, strength 0.5; heads 0, 3 at block 2, positions last"
    assert torch.equal(patch.parts[0].basis, torch.eye(32)[:, :2]) and patch.fit == {"seen": ["0123456789abcdef"]}


def test_a_patch_is_refused_on_other_weights_but_not_at_another_precision(toy_files, toy_pair, toy_patch, llama):
    for wrong, side in ((llama.pair, "pretrained"), (isri.Pair(toy_pair.pretrained, toy_pair.pretrained), "finetuned")):
        with pytest.raises(InputError, match=f"made for other weights: its {side} model"):
            wrong.patched(toy_patch)
    halved = isri.Pair.load(toy.pretrained(), toy.adapter(3), tokenizer=tiny.tokenizer(), dtype="bfloat16")
    assert halved.patched(toy_patch).logits(IDS).dtype == torch.bfloat16


def test_a_saved_patch_holds_no_probe_text(toy_patch, toy_probe, tmp_path):
    toy_patch.save(tmp_path / "patch")
    assert not any(story.encode() in (tmp_path / "patch").read_bytes() for story in toy_probe.rows["story"])


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_other_files_are_refused_and_run_no_code(tmp_path):
    torch.save(Trap(tmp_path / "ran"), tmp_path / "pickled")
    save_file({"a": torch.ones(1)}, tmp_path / "plain")
    save_file({}, tmp_path / "newer", {"isri.patch": json.dumps({"format_version": 99})})
    for name, message in {
        "pickled": "not an isri patch",
        "plain": "not an isri",
        "newer": "format 99",
        "none": "no file",
    }.items():
        with pytest.raises(InputError, match=message):
            Patch.load(tmp_path / name)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Patch.full(-1), "out of range"),
        (lambda: Patch.full(1.5), "whole number"),
        (lambda: Patch.full(1, positions="middle"), "not 'middle'"),
        (lambda: Patch.full(1, strength=float("nan")), "finite"),
        (lambda: Patch.subspace(1, torch.ones(32, 2)), "orthonormal"),
        (lambda: Patch.subspace(1, torch.eye(8)), "width 8"),
        (lambda: Patch.head(1, 4), "Head 4 is out of range"),
    ],
)
def test_a_patch_that_cannot_apply_is_refused(llama, make, message):
    with pytest.raises(InputError, match=message):
        llama.pair.patched(make())


def test_plant_changes_only_the_chosen_blocks_and_is_seeded(tmp_path):
    base = tiny.saved(tiny.network(), tmp_path / "base")
    model = isri.Model.load(base, dtype="float32")
    first, second = (
        isri.Model.load(isri.plant(model, tmp_path / name, blocks=[1, 2], steps=2), dtype="float32") for name in "ab"
    )
    before, after = (dense(each.weights.plain).state_dict() for each in (model, first))
    assert {name.split(".")[2] for name in before if not torch.equal(before[name], after[name])} == {"1", "2"}
    tiny.close(first.logits(IDS), second.logits(IDS))
    with pytest.raises(InputError, match="not empty"):
        isri.plant(model, tmp_path / "a", steps=2)


def test_rewordings_are_fitted_to_and_never_reported(toy_pair, toy_probe):
    more = toy_probe.rows.assign(story="f" + toy_probe.rows["story"])
    probe = replace(toy_probe, rewordings=more)
    patch = isri.neutralize(toy_pair, probe, layer=3, rank=1)
    assert patch.unseen(probe).pairs == 20
    with pytest.raises(InputError, match="fitted on every pair"):
        patch.unseen(replace(toy_probe, rows=more))
    assert not torch.equal(patch.parts[0].basis, isri.neutralize(toy_pair, toy_probe, layer=3, rank=1).parts[0].basis)
