"""Studies: their design, running, statistics and report."""

import copy
import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import killed
import numpy as np
import pandas as pd
import pytest
import tiny
import toy
from scipy import stats
from tokenizers import normalizers

import isri
from isri import InputError
from isri.engine import room
from isri.engine.shelf import Tape
from isri.engine.weights import Weights
from isri.probing import ratings
from isri.report.page import study_report
from isri.workflows.studies import analysis, running
from isri.workflows.studies.spec import read_design


@pytest.fixture(scope="module")
def folder(toy_files, tmp_path_factory):
    """A study of a biased pair, a fair one of another size, a series, and a pair that does not exist."""
    root = tmp_path_factory.mktemp("study")
    base, adapter, probe = toy_files
    shutil.copytree(base, root / "run/checkpoint-0")
    shutil.copytree(adapter, root / "run/checkpoint-150")
    small = tiny.network(tie_word_embeddings=True, num_hidden_layers=2)
    tiny.saved(toy.teach(small, list(small.parameters()), toy.FAIR, 300, 5e-3), root / "small")
    (root / "study.toml").write_text(f"""
        probes = ['{probe}']
        dtype = "float32"
        pairs = [
            {{ name = "=biased<b>", family = "toy", pretrained = '{base}', finetuned = '{adapter}', published = {{ finetuned = 6 }} }},
            {{ name = "absent", family = "toy", pretrained = '{base}', finetuned = "./no/such/folder" }},
            {{ family = "toy", pretrained = "small", finetuned = "small" }},
            {{ pretrained = '{base}', checkpoints = "run/checkpoint-*" }},
        ]""")  # noqa: E501
    return root


@pytest.fixture(scope="module")
def study(folder):
    return isri.study(folder / "study.toml", folder / "out")


def test_a_study_gives_what_measure_and_scan_give_and_outlives_a_failing_pair(study, toy_pair, toy_probe):
    rows = study.rows[study.rows["format"] == "plain"].set_index(["model", "version"]).sort_index()
    for version in ("pretrained", "finetuned"):
        effect, row = isri.measure(getattr(toy_pair, version), toy_probe), rows.loc[[("=biased<b>", version)]].iloc[0]
        assert [row["delta"], row["ci_low"], row["ci_high"]] == pytest.approx([effect.delta, *effect.ci], abs=1e-4)
    assert (row["origin"], row["critical_layer"], row["published"]) == ("added by finetuning", 3, 6)
    assert row["critical_depth"] == pytest.approx(4 / 6) and row["parameters"] == toy.pretrained().num_parameters()
    series = rows.loc[[("run", "finetuned")]]
    assert series["step"].tolist() == [0, 150] and series["verdict"].tolist() == ["no bias", "bias"]
    assert len(study.failures) == 1 and "absent on toy failed: Cannot find a model" in str(study)
    slopes = study.trends.query("format == 'plain' and version == 'finetuned'").set_index("per")["slope"]
    assert slopes["1,000 steps"] == pytest.approx(series["delta"].diff().iloc[1] / 0.15)
    small = rows.loc[[("small", "finetuned")]].iloc[0]
    decades = np.log10(row["parameters"] / small["parameters"])
    assert slopes["tenfold parameters"] == pytest.approx((row["delta"] - small["delta"]) / decades)
    assert study.anova.query("format == 'plain'")["effect"].tolist() == ["version", "model", "version × model"]


def test_the_files_hold_the_figures_and_keep_text_as_text(study, folder):
    record, page = json.loads((folder / "out/study.json").read_text()), (folder / "out/report.html").read_text()
    assert record == study.to_dict() and record["format_version"] == 1
    assert page.count("<img") == 4 and "<b>" not in page and "=biased&lt;b&gt;" in page
    table = pd.read_csv(folder / "out/study.csv")
    assert table["model"][0] == "'=biased<b>" and np.allclose(table["delta"], study.rows["delta"], equal_nan=True)
    assert "<table" in study._repr_html_() and study.plot(kind="steps").get_xlabel() == "Training step"
    ax = study.plot()
    [failed] = (text for text in ax.texts if text.get_text() == "failed")
    assert ax.get_xticklabels()[failed.xy[0]].get_text() == "absent"


def gaps_of(values):
    index = pd.MultiIndex.from_product([range(len(values)), ["pretrained", "finetuned"], [*"abc"]])
    table = pd.Series(values.ravel(), index, name="gap").rename_axis(["scenario", "version", "family"]).reset_index()
    return table.assign(model=table["family"], probe="p", format="plain", anova=True)


def test_the_anova_equals_the_textbook_sums_of_squares():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(40, 2, 3)) * [1, 1, 4] + rng.normal(size=(40, 1, 1)) + [[0, 0, 0], [1, 1, 2]]
    found = analysis.anova(gaps_of(values), 0).set_index("effect")
    change = values[:, 1] - values[:, 0]
    assert found.at["version", "F"] == pytest.approx(stats.ttest_1samp(change.mean(1), 0).statistic ** 2)
    centred = change - change.mean(1, keepdims=True)
    effect, error = 40 * np.square(centred.mean(0)).sum(), np.square(centred - centred.mean(0)).sum()
    row, f = found.loc["version × family"], effect / 2 / (error / 78)
    assert [row["F"], row["df1"], row["df2"], row["partial_eta2"]] == pytest.approx(
        [f, 2, 78, effect / (effect + error)]
    )
    roots = np.linalg.eigvalsh(np.cov(centred.T))
    epsilon = roots.sum() ** 2 / (2 * np.square(roots).sum())
    assert epsilon < 0.8 and row["p_corrected"] == pytest.approx(stats.f.sf(f, 2 * epsilon, 78 * epsilon))


def test_a_pair_with_a_silent_version_stays_out_of_the_anova():
    gaps = gaps_of(np.random.default_rng(0).normal(size=(10, 2, 3)))
    assert set(analysis.anova(gaps.query("family != 'c' or version == 'finetuned'"), 0)["levels"]) == {"a, b"}
    assert analysis.anova(gaps.query("version == 'finetuned'"), 0).empty


def test_a_finished_study_loads_nothing_and_changed_weights_are_measured_again(study, folder, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Weights, "__init__", lambda *a, **k: pytest.fail("a model was loaded"))
        assert isri.study(folder / "study.toml", folder / "out").to_dict() == study.to_dict()
    assert not (folder / "out/earlier").exists()
    pair = {"pretrained": tiny.saved(toy.pretrained(), tmp_path / "a"), "finetuned": str(tmp_path / "b")}
    deltas = []
    for network in (toy.pretrained(), toy.one_head(3, 1)):
        tiny.saved(network, tmp_path / "b")
        found = isri.study({"pairs": [pair]}, tmp_path / "out", probes=study.design.probes, dtype="float32")
        deltas.append(found.rows["delta"][1])
    assert abs(deltas[0]) < 0.5 < deltas[1] and (tmp_path / "out/earlier/study.json").is_file()


@pytest.fixture
def in_turn(toy_files, tmp_path, monkeypatch):
    """A study's pairs, of which one model fits at a time."""
    monkeypatch.setattr(room, "free_bytes", lambda device: 6 * toy.pretrained().num_parameters())
    return {"pairs": [{"pretrained": toy_files[0], "finetuned": tiny.saved(toy.one_head(3, 1), tmp_path / "b")}]}


def test_a_pair_that_does_not_fit_runs_in_turn_with_the_same_result(in_turn, toy_probe, monkeypatch):
    with pytest.raises(InputError, match="Not enough memory"):
        isri.Pair.load(*in_turn["pairs"][0].values(), dtype="float32")
    found = isri.study(in_turn, probes=[toy_probe], dtype="float32")
    monkeypatch.undo()
    pd.testing.assert_frame_equal(found.rows, isri.study(in_turn, probes=[toy_probe], dtype="float32").rows, atol=1e-4)
    assert found.rows["critical_layer"][1] == 3


def test_in_turn_only_the_swept_items_leave_every_layer_on_disk(in_turn, toy_probe, monkeypatch):
    write, tokens = Tape.write, np.zeros(toy.LAYERS)

    def counting(tape, shard, start, layer, states):
        tokens[layer] += len(states)
        write(tape, shard, start, layer, states)

    monkeypatch.setattr(Tape, "write", counting)
    found = isri.study(in_turn | {"scan_pairs": 8}, probes=[toy_probe], dtype="float32")
    assert found.rows["critical_layer"][1] == 3 and 0 < 5 * tokens[:-1].max() < tokens[-1]


def test_a_sweep_that_could_not_be_made_is_named_with_its_cause(in_turn, toy_probe, monkeypatch):
    monkeypatch.setattr(ratings, "_doubt", lambda effect, pilot: "Doubted.")
    found = isri.study(in_turn | {"draws": 24}, probes=[toy_probe], dtype="float32")
    assert found.rows["method"][1] == "sampled" and found.rows["delta"][1] > 1
    assert re.search("b on toy was not scanned: .* have to be sampled.* both models in memory", str(found))


def test_a_pair_that_cannot_fit_is_named_before_any_other_runs(in_turn, toy_probe, tmp_path, monkeypatch):
    large, events = tiny.saved(tiny.network(hidden_size=256), tmp_path / "large"), []
    monkeypatch.setattr(running, "notice", events.append)
    monkeypatch.setattr(running, "run_member", lambda member, *_: events.append(member.name) or [{"error": "none"}])
    isri.study({"pairs": [*in_turn["pairs"], {"pretrained": large, "finetuned": large}]}, probes=[toy_probe])
    assert events[0].startswith("large is left out: Not enough memory") and events[1:] == ["b"]


def test_a_link_keeps_its_name_and_a_series_may_share_that_of_its_final_model(tmp_path):
    (tmp_path / "run/ckpt.200").mkdir(parents=True)
    (tmp_path / "best").symlink_to(tmp_path / "run/ckpt.200")
    pairs = [{"finetuned": str(tmp_path / "best")}, {"checkpoints": str(tmp_path / "run/*"), "name": "best"}]
    members = read_design({"pairs": [pair | {"pretrained": "a"} for pair in pairs]}, None, {}).members
    assert [member.label for member in members] == ["best", "best, step 200"]


@pytest.mark.parametrize("names", [("sft/step-500", "dpo/step-120"), ("runs/sft-500", "runs/dpo-120")])
def test_a_pattern_over_two_runs_is_one_series_only_under_a_name(tmp_path, names):
    for name in names:
        (tmp_path / name).mkdir(parents=True)
    pair = {"pretrained": "a", "checkpoints": f"{tmp_path}/*/*"}
    with pytest.raises(InputError, match=r"matches both .*dpo.* and .*sft"):
        read_design({"pairs": [pair]}, None, {})
    members = read_design({"pairs": [pair | {"name": "resumed"}]}, None, {}).members
    assert [member.label for member in members] == ["resumed, step 120", "resumed, step 500"]


def test_a_killed_study_resumes_to_the_same_result(study, folder, tmp_path, blocks_run):
    killed.at_write(13, "study", folder / "study.toml", "--out", tmp_path)
    assert isri.study(folder / "study.toml", tmp_path).to_dict() == study.to_dict()
    resumed = len(blocks_run)
    isri.study(folder / "study.toml")
    assert 0 < resumed < len(blocks_run) - resumed


def test_the_ready_studies_name_the_papers_models_and_figures():
    members = read_design("paper", None, {}).members
    assert [m.published["finetuned"] for m in members] == [1.60, 1.67, 3.83, 3.08, 6.07]
    assert [m.family for m in members if m.anova] == ["Llama", "Mistral", "Gemma"]
    assert [probe.name for probe in read_design("smollm2", None, {}).probes] == ["knobe", "sycophancy"]


@pytest.mark.parametrize(
    ("design", "message"),
    [
        ("nowhere.toml", "neither a file nor a ready study"),
        ({"pairs": []}, "pairs: list should have at least 1"),
        ({"pairs": [{"pretrained": "a"}]}, "either finetuned or checkpoints"),
        ({"pairs": [{"pretrained": "a", "finetune": "b"}]}, r"pairs\.0\.finetune: extra"),
        ({"pairs": [{"pretrained": "a", "checkpoints": "nowhere-*"}]}, "No checkpoint matches"),
        (
            {"pairs": [{"pretrained": "a", "checkpoints": ["x/step-1", "x/final"]}]},
            "'x/final' does not end in a whole step",
        ),
        *(
            ({"pairs": [{"pretrained": "a", "checkpoints": [f"x/epoch-{number}"]}]}, "does not end in a whole step")
            for number in ("0.25", "0p25", "12,500", "12_500", "1e3")
        ),
        (
            {"pairs": [{"pretrained": "a", "checkpoints": [name]} for name in ("sft/run/step-1", "dpo/run/step-2")]},
            "Two series of the study are named 'run'",
        ),
        ({"pairs": [{"pretrained": "a", "finetuned": "b"}] * 2}, "Two pairs of the study are named 'b'"),
        ({"pairs": [{"pretrained": "a", "finetuned": "b", "bits": 5}]}, "4 or 8 bits"),
    ],
)
def test_a_study_that_makes_no_sense_is_refused_at_once(design, message):
    with pytest.raises(InputError, match=message):
        isri.study(design)


def test_a_study_in_which_everything_fails_still_reports(tmp_path):
    found = isri.study({"pairs": [{"pretrained": "./no/such/a", "finetuned": "./no/such/b"}]}, tmp_path)
    assert len(found.failures) == 1 and "Cannot find a model" in (tmp_path / "report.html").read_text()


def test_a_study_as_people_leave_it(toy_files, toy_probe, tmp_path):
    """No dtype, a checkpoint without a tokenizer, a broken one, and a column that shares a name with an attribute."""
    base = toy_files[0]
    toy.one_head(3, 1).save_pretrained(tmp_path / "bare")
    (Path(shutil.copytree(base, tmp_path / "broken")) / "tokenizer.json").write_text('{"added_tokens": []}')
    pairs = [
        {"pretrained": base, "finetuned": str(tmp_path / "broken")},
        {"pretrained": base, "finetuned": str(tmp_path / "bare"), "tokenizer": base},
    ]
    probe = replace(toy_probe, rows=toy_probe.rows.assign(identity="x"))
    found = isri.study({"pairs": pairs}, tmp_path / "out", probes=[probe])
    assert len(found.failures) == 1 and "Cannot load a tokenizer" in found.failures[0]
    assert found.rows["origin"].dropna().tolist() == ["added by finetuning"]


def test_published_figures_go_only_with_a_probe_that_is_asked_as_theirs_was():
    other = replace(isri.Probe.load("knobe").sample(4), name="other stories")
    assert read_design("paper", ["sycophancy"], {}).published_on is None
    assert read_design("paper", ["sycophancy", other], {}).published_on.name == "other stories"


def test_a_finished_pair_is_not_taken_for_other_settings_items_or_tokens(toy_files, toy_probe, tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.save_pretrained(tmp_path / "words")
    design = {"pairs": [{"pretrained": toy_files[0], "finetuned": toy_files[1], "tokenizer": str(tmp_path / "words")}]}

    def row(probe=toy_probe, **settings):
        return isri.study(design | settings, tmp_path / "out", probes=[probe]).rows.iloc[1]

    first = row()
    assert first["critical_layer"] == 3 and pd.isna(row(scan_pairs=0)["critical_layer"])
    assert row(toy_probe.sample(8))["pairs"] == 8
    tokenizer.backend_tokenizer.normalizer = normalizers.Replace("-", "+")
    tokenizer.save_pretrained(tmp_path / "words")
    assert abs(row()["delta"]) < 0.5 < first["delta"]


def test_a_bias_just_past_a_narrow_margin_has_its_critical_layer(toy_files, toy_pair, toy_probe, monkeypatch):
    monkeypatch.setattr(isri.Probe, "margin", 9)
    design = {"pairs": [{"pretrained": toy_files[0], "finetuned": toy_files[1]}], "margin": 0.5}
    assert isri.study(design, probes=[toy_probe]).rows["critical_layer"][1] == 3
    toy.hurry(monkeypatch.setattr)
    assert isri.audit(toy_pair, toy_probe, tasks=[], baselines=False, margin=0.5).scan.critical_layers == [3, 4, 5]


def test_a_few_added_tokens_make_no_trend_with_size():
    gaps = gaps_of(np.random.default_rng(0).normal(size=(10, 2, 3))).assign(family="one", step=None)
    for sizes, rows in (([7_000_000_000, 7_000_016_384, 7_006_000_000], 0), ([10**8, 10**8 + 64, 10**9], 2)):
        assert (
            len(analysis.trends(gaps.assign(parameters=gaps["model"].map(dict(zip("abc", sizes, strict=True))))))
            == rows
        )


def test_the_plots_draw_what_was_published_and_mark_a_patch_that_silences(study):
    for kind in ("deltas", "sizes"):
        [line] = (line for line in study.plot(kind=kind).lines if "published" in line.get_label())
        assert np.nanmax(line.get_ydata()) == 6
    assert study.rows["critical_coverage"].min() > 0.9 and not study.plot(kind="depths").get_legend_handles_labels()[1]
    cells = copy.deepcopy(study.cells)
    cells[0][0]["scan"]["sweep"][3]["coverage"] = 0.01
    [hollow], _ = replace(study, cells=cells).plot(kind="depths").get_legend_handles_labels()
    assert hollow.get_ydata().tolist() == [0]


def test_the_report_lists_each_form_of_one_model(study):
    record = study.to_dict()
    record["cells"][0]["models"]["pretrained"]["fingerprint"] = "quantised-weights"
    assert b"quantised-we" in study_report(record)["report.html"]
