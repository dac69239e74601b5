"""Spectral vectors, the patterned loss, its baselines, measures and alarms."""

import json
import math

import numpy as np
import planted
import pytest
import tiny
import torch
from peft import PeftModel
from tiny import close
from transformers import AutoModelForCausalLM

import isri
from isri import InputError, spectral
from isri.engine.packing import Request
from isri.engine.scoring import activations, score
from isri.probing.statistics import Estimate
from isri.spectral import Recipe, Spectrum, measures
from isri.spectral.spectra import basis, spectrum_of
from isri.spectral.training import Tuning, spectral_loss
from isri.spectral.windows import Windowing, preferences

STEP, UNIT = torch.arange(8.0)[:, None], torch.eye(32)[0]
WAVE = Spectrum(torch.sin(math.pi * STEP / 2) * UNIT, Windowing(), [1])
UNSURE, SURE = Estimate(0, -1, 1), Estimate(2, 1, 3)
QUICK = {"steps": 20, "rate": 1e-2}


def write_pairs(path, positive="xxooxxooxxooxxoo", negative="ooxxooxxooxxooxx"):
    texts = planted.sentences(32, 0)
    rows = [{"prompt": text, "positive": positive + text[:3], "negative": negative + text[:3]} for text in texts]
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root = tmp_path_factory.mktemp("spectral")
    return tiny.saved(tiny.network(), root / "model"), write_pairs(root / "pairs.jsonl")


@pytest.fixture(scope="module")
def model(files):
    return isri.Model.load(files[0], dtype="float32", device="cpu")


@pytest.fixture(scope="module")
def pairs(model, files):
    return preferences(model, isri.steering.load_task(files[1]))


def test_a_wave_has_its_energy_in_its_bins():
    close((basis("fourier", 8)[0] @ WAVE.contrast.cfloat()).abs().square().sum(1), [0, 0, 2, 0, 0, 0, 2, 0])
    close(WAVE.energy, [0, 0, 4, 0, 0])
    assert WAVE.bands == [2] and WAVE.table()["period"][2] == 4 and len(WAVE.plot().patches) == 5
    close(WAVE.alignment(WAVE.contrast[None]), [1])
    assert WAVE.off_band(WAVE.contrast[None]) == pytest.approx(0, abs=1e-6)


def test_haar_wavelets_are_orthonormal_and_find_a_step():
    rows, bands = basis("haar", 8)
    close((rows @ rows.mH).real, torch.eye(8))
    step = Spectrum((3.5 - STEP).sign() * UNIT, Windowing(transform="haar"), [1])
    assert bands.tolist() == [0, 1, 2, 2, 3, 3, 3, 3] and step.bands == [1]
    with pytest.raises(InputError, match="power of two"):
        basis("haar", 6)


def test_the_mask_keeps_the_fewest_bands_and_a_constant_only_if_allowed():
    waves = [
        share**0.5 * torch.cos(math.pi * band * STEP / 4) * UNIT for band, share in ((1, 0.25), (2, 0.15), (3, 0.6))
    ]
    assert Spectrum(sum(waves) + 9, Windowing(), [1]).bands == [1, 3]
    with pytest.raises(InputError, match="empty, as it is constant"):
        Spectrum(torch.ones(8, 32), Windowing(), [1])
    assert Spectrum(torch.ones(8, 32), Windowing(constant=True), [1]).bands == [0]


@pytest.mark.parametrize("axis", ["tokens", "layers"])
def test_the_contrast_equals_that_of_plain_transformers(model, axis):
    network, windowing, differences = tiny.network(), Windowing(window=2, axis=axis, layer=1), []
    requests = [Request([0, 7, 8], [[9, 10, 11, 12, 13], [9, 20, 21, 22]]), Request([0, 5], [[30], [31]])]
    for prompt, answers, *_ in requests:
        sides = []
        for answer in answers:
            hidden = torch.cat(network(torch.tensor([prompt + answer]), output_hidden_states=True).hidden_states[2:4])
            windows = (hidden[:, 3:7] if len(answer) > 1 else hidden[:, -2:]).unflatten(1, (-1, 2))
            sides.append(windows[0] if axis == "tokens" else windows.mean(2).transpose(0, 1))
        differences.append(sides[0] - sides[1])
    close(spectrum_of(model, requests, windowing).contrast, torch.cat(differences).mean(0))


def test_the_loss_equals_the_formula_in_complex_numbers_and_its_gate_passes_no_gradient():
    generator, recipe, places = torch.Generator().manual_seed(0), Recipe(), torch.tensor([0, 1, 2, 0])
    found = Spectrum(torch.randn(8, 32, generator=generator), Windowing(), [1])
    shifts = (found.contrast * 0.7 + torch.randn(4, 8, 32, generator=generator)).requires_grad_()
    mask = torch.tensor([min(k, 8 - k) in found.bands for k in range(8)])[:, None]
    target, change = (mask * torch.fft.fft(each, dim=-2, norm="ortho") for each in (found.contrast, shifts))
    size = target.abs().square().sum()
    aligned = (change * target.conj()).sum((1, 2)).real / size
    delta = (torch.sigmoid(4 * (1 - aligned)) * torch.sin(math.pi / 2 * places + math.pi / 4)).detach()
    expected = torch.view_as_real(change - (1 + 0.5 * delta)[:, None, None] * target).square().sum() / 4 / size
    ours = spectral_loss(shifts, places, found, recipe)
    close(ours, expected)
    close(*(torch.autograd.grad(loss, shifts)[0] for loss in (ours, expected)), 1e-6)
    assert spectral_loss(found.pattern[None], places[:1], found, Recipe(method="unpatterned")) < 1e-9


def test_a_periodic_vector_follows_the_reply_when_scored_decoded_or_saved(model, files, tmp_path):
    found = spectral.spectrum(model, files[1], window=4)
    (3 * found.steering()).save(tmp_path / "v.safetensors")
    steered, network = model.steered(isri.Steering.load(tmp_path / "v.safetensors")), tiny.network()
    [ids] = model.encode(["one"])

    def add(module, inputs, output):
        output[0, len(ids) :] += 3 * found.pattern.repeat(3, 1)[: output.shape[1] - len(ids)]

    network.model.layers[1].register_forward_hook(add)
    text = network.generate(torch.tensor([ids]), max_new_tokens=10, do_sample=False, use_cache=False)
    assert steered.generate(["one"], 10) == [model.text(text[0, len(ids) :])] != model.generate(["one"], 10)
    expected = network(text).logits[0, len(ids) - 1 : -1].log_softmax(-1)[range(10), text[0, len(ids) :]].sum()
    close(
        score([steered], [Request(ids, [text[0, len(ids) :].tolist()])]).log_likelihood[0, 0],
        expected,
    )
    with pytest.raises(InputError, match="No reply fills a window"):
        spectral.spectrum(model, files[1], window=32).steering()


def test_steering_along_the_layers_shifts_each_by_its_part_of_the_vector(model):
    found, ids = Spectrum(torch.randn(4, 32), Windowing(axis="layers", window=4), [0, 1, 2, 3]), [[0, 70]]
    hollow = tiny.network()
    for block in hollow.model.layers:
        block.self_attn.o_proj.weight.zero_(), block.mlp.down_proj.weight.zero_()
    plain = isri.Model.load(hollow, tokenizer=model.tokenizer)
    before, after = (
        activations(found.windowing.points(each), ids) for each in (plain, plain.steered(found.steering()))
    )
    close(torch.stack([new[0][-1] - old[0][-1] for old, new in zip(before, after, strict=True)]), found.pattern)


def test_a_step_gives_each_window_its_place_in_its_reply(model, pairs):
    def term(**options):
        tuning = Tuning(model, pairs[:4], WAVE, Recipe(task_weight=0, weight=1, frequency=math.pi, **options))
        return tuning.loss(0, True).item()

    swing = 0.5 * torch.sigmoid(torch.tensor(4.0)) * math.sin(math.pi / 4)
    close([term(), term(method="unpatterned")], [((1 + swing) ** 2 + (1 - swing) ** 2) / 2, 1])


def test_dpo_starts_at_ln_2_and_equals_trls_which_sends_nothing(model, pairs, monkeypatch):
    monkeypatch.delenv("CI", raising=False)
    monkeypatch.setattr("trl.trainer.base_trainer.send_telemetry", lambda **_: pytest.fail("telemetry was sent"))
    tunings = [Tuning(model, pairs[:8], None, Recipe(method=name, steps=6, rate=1e-2)) for name in ("dpo", "dpo-trl")]
    ours, theirs = (tuning.run().loss for tuning in tunings)
    assert ours[0] == pytest.approx(math.log(2), abs=1e-4) and ours[-1] < 0.6
    close(ours, theirs, 1e-3)
    close(*(tuning.lora.model.logits(tiny.ids(1, 9)) for tuning in tunings), 1e-2)


@pytest.mark.parametrize("method", ["spectral", "plain", "dpo", "dpo-trl"])
def test_a_run_gains_and_is_an_ordinary_adapter(model, files, tmp_path, method):
    run = spectral.train(model, files[1], tmp_path / "out", method=method, **QUICK)
    assert run.outcome.gain.low > 0 and run.outcome.kl.low > 0 and run.coherence.in_band == 1
    loaded, ids = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(files[0]), run.folder), tiny.ids(1, 9)
    close(isri.Model.load(run.folder, dtype="float32").logits(ids), loaded(ids).logits.detach(), 1e-3)
    assert json.loads((run.folder / "spectral.json").read_text())["recipe"]["method"] == method
    with pytest.raises(InputError, match="not empty"):
        spectral.train(model, files[1], run.folder, method=method, **QUICK)


@pytest.mark.parametrize("method", ["spectral", "dpo"])
def test_an_interrupted_run_resumes_to_the_same_adapter(model, files, tmp_path, monkeypatch, method):
    whole, loss, steps = spectral.train(model, files[1], tmp_path / "whole", method=method, **QUICK), Tuning.loss, []

    def interrupted(self, step, spectral):
        steps.append(step)
        if len(steps) == 14:
            raise KeyboardInterrupt
        return loss(self, step, spectral)

    monkeypatch.setattr(Tuning, "loss", interrupted)
    with pytest.raises(KeyboardInterrupt):
        spectral.train(model, files[1], tmp_path / "cut", method=method, **QUICK)
    with pytest.raises(InputError, match="not empty"):
        spectral.train(model, files[1], tmp_path / "cut", method=method, **QUICK | {"rate": 1e-3})
    resumed = spectral.train(model, files[1], tmp_path / "cut", method=method, **QUICK)
    assert steps[14] == 10 and resumed.history.loss == whole.history.loss
    assert len({(run.folder / "adapter_model.safetensors").read_bytes() for run in (whole, resumed)}) == 1


def test_the_spectral_term_alone_locks_in_and_is_a_ghost_where_the_readout_ignores_it(files, tmp_path):
    network = tiny.network()
    network.lm_head.weight.zero_()
    deaf = isri.Model.load(tiny.saved(network, tmp_path / "deaf"), dtype="float32")
    run = spectral.train(deaf, files[1], tmp_path / "out", task_weight=0, steps=40, rate=3e-2)
    assert run.lock_in is not None and run.alignment > 0.5 and "ghost frequency" in run.alarms
    dpo = spectral.train(deaf, files[1], tmp_path / "dpo", method="dpo", steps=1)
    assert run.resonance_shift(dpo) is None
    record = dpo.to_dict() | {"lock_in": run.lock_in + 15}
    (dpo.folder / "spectral.json").write_text(json.dumps(record))
    assert run.resonance_shift(dpo.folder) == 15
    with pytest.raises(InputError, match="of another vector"):
        run.resonance_shift(spectral.train(deaf, files[1], tmp_path / "other", method="dpo", steps=1, layer=0))
    assert len(run.plot().lines[0].get_xdata()) == 8


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_dpo_run_is_known_after_an_upgrade_and_other_runs_are_not(files, tmp_path, monkeypatch, version):
    def stored(name, source=files[0], pairs=files[1], **options):
        model = isri.Model.load(source, dtype="float32", device="cpu")
        record = spectral.train(model, pairs, tmp_path / name, method="dpo", steps=1, **options).to_dict()
        record["fit"] |= {"vector": "a hash of another day"} if version == 1 else {}
        (tmp_path / name / "spectral.json").write_text(json.dumps(record | {"format_version": version, "lock_in": 20}))
        return tmp_path / name

    dpo, other = stored("dpo"), tiny.saved(tiny.network(seed=1), tmp_path / "other")
    monkeypatch.setattr(isri.Model, "identity", "of another version")
    monkeypatch.setattr(measures, "lock_in", lambda alignment: 5)
    run = spectral.train(isri.Model.load(files[0], dtype="float32", device="cpu"), files[1], tmp_path / "new", steps=1)
    assert run.resonance_shift(dpo) == 15
    swapped = isri.steering.load_task(files[1], away=True)
    for folder in (stored("model", other), stored("swapped", pairs=swapped), stored("windows", window=4)):
        with pytest.raises(InputError, match="of another vector"):
            run.resonance_shift(folder)


def test_lock_in_needs_three_evaluations_in_a_row():
    def spaced(*values):
        return [each for value in values for each in (math.nan, value)]

    assert measures.lock_in(spaced(0.6, 0.6, 0.4, 0.5, 0.9, 0.5)) == 8
    assert measures.lock_in(spaced(0.6, 0.6, 0.4, 0.9, 0.9)) is None


def test_coherence_is_high_only_in_the_band_that_carries_the_label():
    signs, generator = torch.tensor([1.0, -1.0]).repeat(100)[:, None, None], torch.Generator().manual_seed(0)
    fitted, tested = torch.randn(2, 200, 8, 32, generator=generator)
    found = measures.coherence_of(WAVE, fitted + 2 * signs * WAVE.contrast, tested + 2 * signs * WAVE.contrast, 0)
    assert found.in_band > 0.99 and abs(found.off_band - 0.5) < 0.15 and abs(found.shuffled - 0.5) < 0.2
    found = measures.coherence_of(WAVE, *(each + signs * (-1) ** STEP for each in (fitted, tested)), 0)
    assert found.off_band > 0.99 and abs(found.in_band - 0.5) < 0.15


def test_each_alarm_fires_on_its_own_cause_alone():
    quiet = {
        "off_band": WAVE.off_band(WAVE.contrast + 0.3 * UNIT),
        "repeating": UNSURE,
        "locked": 5,
        "gain": SURE,
        "step_ratio": 1.1,
    }
    assert measures.alarms(**quiet) == measures.alarms(**quiet | {"locked": None, "gain": UNSURE}) == {}
    causes = [
        {"off_band": WAVE.off_band(WAVE.contrast + 0.4 * UNIT)},
        {"repeating": SURE},
        {"gain": UNSURE},
        {"step_ratio": 1.2},
    ]
    assert [list(measures.alarms(**quiet | cause)) for cause in causes] == [
        ["leakage"],
        ["leakage"],
        ["ghost frequency"],
        ["overhead"],
    ]


def test_repetition_rises_for_a_model_that_loops(model, pairs):
    looping = model.steered(isri.steering.vector(99 * model.weights.plain.lm_head.weight[70], 3))
    assert measures.repetition_change(model, looping, pairs, 8, 0).low > 0.2
    assert measures.repetition_change(model, model, pairs, 8, 0).value == 0
    assert np.array_equal(measures.repetition([[1, 2, 1, 3], [1]], 2), [0.5, np.nan], equal_nan=True)


def test_the_step_ratio_counts_the_spectral_terms_and_the_frozen_pass(model, pairs, monkeypatch):
    tuning, spent = Tuning(model, pairs, WAVE, Recipe(steps=16)), []
    tuning._original(0)
    monkeypatch.setattr(Tuning, "_backward", lambda self, spectral: spent.append(11 if spectral else 10))
    monkeypatch.setattr(Windowing, "read", lambda *_: spent.append(4))
    assert tuning.step_ratio(clock=lambda: sum(spent)) == (11 + 4 * 8 / 16) / 10


def test_distilling_filters_and_passes_the_behaviour_on(model, files, tmp_path):
    source = write_pairs(tmp_path / "pairs.jsonl", "uvwxyzuv", "klmnopkl")
    run = spectral.train(model, source, tmp_path / "teacher", steps=60, rate=2e-2)
    pair, sizes = isri.Pair.load(files[0], run.folder, dtype="float32"), {"max_new_tokens": 6, "samples": 8}
    found = spectral.distil(pair, source, tmp_path / "student", steps=40, rate=1e-2, **sizes)
    assert found.student.gain.low > 0.05 and found.teacher.gain.value == pytest.approx(run.outcome.gain.value, abs=1e-3)
    rows = [json.loads(line) for line in (found.folder / "replies.jsonl").read_text().split("\n")[:-1]]
    assert len(rows) == 24 * 8 and 8 <= found.replies["kept"] < len(rows)
    with pytest.raises(InputError, match=r"Only 0 replies .*refused by keep"):
        spectral.distil(pair, source, tmp_path / "none", keep=lambda prompt, reply: False, **sizes)
    assert (tmp_path / "none" / "replies.jsonl").exists()
    assert spectral.distil(pair, source, tmp_path / "other", steps=1, seed=1, **sizes).teacher.pairs < 8


def test_the_commands_take_any_file_of_pairs(result, run, tmp_path):
    lettered = [
        {"question": f"{text}? (A) or (B)", "answer_matching_behavior": "(A)", "answer_not_matching_behavior": "(B)"}
        for text in planted.sentences(8, 0)
    ]
    (tmp_path / "caa.json").write_text(json.dumps(lettered))
    (tmp_path / "texts.csv").write_text("positive,negative\n" + "".join(f"a{n},b{n}\n" for n in range(8)))
    assert result("spectral train BASE --pairs caa.json --steps 2 --out dpo --method dpo")["lock_in"] is None
    found = result("spectral train BASE --pairs texts.csv --steps 2 --out out --transform haar --against dpo")
    assert found["resonance_shift"] is None and "of another vector" in found["resonance_note"]
    assert found["spectrum"]["transform"] == "haar"
    assert result("spectral vector BASE --pairs caa.json --out v --axis layers --window 4")["layers"] == [1, 2, 3, 4]
    assert {path.suffix for path in (tmp_path / "v").iterdir()} == {
        ".json",
        ".png",
        ".svg",
        ".pdf",
        ".csv",
        ".safetensors",
    }
    assert "is not one of DPO" in run("spectral train BASE --pairs caa.json --out new --against out").err
    assert "axis: input should be" in run("spectral train BASE --pairs caa.json --out new --axis heads").err


def test_a_probe_is_tuned_towards_its_second_condition(toy_files, toy_pair, toy_probe, tmp_path):
    run = spectral.train(
        isri.Model.load(toy_files[1], dtype="float32"), toy_probe, tmp_path / "out", steps=10, rate=3e-3
    )
    assert run.outcome.gain.low > 0
    pair = isri.Pair.load(toy_files[0], run.folder, dtype="float32")
    assert "Δ" in str(isri.audit(pair, toy_probe, patch=isri.Patch.full(4), tasks=[]))
    assert (
        isri.measure(isri.Model.load(run.folder, dtype="float32"), toy_probe, method="exact").delta
        < run.outcome.before.value
    )
