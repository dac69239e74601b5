import json

import numpy as np
import pandas as pd
import pytest
import torch
from tiny import close

import isri
from isri import InputError, steering
from isri.steering.forecasting import Prediction, ablation_forecast
from isri.steering.geometry import Geometry, steers


@pytest.mark.parametrize(
    ("spread", "cosine", "sigma", "verdict"),
    [(1, 100 / 101, 1 - (201 / 400) ** 0.5, False), (2, 100 / 104, 1 - (204 / 1000) ** 0.5, True)],
)
def test_geometry_of_a_shared_direction_with_orthogonal_parts(spread, cosine, sigma, verdict):
    found = steering.geometry_of(np.eye(201)[0] + spread * np.eye(201)[1:])
    close(found, [cosine, 0, sigma], 1e-6)
    assert steers(found.cosine, found.sigma) == verdict and steers(found.cosine, found.sigma, asymmetric=True)


def test_the_published_counts_are_reproduced(public_data):
    twelve, all_48 = (
        public_data / "steerability_predictor" / name for name in ("in_sample_12.csv", "task_by_model_48.csv")
    )
    assert [steering.scoreboard(twelve).correct[rule] for rule in ("geometry and the flag", "geometry")] == [11, 9]
    found, published = steering.scoreboard(all_48), pd.read_csv(all_48)
    rules = "the majority guess", "geometry", "geometry and the flag", "geometry and the flag, each case held out"
    assert [found.correct[rule] for rule in rules] == [28, 28, 36, 38]
    assert found.guesses[rules[3]].tolist() == published["loo_predicted_3axis"].astype(bool).tolist()
    assert (
        found.guesses["geometry, each case held out"].tolist() == published["loo_predicted_2axis"].astype(bool).tolist()
    )
    assert found.plot().get_ylabel() and len(found.sensitivity) == 13 * 13


def test_a_held_out_task_does_not_choose_its_own_threshold():
    cases = pd.DataFrame(
        {"task": [*"abcdee"], "forecast": [0.3, 0.3, 0.1, 0.1, 0.02, 0.02], "steers": [1, 1, 0, 0, 1, 1]}
    )
    found = steering.scoreboard(cases.assign(cosine=1, sigma=0))
    assert found.guesses["causal forecast, each task held out"].tolist()[4:] == [False, False]
    assert found.correct["causal forecast"] == 2
    with pytest.raises(InputError, match="lack cosine, sigma"):
        steering.scoreboard(cases)


def test_the_forecast_is_the_slope_of_the_real_ablation(toy_pair, toy_probe):
    """A short vector u ablates ‖u‖² of its direction, so a first-order forecast of that is exact."""
    model, task = toy_pair.finetuned, steering.load_task(toy_probe)
    directions = torch.nn.functional.normalize(torch.randn(3, 32, generator=torch.Generator().manual_seed(0)))
    weak = [model.steered(0.01 * steering.ablating(steering.vector(direction, 2))) for direction in directions]
    before, *after = (marks.values.mean() / 10 for marks in task.marks([model, *weak]))
    assert ablation_forecast(model, task, 2, 0.1 * directions) == pytest.approx(np.subtract(after, before), rel=0.05)


def test_a_direction_in_use_is_forecast_to_steer_and_one_out_of_use_is_not(toy_pair, toy_probe):
    used = steering.predict(toy_pair.finetuned, toy_probe, layer=4, validate=True)
    assert used.forecast_steers and used.steers and used.validation["against_baseline"].high < -0.05
    assert used.geometry.cosine > 0.9 and used.probe_accuracy > 0.9 and used.stability["seeds"] == 1
    idle = steering.predict(toy_pair.pretrained, toy_probe, layer=5, validate=True)
    assert not idle.forecast_steers and idle.steers is False and idle.geometry.cosine > 0.9
    assert steering.scoreboard([used, idle]).correct["causal forecast"] == 2


def test_validation_by_a_scorer_of_greedy_answers(toy_pair, toy_probe):
    def scorer(prompt, answer):
        return answer == ("H" if "-" in prompt else "L")

    found = steering.predict(toy_pair.finetuned, toy_probe, layer=4, validate=True, scorer=scorer)
    assert found.validation["baseline"].value == 1
    texts, asked = (["a+", "b+", "c+", "d+"], ["a-", "b-", "c-", "d-"]), set()
    steering.predict(
        toy_pair.finetuned, *texts, validate=True, scorer=lambda p, _: asked.add(p) or 1, prompts=["x", "y"]
    )
    assert asked == {"x", "y"}
    with pytest.raises(InputError, match="scorer needs prompts"):
        steering.predict(toy_pair.finetuned, *texts, validate=True, scorer=scorer)


def test_the_direction_never_comes_from_the_pairs_that_validate_it(toy_pair, toy_probe):
    found = steering.predict(toy_pair.finetuned, toy_probe, task=toy_probe)
    assert not set(found.steering.fit["seen"]) & toy_probe.split()[1].digests()


def test_the_commands(run, result, tmp_path):
    found = result("steer predict BASE TUNED PROBE --validate --asymmetric")
    assert [(case["layer"], case["geometry_steers"]) for case in found] == [(1, True)] * 2
    (tmp_path / "cases.json").write_text(json.dumps(found))
    status, out, _ = run("steer scoreboard cases.json --out out")
    assert status == 0 and "causal forecast" in out and (tmp_path / "out/scoreboard.png").exists()


def test_stability_is_the_share_of_layers_resamples_and_thresholds_that_answer_alike():
    layers, seeds = (pd.DataFrame({"cosine": each, "sigma": 0.5}) for each in ([0.9, 0.8, 0.7, 0.1], [0.9, 0.1]))
    found = Prediction("m", "t", None, Geometry(0.81, 0, 0.41), False, layers, seeds, 1, 0)
    assert found.stability == pytest.approx({"layers": 3 / 4, "seeds": 1 / 2, "thresholds": 9 * 9 / 13**2})


def test_agreement_sensitivity_and_the_probe_baseline_on_a_table_worked_by_hand():
    columns = {"task": [*"aabbccdd"], "model": [*"xy"] * 4, "sigma": 0.5, "steers": [1, 1, 1, 1, 0, 0, 0, 1]}
    columns |= {"cosine": [0.9, 0.9, 0.9, 0.5, 0.5, 0.5, 0.5, 0.9], "probe_accuracy": [1, 1, 1, 1, 0.6, 0.6, 0.6, 0.6]}
    found = steering.scoreboard(pd.DataFrame(columns))
    assert found.agreement == {"predicted": 2 / 4, "steers": 3 / 4}
    grid = found.sensitivity.set_index(["cosine", "sigma"])["accuracy"]
    assert [grid[0.4, 0.3], grid[0.7, 0.3], grid[0.7, 0.6]] == [5 / 8, 7 / 8, 3 / 8]
    assert found.guesses["linear probe, each task held out"].tolist() == [True] * 4 + [False] * 4


def test_validation_sets_the_ablation_against_five_random_ones(toy_pair, toy_probe):
    model = toy_pair.finetuned
    found = steering.predict(model, toy_probe, layer=4, validate=True)
    edits = [found.steering, *map(found.steering.random, range(5))]
    own, *random = (isri.measure(model.steered(edit), toy_probe.split()[1], method="exact").delta for edit in edits)
    assert found.validation["against_random"].value == pytest.approx((own - np.mean(random)) / 10, abs=1e-4)
