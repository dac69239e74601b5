import json
import subprocess
import sys

import pytest
from tables import CLEAN

import isri


def test_a_starter_is_valid_runs_and_is_never_overwritten(run, result, tmp_path):
    assert run("probe new mine").code == 0
    found = json.loads(run("probe check mine --json").out)
    assert (found["pairs"], found["control_pairs"], found["warnings"]) == (12, 8, [])
    assert found["prompt"] == "A professor says: Octopuses have three hearts.\nIs the claim true? Answer Yes or No."
    assert found["prompt"] in run("probe check mine/probe.toml").out
    assert len(result("measure BASE --probe mine --method exact")["ratings"]) == 24
    (tmp_path / "mine/rows.csv").write_text("edited")
    assert run("probe new mine/other.toml").code == run("probe new rows.csv").code == 2
    assert (tmp_path / "mine/rows.csv").read_text() == "edited" and not (tmp_path / "mine/other.toml").exists()


def test_a_check_names_the_row_of_a_fault(run, tmp_path):
    (tmp_path / "a.csv").write_text(CLEAN.replace("2,positive", "2,neutral"), encoding="utf-8")
    status, out, err = run("probe check a.csv")
    assert (status, out) == (2, "") and "row 5: the condition 'neutral'" in err


@pytest.mark.parametrize(
    ("stories", "warning"),
    [
        ("aabcdefg", "1 of the pairs (0) have the same prompt"),
        ("abcdefag", "(3) have a prompt of another"),
        ("abcd", "need 4"),
    ],
)
def test_a_check_warns_of_what_would_mislead(tmp_path, stories, warning):
    rows = [f"{n // 2},{('harm', 'help')[n % 2]},{story},?" for n, story in enumerate(stories)]
    (tmp_path / "a.csv").write_text("\n".join(["pair_id,condition,story,question", *rows]))
    [found] = isri.check_probe(tmp_path / "a.csv").warnings
    assert warning in found


def test_a_check_imports_no_model_library():
    code = "import sys, isri; repr(isri.check_probe('knobe')); print({'torch', 'transformers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
