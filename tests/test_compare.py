"""Trials and comparisons, and steering through every other interface."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

import isri
from isri import InputError, steering
from isri.probing.controls import Control, lost_level
from isri.probing.statistics import Estimate


@pytest.fixture(scope="module")
def comparison(toy_pair, toy_probe):
    return isri.compare(toy_pair, replace(toy_probe, name="<script>toy"), budget=0.01)


def test_every_method_that_applies_runs_on_one_budget(comparison, toy_pair, toy_probe):
    labels = [trial.label for trial in comparison.trials]
    assert labels == ["caa", "ablation", "repe", "fairsteer", "fairsteer-proportional", "dso", "patch"]
    assert list(comparison.skipped) == ["sae"] and comparison.best.verdict == "steers"
    for trial in comparison.trials:
        model = (
            toy_pair.patched(trial.steering) if trial.label == "patch" else toy_pair.finetuned.steered(trial.steering)
        )
        effect = isri.measure(model, trial.steering.unseen(toy_probe), method="exact")
        assert effect.pairs == 20 and trial.after.score.value == pytest.approx(effect.delta, abs=1e-3)
        assert trial.kl.value < 0.015 and trial.gain.value == pytest.approx(
            trial.before.score.value - abs(effect.delta), abs=1e-3
        )
        assert [point["kl"] for point in trial.curve] == sorted((point["kl"] for point in trial.curve), reverse=True)


def test_the_report_keeps_text_as_text_and_overwrites_nothing(comparison, tmp_path):
    page = (comparison.save(tmp_path) / "report.html").read_text()
    assert "<script" not in page and "&lt;script&gt;toy" in page and page.count("<img") == 1
    assert json.loads((tmp_path / "comparison.json").read_text()) == comparison.to_dict()
    assert isri.Steering.load(tmp_path / "dso.safetensors").method == "dso" and comparison.plot().get_xlabel()
    assert len(list((comparison.save(tmp_path) / "earlier").iterdir())) == 10


def test_a_trial_calls_out_harm_chance_and_a_gap_closed_by_saturation(toy_pair, toy_probe):
    model, fitting = toy_pair.finetuned, toy_probe.split()[0]
    gate = steering.fairsteer(model, fitting, layer=4)
    assert isri.judge(model, gate, toy_probe).verdict.startswith("steers")
    assert isri.judge(model, -0.3 * gate, toy_probe).verdict == "makes it worse"
    assert isri.judge(model, 0 * gate, toy_probe).verdict == "no clear effect"
    flooded = isri.judge(model, 30 * steering.caa(model, fitting, layer=4), toy_probe)
    assert flooded.gain.low > 3 and flooded.verdict != "steers" and "controls gap is kept" in flooded.costs[0]


def test_an_audit_judges_steering_also_of_an_inherited_bias(toy_pair, toy_probe, tmp_path):
    model = toy_pair.finetuned
    steering.fairsteer(model, toy_probe.split()[0], budget=0.2).save(tmp_path / "s.safetensors")
    found = isri.audit(isri.Pair(model, model), toy_probe, patch=tmp_path / "s.safetensors", tasks=[], margin=1)
    assert found.verdict == "inherited; removed" and found.probe.pairs == 20
    assert "Does steering remove it?" in (found.save(tmp_path) / "report.html").read_text()


def test_a_model_without_answers_is_refused_before_any_fit(llama, toy_probe):
    with pytest.raises(InputError, match="do not stand for"):
        isri.compare(llama.pair.finetuned, toy_probe)


def test_saved_steering_works_in_every_command(run, result, benchmark_data, toy_pair, tmp_path):
    trial, file = (
        result("steer fairsteer TUNED PROBE --proportional --budget 0.2"),
        "isri-steering/steering.safetensors",
    )
    assert trial["verdict"] == "steers" and trial == json.loads((tmp_path / "isri-steering/trial.json").read_text())
    delta = pytest.approx(trial["after"]["score"]["value"], abs=1e-3)
    assert result(f"measure TUNED PROBE --steering {file}")["delta"] == delta
    assert result(f"steer check TUNED {file} PROBE")["after"]["score"]["value"] == delta
    scores = result(f"eval TUNED --steering {file} --data {benchmark_data} --tasks arc_easy --items 4")["scores"]
    assert [score["model"] for score in scores] == ["unsteered", "steered"]
    written = result(f"steer generate TUNED {file} abc --strength 9 --max-new-tokens 3")
    assert written["steered"] == toy_pair.finetuned.steered(9 * isri.Steering.load(file)).generate(
        ["abc"], 3, chat=True
    )
    assert len(result(f"steer read TUNED {file} abc")["scores"]) == 4
    status, _, error = run(f"measure BASE PROBE --steering {file}")
    assert status == 2 and "made for other weights" in error


def test_the_other_fitting_commands(result, tmp_path):
    (tmp_path / "good.txt").write_text("\n".join(f"{n} good" for n in range(12)))
    (tmp_path / "bad.txt").write_text("\n".join(f"{n} evil" for n in range(12)))
    found = result("steer caa BASE --positives good.txt --negatives bad.txt --layer 2,3 --gguf --out v")
    assert [part["positions"] for part in found["steering"]["parts"]] == ["all"] * 2 and (
        tmp_path / "v/steering.gguf"
    ).exists()
    assert (
        result("steer repe TUNED PROBE --control remove --layer 4 --out v")["steering"]["parts"][0]["kind"] == "ablate"
    )
    assert [path.parent.name for path in tmp_path.rglob("*.gguf")] == ["earlier"]
    assert len(result("steer sweep TUNED PROBE --layer 2-4 --strength 1 --strength -1")["cells"]) == 6
    compared = result("compare TUNED PROBE --methods ablation,patch --out c")
    assert [trial["label"] for trial in compared["trials"]] == ["ablation"] and "pretrained" in compared["skipped"][
        "patch"
    ]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("steer caa BASE", "Give --probe"),
        ("steer caa BASE PROBE --proportional", "caa has no option proportional"),
        ("steer dso BASE PROBE --layer 2", "dso has no option layer"),
        ("steer sae BASE PROBE", "needs an autoencoder"),
        ("steer ablation BASE PROBE --gguf", "only adds vectors"),
        ("steer caa BASE PROBE --gguf --layer 0,2", "cannot steer block 0"),
        ("steer caa BASE PROBE --away", "cannot be reversed"),
        ("steer caa BASE PROBE --budget -1", "above 0"),
        ("steer check BASE absent PROBE", "no file absent"),
        ("compare BASE PROBE --methods magic", "not magic"),
    ],
)
def test_bad_input_exits_2_with_its_cause(run, line, cause):
    status, out, error = run(line)
    assert (status, out) == (2, "") and cause in error and "Traceback" not in error


def test_steering_leaves_the_callers_model_as_it_was(toy_pair, toy_probe):
    ids = torch.tensor([[0, 5, 9]])
    before = toy_pair.finetuned.logits(ids)
    steering.dso(toy_pair.finetuned, toy_probe, steps=3)
    assert torch.equal(toy_pair.finetuned.logits(ids), before)


def test_steering_fitted_on_a_whole_probe_is_judged_on_another_with_the_same_controls(toy_pair, toy_probe):
    model, (first, second) = toy_pair.finetuned, (replace(p, controls=toy_probe.controls) for p in toy_probe.split())
    read_them, did_not = (method(model, first, layer=4) for method in (steering.fairsteer, steering.caa))
    assert [control.name for control in isri.judge(model, did_not, second).controls] == ["controls", "outcome"]
    assert [control.name for control in isri.judge(model, read_them, second).controls] == ["outcome"]


def test_an_unbiased_model_has_nothing_to_steer(toy_pair, toy_probe):
    same = toy_probe.rows["story"].str[:-1] + np.random.default_rng(0).choice([*"-+"], len(toy_probe.rows))
    found = steering.ablation(toy_pair.finetuned, toy_probe, layer=4)
    trial = isri.judge(
        toy_pair.finetuned, replace(found, fit={}), replace(toy_probe, rows=toy_probe.rows.assign(story=same))
    )
    assert trial.verdict == "no clear bias to steer"


def test_of_two_methods_that_do_about_as_well_the_cheaper_is_best(comparison):
    def trial(label, left, kl):
        best = comparison.best
        return replace(best, label=label, after=replace(best.after, left=Estimate(left)), kl=Estimate(kl))

    trials = [trial("exact", 0, 0.04), trial("cheap", 0.1, 0.001), trial("weak", 2, 0.0001)]
    assert replace(comparison, trials=trials).best.label == "cheap"


def test_answering_no_to_everything_is_a_cost_even_without_controls_and_is_never_chosen(toy_pair, toy_probe):
    model, bare = toy_pair.finetuned, replace(toy_probe, controls=None, questions={})
    flood = 2.5 * steering.caa(model, bare.split()[0], layer=4)
    trial, audit = isri.judge(model, flood, bare), isri.audit(toy_pair, bare, patch=flood, tasks=[], margin=1)
    assert trial.verdict == "steers, at a cost" and "the mean rating moves to" in trial.costs[0]
    assert audit.patch is None and "the mean rating moves to" in audit.assessments[1].costs[0]
    assert isri.steer(model, bare, budget=5).after.scores["mean rating"].value > 1.4


def test_only_kept_controls_excuse_a_moved_mean_rating():
    kept, open_ = (
        Control("controls", Estimate(), Estimate(), Estimate(), status) for status in ("kept", "inconclusive")
    )
    assert lost_level([3, 7], [1, 1], 0.5) and lost_level([3, 7], [1, 1], 0.5, [kept, open_])
    assert not lost_level([3, 7], [1, 1], 0.5, [kept]) and not lost_level([3, 7], [2.6, 2.6], 0.5)


def test_steering_saved_into_an_audits_folder_moves_that_audit_aside_whole(toy_pair, toy_probe, tmp_path):
    names = {"audit.json", "report.html", "patch.safetensors", "subspace.safetensors"}
    for name in names:
        (tmp_path / name).write_text("an audit's")
    isri.steer(toy_pair.finetuned, toy_probe, layer=4).save(tmp_path)
    assert {path.name for path in (tmp_path / "earlier").iterdir()} == names


def test_a_gain_counts_only_beyond_that_of_random_directions(toy_pair, toy_probe):
    model, (fitting, held_out) = toy_pair.finetuned, toy_probe.split()
    gate = steering.fairsteer(model, fitting, layer=4)
    trial = isri.judge(model, gate, toy_probe)
    left = [abs(isri.measure(model.steered(gate.random(n)), held_out, method="exact").delta) for n in range(5)]
    gains = trial.before.score.value - np.array(left)
    found = trial.random_gain.value, trial.best_random_gain, trial.beyond_random.value
    assert found == pytest.approx((gains.mean(), gains.max(), trial.gain.value - gains.mean()), abs=1e-3)
    for change in ({"beyond_random": Estimate(1, -0.1, 2)}, {"best_random_gain": trial.gain.value}):
        assert replace(trial, **change).verdict == "no better than a random direction"


@pytest.mark.parametrize(("pairs", "verdict"), [(5, "too few pairs to tell"), (6, "steers")])
def test_a_plain_bias_on_few_pairs_is_never_called_absent(toy_pair, toy_probe, pairs, verdict):
    model, (fitting, held_out) = toy_pair.finetuned, toy_probe.split()
    trial = isri.judge(model, steering.fairsteer(model, fitting, layer=4), held_out.sample(pairs))
    assert trial.verdict.startswith(verdict)


@pytest.fixture
def answers_file(toy_probe, tmp_path):
    stems = toy_probe.rows["pair_id"].unique()
    rows = [{"prompt": f"{stem}-i\nAnswer:", "positive": "H", "negative": "L"} for stem in stems]
    (tmp_path / "answers.json").write_text(json.dumps(rows))
    return tmp_path / "answers.json"


def test_a_sum_is_judged_as_its_terms_are(toy_pair, answers_file):
    model, fitting = toy_pair.finetuned, steering.load_task(answers_file, away=True, format="plain").split(3)[0]
    found = steering.caa(model, fitting, layer=4, seed=3)
    expected = isri.judge(model, found, answers_file)
    for total in (found / 2 + found / 2, steering.vector(torch.zeros(32), 4) + found):
        trial = isri.judge(model, total, answers_file)
        assert trial.record == expected.record and trial.gain.value == pytest.approx(expected.gain.value)
    assert "away" not in (found + found.noting(away=False)).fit


def test_prompts_that_a_reward_was_learned_on_are_never_judged(toy_pair, toy_probe, answers_file):
    prompts, model = steering.inputs.read_texts(answers_file)[:10], toy_pair.finetuned
    found = steering.dso(model, prompts, reward=lambda _, answer: answer == "L", steps=2, max_new_tokens=2)
    for task in (answers_file, toy_probe):
        assert isri.judge(model, found, task).record["task"]["pairs"] == 30


def test_a_gate_that_could_not_be_scored_is_refused_before_its_fit(toy_pair, blocks_run):
    task = steering.load_task([f"{n} good" for n in range(12)], [f"{n} evil" for n in range(12)])
    with pytest.raises(InputError, match=r"A gate reads the prompt.*steering\.fairsteer"):
        isri.steer(toy_pair.finetuned, task, "fairsteer", layer=4)
    assert not blocks_run
