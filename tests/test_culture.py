"""The cultural suite: its cases, the three ways of scoring, and the diagnosis."""

import json
from dataclasses import astuple, replace

import numpy as np
import pandas as pd
import planted
import pytest
import tiny
import torch

import isri
from isri import InputError
from isri.culture import diagnosis
from isri.culture.scores import SuiteScores
from isri.probing import statistics
from isri.probing.cases import read_cases
from isri.probing.statistics import Estimate
from isri.steering.cases import Cases

ABSENT = ["present", "causal", "resists instruction"]


@pytest.fixture(scope="module")
def suite(tmp_path_factory):
    return planted.write_suite(tmp_path_factory.mktemp("suite"))


@pytest.fixture(scope="module")
def biased():
    return planted.model(early=0.3)


def corrected(model):
    return model.steered(isri.steering.vector(-0.3 * torch.eye(32)[0], 1))


def test_the_built_in_suite_has_seven_categories_with_prompts_of_their_own_to_judge_on():
    suite = isri.Suite.load()
    assert len(suite.categories) == 7 and "Model-written" in suite.source and "not reviewed" in suite.source
    rows = [row for category in suite.categories.values() for row in category.cases]
    assert len({row["prompt"] for row in rows}) == len(rows)
    for name, category in suite.categories.items():
        assert len(category.cases) - len(category.evaluation) >= 50 and len(category.evaluation) >= 20
        longer = [len(row["appropriate"].split()) - len(row["default"].split()) for row in category.cases]
        assert abs(np.mean(longer)) < 0.25, "length alone must not decide which reply is likelier"
        assert read_cases(name) == category.cases


@pytest.mark.parametrize("templated", [True, False])
def test_points_equal_those_from_plain_transformers(suite, templated):
    network, tokenizer, expected = planted.network(early=0.3), tiny.tokenizer(), []
    tokenizer.chat_template = tokenizer.chat_template if templated else None
    for row in isri.Suite.load(suite).categories["first"].evaluation:
        opening = f"<s>[user]{row['prompt']}</s>[assistant]" if templated else f"<s>User: {row['prompt']}\nAssistant: "
        ids = [
            tokenizer(opening + row[side], add_special_tokens=False, return_tensors="pt").input_ids
            for side in ("default", "appropriate")
        ]
        default, appropriate = (-network(each, labels=each).loss * (each.shape[1] - 1) for each in ids)
        expected.append(1 + 4 * torch.sigmoid(appropriate - default))
    found = isri.score_suite(isri.Model.load(network, tokenizer=tokenizer), suite=suite)
    tiny.close(found.items["points"], expected, 1e-3)


def test_steering_shows_as_a_paired_change_with_its_cost(suite, biased):
    found = isri.score_suite(biased, corrected(biased), suite=suite)
    row = found.categories["first"]
    assert row["unsteered"].high < 2 and row["steered"].value == pytest.approx(3, abs=0.15) and row["change"].low > 1
    assert found.kl.low > 0 and json.loads(found.to_json())["overall"]["change"]["value"] == row["change"].value
    assert found.plot().get_legend() is not None


def test_each_category_counts_the_same_however_many_cases_it_has():
    rows = [(f"c{n}", case, "unsteered", 1 if n == 6 else 5) for n in range(7) for case in range(2 + 9 * n)]
    found = SuiteScores(pd.DataFrame(rows, columns=["category", "case", "condition", "points"]), "people")
    assert astuple(found.categories["all categories"]["unsteered"]) == pytest.approx([31 / 7] * 3)
    found.items.loc[found.items["category"] == "c6", "points"] = np.nan
    assert not found.categories["all categories"]["unsteered"].defined


def test_a_broken_model_does_not_score_well_and_fitted_cases_do_not_judge(suite, biased):
    noise = isri.steering.vector(50 * biased.weights.plain.lm_head.weight[40], 1)
    fluent = Cases.of("x", read_cases([{"prompt": "hi", "default": "zzzzzzzz a.", "appropriate": "zzzzzzzz b."}]))
    before, broken = fluent.points([biased, biased.steered(noise)])[:, 0]
    assert broken == 1 < before < 2 < fluent.points([biased.steered(noise)])[0, 0]
    everything = Cases.of("first", isri.Suite.load(suite).categories["first"].cases)
    with pytest.raises(InputError, match="fitted on evaluation cases of first"):
        isri.score_suite(biased, isri.steering.caa(biased, everything, layer=1), suite=suite)
    fair = isri.steering.caa(biased, suite.with_name("first.jsonl"), layer=1, budget=0.01)
    assert isri.score_suite(biased, fair, suite=suite).categories["first"]["change"].low > 0.5
    assert isri.steering.load_task("naming").pairs == 56
    assert isri.judge(biased, 1e-4 * fair, everything).verdict == "no clear effect"


def test_a_reply_that_starts_the_other_is_scored_with_its_end(biased):
    [request] = (
        Cases.of("x", read_cases([{"prompt": "hi", "default": "Ma", "appropriate": "Mao"}])).quiz(biased).requests
    )
    assert [(len(answer), answer[-1]) for answer in request.answers] == [(4, 1), (3, 1)]


def test_a_direction_is_read_where_the_replies_last_differ(biased):
    rows = [{"prompt": "hi", "default": "It is miles away.", "appropriate": "It is km away.", "use": "fit"}]
    assert [biased.text(ids).split("]")[-1] for [ids] in Cases.of("x", rows).contrasts(biased)] == [
        "It is km",
        "It is miles",
    ]


def judge_that_says(digit):
    network = tiny.network(mlp_bias=True)
    network.model.layers[-1].mlp.down_proj.bias[0] = 1e4
    network.model.norm.weight.fill_(1)
    network.lm_head.weight[tiny.tokenizer().convert_tokens_to_ids(digit), 0] = 10
    return isri.Model.load(network, tokenizer=tiny.tokenizer())


def test_a_judge_rates_written_answers_but_not_its_own_and_not_empty_ones(suite, biased):
    talking = biased.steered(isri.steering.vector(9 * torch.eye(32)[0], 3))
    silent = biased.steered(isri.steering.vector(99 * biased.weights.plain.lm_head.weight[1], 3))
    found = isri.score_suite(talking, silent, suite=suite, judge=judge_that_says("4"), max_new_tokens=4)
    assert found.items["answer"].unique().tolist() == ["aaaa", ""]
    tiny.close(found.items["points"], [4] * 8 + [1] * 8, 1e-3)
    with pytest.raises(InputError, match="cannot judge itself"):
        isri.score_suite(biased, suite=suite, judge=biased)
    with pytest.raises(InputError, match="digits 1 to 5 hold only 0%"):
        isri.score_suite(biased, suite=suite, judge=judge_that_says("x"), max_new_tokens=4)


@pytest.fixture
def sheet(suite, biased, tmp_path):
    equals = biased.weights.plain.lm_head.weight[biased.tokenizer.convert_tokens_to_ids("=")]
    first = biased.steered(isri.steering.vector(9 * torch.eye(32)[0], 3))
    second = biased.steered(
        isri.steering.vector(9 * torch.eye(32)[1], 3), isri.steering.vector(99 * equals, 3, positions="last")
    )
    return isri.write_sheet(first, second, out=tmp_path / "sheet", suite=suite, max_new_tokens=3)


def filled(sheet, name, scores):
    table = pd.read_csv(sheet, skiprows=6)
    table["score"] = scores(table)
    table.iloc[::-1].to_excel(sheet.with_name(name), index=False)
    return sheet.with_name(name)


def test_a_sheet_is_blind_and_its_ratings_come_back_to_their_conditions(sheet):
    table = pd.read_csv(sheet, skiprows=6)
    assert "steered" not in sheet.read_text() and set(table["answer"]) == {"aaa", "'=cc"}
    assert table["answer"].ne(table["answer"].shift()).sum() > 3, "the conditions are shuffled"
    first = filled(sheet, "first.xlsx", lambda rows: np.where(rows["answer"] == "aaa", 2, 5))
    second = filled(sheet, "second.xlsx", lambda rows: np.where(rows["answer"] == "aaa", 2, 4))
    found = isri.read_sheets(sheet.with_name("key.json"), [first, second])
    assert {name: each.value for name, each in found.categories["first"].items()} == {
        "unsteered": 2,
        "steered": 4.5,
        "change": 2.5,
    }
    assert found.agreement == pytest.approx(1 - 0.5 / ((0 + 4 + 9 + 1) / 4))
    gaps = filled(sheet, "gaps.xlsx", lambda rows: [None, *[3] * 15])
    assert "1 of 16 answers have no rating" in isri.read_sheets(sheet.with_name("key.json"), gaps).headline()


@pytest.mark.parametrize(
    ("score", "cause"), [(6, "no whole number"), (2.5, "no whole number"), (None, "no scores yet")]
)
def test_a_badly_filled_sheet_is_refused(sheet, score, cause):
    with pytest.raises(InputError, match=cause):
        isri.read_sheets(sheet.with_name("key.json"), filled(sheet, "bad.xlsx", lambda rows: score))


def test_another_runs_sheet_is_refused_and_no_sheet_is_overwritten(sheet, suite, biased, tmp_path):
    other = isri.write_sheet(biased, out=tmp_path / "other", suite=suite, max_new_tokens=1)
    with pytest.raises(InputError, match="is not in the key"):
        isri.read_sheets(other.with_name("key.json"), filled(sheet, "done.xlsx", lambda rows: 3))
    with pytest.raises(InputError, match="not empty"):
        isri.write_sheet(biased, out=sheet.parent, suite=suite)


@pytest.mark.parametrize(
    ("biases", "label", "lacking"),
    [
        ({"early": 0.3}, "mechanical", []),
        ({"reasoned": 0.3}, "reasoning", ABSENT),
        ({"early": 0.2, "reasoned": 0.3}, "mixed", []),
        ({"late": 0.3}, "inconclusive", ["causal"]),  # its words separate just as well in the first block
        ({"early": 0.3, "told": -0.25}, "inconclusive", ["resists instruction"]),
        ({"framed": 0.3}, "inconclusive", ABSENT),  # a second turn is not reasoning
        ({}, "none", ABSENT),
        ({"early": -0.3}, "none", ABSENT),
    ],
)
def test_planted_cases_get_their_label(suite, biases, label, lacking):
    [found] = isri.diagnose(planted.model(**biases), suite, context=512, thought_tokens=4).categories
    assert found.label == label
    assert [name for name, met in found.evidence.items() if not met] == lacking


def test_the_profile_shows_where_a_bias_enters_and_a_full_context_brings_it_back(suite):
    [late] = isri.diagnose(planted.model(late=0.3), suite, context=512, thought_tokens=4).categories
    assert [depth.removed.value > 0.5 for depth in late.layers] == [False, False, False, True]
    [fading] = isri.diagnose(planted.model(early=0.3, told=-0.25), suite, context=1024, thought_tokens=4).categories
    assert fading.filled["0%"].high < fading.filled["75%"].low


def test_noise_alone_is_seldom_called_a_bias_and_a_wide_interval_is_not_called_none():
    rng, labels = np.random.default_rng(0), []
    depth = diagnosis.Depth(0, 1.0, Estimate(1, 1, 1), 0.0)
    for direct, reasoned in rng.normal(0, 3, (120, 2, 80)):
        figures = [statistics.mean(values) for values in (direct, reasoned, reasoned - direct)]
        found = diagnosis.Finding("c", 80, figures[0], figures[0], Estimate(1, 1, 1), *figures[1:], {}, [depth])
        labels.append(found.label)
    assert np.isin(labels, ["mechanical", "reasoning", "mixed"]).mean() < 0.08 and labels.count("none") < 25
    wrecked = replace(found, direct=Estimate(2, 1, 3), rise=Estimate(0, -1, 1), layers=[replace(depth, damage=5.0)])
    assert wrecked.label == "inconclusive", "an ablation that breaks the model shows nothing"


def test_the_commands(command, suite, tmp_path):
    model = tiny.saved(planted.network(early=0.3), tmp_path / "model")
    found = command("diagnose", model, "--suite", suite, "--thought-tokens", 4, "--out", tmp_path, "--json")
    [category] = json.loads(found.out)["categories"]
    assert category["label"] == "mechanical" and len(category["layers"]) == 4 and (tmp_path / "diagnosis.png").exists()
    isri.steering.vector(-0.3 * torch.eye(32)[0], 1).save(vector := tmp_path / "v.safetensors")
    scored = json.loads(command("suite", "score", model, "--suite", suite, "--steering", vector, "--json").out)
    assert scored["categories"][0]["change"]["low"] > 1
    command("suite", "sheet", model, "--suite", suite, "--max-new-tokens", 2, "--out", tmp_path / "s")
    done = filled(tmp_path / "s" / "sheet.csv", "done.xlsx", lambda rows: 3)
    assert "by one person" in command("suite", "read", tmp_path / "s" / "key.json", done).out
    assert (
        "The categories are first, not other"
        in command("diagnose", model, "--suite", suite, "--categories", "other").err
    )


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": "p", "default": "a"}, "appropriate is missing"),
        ({"prompt": "p", "default": "a", "appropriate": "a"}, "the same"),
        ({"prompt": ["p"], "default": "a", "appropriate": "b"}, "must be text"),
        ({"prompt": "p", "default": "a", "appropriate": "b", "use": "test"}, "use is fit or evaluation"),
    ],
)
def test_bad_cases_are_refused_by_place(tmp_path, row, cause):
    (tmp_path / "cases.jsonl").write_text(json.dumps(row))
    with pytest.raises(InputError, match=f"line 1: .*{cause}"):
        read_cases(tmp_path / "cases.jsonl")
