import json
import subprocess
import sys

import pytest
import tiny
from transformers import AutoModelForCausalLM

import isri


def test_audit_then_measure_generate_eval_and_export_its_patch(result, benchmark_data, tmp_path):
    audit = result("audit PAIR PROBE --out out --no-baselines --data absent")
    assert audit == json.loads((tmp_path / "out/audit.json").read_text())
    assert audit["verdict"] == "added by finetuning; removed"
    assert audit["patches"][0]["statuses"]["mmlu"] == "not checked"
    patch = "--patch out/subspace.safetensors"
    assert result(f"measure PAIR PROBE {patch}")["delta"] == pytest.approx(
        audit["patches"][0]["effect"]["delta"], abs=1e-4
    )
    scores = result(f"eval PAIR {patch} --data {benchmark_data} --tasks arc_easy,mmlu --items 6")["scores"]
    assert [(s["benchmark"], s["model"], s["items"]) for s in scores[1::2]] == [
        ("arc_easy", "patched", 6),
        ("mmlu", "patched", 6),
    ]
    assert result(f"export PAIR PROBE {patch} --out model --no-benchmarks")["exported"]["verdict"] == "removed"
    assert "Audit of the patch" in (tmp_path / "model/README.md").read_text()


def test_measure_scan_and_neutralize_give_the_librarys_results(run, result, toy_pair, toy_probe, toy_patch, tmp_path):
    expected = isri.measure(toy_pair.pretrained, toy_probe).delta
    assert result("measure BASE PROBE")["delta"] == pytest.approx(expected, abs=1e-4)
    assert result("scan PAIR PROBE --restore --out out")["window"] == [3, 3]
    assert result("scan PAIR PROBE --heads --out out")["confirmed"][0]["layer"] == 3
    patch = result("neutralize PAIR PROBE --layer 4 --rank 2 --out out")
    assert (patch["layer"], patch["rank"], len(patch["parts"])) == (4, 2, 1)
    assert run("scan PAIR PROBE --out out")[0] == 0
    written = {path.name for path in (tmp_path / "out").iterdir()}
    assert written >= {"scan.json", "scan.png", "scan-2.json", "components.png", "patch.safetensors"}


def test_generate_shows_both_answers(run, result, toy_pair):
    prompt, patched = "[bold]abc", toy_pair.patched(isri.Patch.full(3, strength=-20))
    expected = [model.generate([prompt], 5, chat=True) for model in (toy_pair.finetuned, patched)]
    line = f"generate PAIR {prompt} --layer 3 --strength -20 --max-new-tokens 5"
    found = result(line)
    assert [found["finetuned"], found["patched"]] == expected
    status, out, _ = run(f"{line} --dtype float32")
    assert status == 0 and prompt in out and all(text in out for [text] in expected) and any(map(any, expected))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("measure ./no/such/model", "Cannot find a model"),
        ("measure BASE --probe nonsense", "neither a file nor a built-in probe"),
        ("measure BASE --method guess", "not 'guess'"),
        ("measure BASE --layer 2", "Give one model, or"),
        ("measure PAIR PROBE --layer 6", "Layer 6 is out of range"),
        ("measure PAIR PROBE --layer two", "not a list of whole numbers"),
        ("measure BASE --probe long.csv", "longer than the model's context"),
        ("audit PAIR --probe half.csv", "pair '1' is incomplete"),
        ("audit PAIR --probe long.csv --no-benchmarks", "longer than the model's context"),
        ("audit BASE wide --no-benchmarks", "differ in width"),
        ("audit PAIR PROBE --keep half.csv", "not valid JSON"),
        ("audit PAIR PROBE --no-benchmarks --out half.csv/x", "Cannot write"),
        ("audit PAIR PROBE --patch half.csv", "not an isri patch"),
        ("plant BASE --blocks 4-9 --out new", "Layer 9 is out of range"),
        ("export PAIR --layer 3 --out wide", "not empty"),
    ],
)
def test_bad_input_exits_2_with_one_message_before_weights_load(run, tmp_path, monkeypatch, capsys, line, message):
    header = "pair_id,condition,story,question\n"
    (tmp_path / "half.csv").write_text(header + "1,harm,a,b\n")
    (tmp_path / "long.csv").write_text(
        header + "".join(f"{n},{c},{'a' * 2000},b\n" for n in range(4) for c in ("harm", "help"))
    )
    tiny.saved(tiny.network(hidden_size=48, num_hidden_layers=6), tmp_path / "wide")
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", lambda *a, **k: pytest.fail("weights were loaded"))
    capsys.readouterr()
    status, out, err = run(line)
    assert (status, out, err.count("\n")) == (2, "", 1) and message in err


def test_help_imports_nothing_heavy():
    code = "import sys, isri.cli; print(sorted({'torch', 'pandas', 'transformers'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_study_reports_a_failing_pair_and_scan_runs_in_turn(run, result, toy_files, tmp_path):
    pairs = [f"[[pairs]]\npretrained = '{toy_files[0]}'\nfinetuned = '{name}'\n" for name in (toy_files[1], "./x/y/z")]
    (tmp_path / "s.toml").write_text("".join(pairs))
    status, out, _ = run("study s.toml PROBE --dtype float32 --json")
    row, scan = json.loads(out)["rows"][1], result("scan PAIR PROBE --in-turn")
    assert status == 1 and row["critical_layer"] == scan["critical_layers"][0] == 3
    assert row["delta"] == pytest.approx(scan["finetuned"]["delta"], abs=1e-4)
    assert run("scan PAIR PROBE --in-turn --restore")[0] == 2
