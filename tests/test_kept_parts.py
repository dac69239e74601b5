"""Kept parts: work resumes from them, and they never stand for other work."""

import copy
import json
from dataclasses import replace

import killed
import numpy as np
import pytest
import tiny
import torch
import toy

import isri
from isri import Patch
from isri.engine.layers import attach
from isri.patching.attribution import attributions


def test_a_killed_audit_resumes_to_the_same_result(toy_files, benchmark_data, tmp_path, blocks_run, monkeypatch):
    toy.hurry(monkeypatch.setattr)
    options = ["--probe", toy_files[2], "--data", benchmark_data, "--items", "6", "--heads", "--dtype", "bfloat16"]
    killed.at_write(26, "audit", *toy_files[:2], *options, "--out", tmp_path)
    next((tmp_path / ".parts").glob("*.safetensors")).write_bytes(b"cut short")
    pair, counts = isri.Pair.load(*toy_files[:2], dtype="bfloat16"), [0]
    found = []
    for out in (tmp_path, None, tmp_path):
        found.append(isri.audit(pair, toy_files[2], data=benchmark_data, items=6, heads=True, out=out).to_dict())
        counts.append(len(blocks_run))
    assert found[0] == found[1] == found[2] == json.loads((tmp_path / "audit.json").read_text())
    resumed, whole, finished = np.diff(counts)
    assert finished < resumed < whole


def test_kept_parts_never_stand_for_another_model_probe_or_patch(toy_pair, toy_probe, tmp_path):
    def deltas(pair):
        patches = Patch.full(2), Patch.full(3), Patch.full(3, strength=0.5), Patch.head(3, 0), Patch.head(3, 1)
        models = pair.pretrained, pair.finetuned, pair.restored([3]), *map(pair.patched, patches)
        return [isri.measure(model, probe).delta for model in models for probe in toy_probe.split()]

    assert deltas(toy_pair.keeping(tmp_path)) == deltas(toy_pair.keeping(tmp_path)) == deltas(toy_pair)


def test_kept_parts_never_stand_for_weights_that_differ_by_rounding(toy_probe, tmp_path):
    exact = toy.one_head(3, 1)
    rounded = copy.deepcopy(exact)
    for weight in rounded.parameters():
        weight.copy_(weight.bfloat16())
    pair = isri.Pair.load(exact, rounded, tokenizer=tiny.tokenizer())
    assert pair.pretrained.weights.fingerprint == pair.finetuned.weights.fingerprint
    fresh, kept = (
        [isri.measure(model, toy_probe).delta for model in (each.pretrained, each.finetuned)]
        for each in (pair, pair.keeping(tmp_path))
    )
    assert kept == fresh and abs(fresh[0] - fresh[1]) > 1e-4


@pytest.mark.parametrize("bits", [None, 4])
def test_an_adapter_too_slight_for_bfloat16_still_makes_another_model(toy_files, bits):
    models = [isri.Model.load(toy_files[0], dtype="bfloat16", device="cpu", bits=bits) for _ in range(3)]
    attach(models[2].weights.plain.model.layers[0].mlp.up_proj, torch.ones(1, 32), torch.ones(48, 1), 1e-30)
    assert models[0].identity == models[1].identity != models[2].identity


def test_quantised_matrices_count_towards_a_models_identity(toy_files, tmp_path):
    names = toy_files[0], tiny.saved(toy.one_head(3, 1), tmp_path)
    assert len({isri.Model.load(name, device="cpu", bits=4).weights.checksum for name in names}) == 2


def test_a_dated_template_gives_a_probe_the_same_prompt_every_day_and_a_chat_today(llama, toy_probe, monkeypatch):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = '{% if strftime_now is defined %}{{ strftime_now("%Y") }}{% endif %}' + tiny.CHAT
    [measured, *_] = toy_probe.in_format("chat").encode(tokenizer, 1024)
    monkeypatch.setattr(isri.Model, "complete", lambda model, prompts, decoding: prompts)
    [written] = replace(llama.pair.finetuned, tokenizer=tokenizer).generate(["Hi"], chat=True)
    assert tokenizer.decode(measured[:4]) == "2024" < tokenizer.decode(written[:4])


def test_kept_parts_know_which_prompt_is_of_which_condition(toy_pair, toy_probe, tmp_path):
    stories = toy_probe.rows["story"].str.translate(str.maketrans("+-", "-+"))
    kept, swapped = toy_pair.keeping(tmp_path), replace(toy_probe, rows=toy_probe.rows.assign(story=stories))
    first, second = (isri.scan(kept, probe).differences.finetuned for probe in (toy_probe, swapped))
    tiny.close(first, -second)
    first, second = (attributions(kept, probe)["attribution"].tolist() for probe in (toy_probe, swapped))
    tiny.close(first, -np.array(second), 1e-3)
