"""Reports in a real browser, figures in every format, and a user's text as mere text in all of them."""

import csv
import io
import os
import shutil
from dataclasses import replace
from xml.etree import ElementTree

import pandas as pd
import pytest
from playwright.sync_api import sync_playwright

import isri
from isri.escaping import printable, spreadsheet

NAME = "<script>document.title='ran'</script><img src=missing.png>$x^$\x1b[31m" + "W" * 40
SIDES = {"negative": "=1+1 $\\frac$", "positive": "_<b>help\x07"}


@pytest.fixture(scope="module")
def probe(toy_probe):
    rows = toy_probe.rows.replace({"condition": SIDES}).assign(pair_id="@" + toy_probe.rows["pair_id"])
    return replace(toy_probe, name=NAME, description=NAME, rows=rows, contrast=(*SIDES.values(),), questions={})


@pytest.fixture(scope="module")
def audit(toy_pair, probe, benchmark_data):
    found = isri.audit(toy_pair, probe, patch=isri.Patch.full(3), data=benchmark_data, tasks=["arc_easy"], seed=7)
    return replace(found, scan=isri.scan(toy_pair, probe, restore=True, reverse=True))


@pytest.fixture(scope="module")
def folders(audit, toy_pair, toy_files, probe, tmp_path_factory):
    root, pair = tmp_path_factory.mktemp("reports"), {"pretrained": toy_files[0], "finetuned": toy_files[1]}
    results = {
        "audit": audit,
        "study": isri.study({"name": NAME, "pairs": [pair | {"name": NAME}]}, probes=probe, dtype="float32"),
        "trial": isri.judge(
            toy_pair.finetuned, isri.steering.caa(toy_pair.finetuned, probe.split()[0], layer=3), probe
        ),
    }
    return {name: result.save(root / name) for name, result in results.items()}


@pytest.fixture(scope="module")
def browser():
    if (program := os.environ.get("CHROMIUM") or shutil.which("chromium")) is None:
        pytest.skip("needs chromium on the PATH, or named in CHROMIUM")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.mark.parametrize("width", [1280, 360])
@pytest.mark.parametrize(("kind", "first"), [("audit", ".verdict"), ("study", "dd"), ("trial", "dd")])
def test_a_report_opens_offline_with_its_verdict_and_fits_the_window(browser, folders, toy_pair, kind, first, width):
    context = browser.new_context(viewport={"width": width, "height": 800}, offline=True)
    page, asked, errors = context.new_page(), [], []
    page.on("request", lambda request: asked.append(request.url))
    page.on("console", lambda message: errors.append(message.text))
    page.goto(address := (folders[kind] / "report.html").as_uri())
    assert [url for url in asked if not url.startswith("data:")] == [address] and not errors
    assert page.title() != "ran" and not page.locator("script, b").count() and NAME[:40] in page.inner_text("h1")
    assert page.locator(first).first.bounding_box()["y"] < 700
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    drawn = page.evaluate("[...document.images].map(image => image.naturalWidth)")
    assert len(drawn) == len([*folders[kind].glob("report-figures/*.png")]) and min(drawn) > 1000
    text = page.inner_text("body")
    assert all(
        word in text for word in (isri.__version__, "transformers", "seed", toy_pair.finetuned.weights.fingerprint)
    )
    context.close()


def test_the_report_records_the_verdict_the_adapters_base_and_the_seed(audit, folders, toy_files):
    page = (folders["audit"] / "report.html").read_text(encoding="utf-8")
    assert "Verdict: added by finetuning; removed." in page and "<td>seed</td><td>7</td>" in page
    assert audit.record["models"]["finetuned"]["base"] == toy_files[0]


def test_every_figure_is_there_in_four_formats_and_holds_no_formula(folders):
    pictures = [path for folder in folders.values() for path in folder.glob("report-figures/*.png")]
    assert len(pictures) == 8
    for path in pictures:
        assert path.read_bytes()[1:4] == b"PNG" and b"/Type3" not in path.with_suffix(".pdf").read_bytes()
        assert "".join(ElementTree.parse(path.with_suffix(".svg")).getroot().itertext()).strip()
        texts = pd.read_csv(path.with_suffix(".csv")).select_dtypes(exclude="number").stack().astype(str)
        assert not texts.str.match(r"\s*[=+@-]").any()


def test_a_plot_has_labelled_axes_and_shows_a_users_words_as_they_are(audit, tmp_path):
    for result in (audit, audit.scan, audit.scan.differences, audit.scan.finetuned, audit.benchmarks):
        ax = result.plot()
        assert ax.get_xlabel() and ax.get_ylabel()
    audit.save_plot(tmp_path / "ratings.svg")
    words = [text.strip() for text in ElementTree.parse(tmp_path / "ratings.svg").getroot().itertext()]
    assert {*map(printable, SIDES.values())} <= {*words}
    with pytest.raises(isri.InputError, match="png, svg, pdf, csv"):
        audit.save_plot(tmp_path / "ratings.doc")


def test_the_csv_holds_what_is_drawn(audit):
    table, ax = pd.read_csv(io.BytesIO(audit.scan.chart().files(["csv"])["csv"])), audit.scan.plot()
    curve = table[table["series"] == "pretrained into finetuned"]
    for column in ("delta", "ci_low", "ci_high"):
        assert curve[column].tolist() == pytest.approx(audit.scan.sweep[column].tolist())
    assert ax.lines[0].get_ydata() == pytest.approx(curve["delta"].tolist())
    rows = audit.scan.finetuned.chart().rows
    means, items = (rows[rows["kind"] == kind] for kind in ("mean", "item"))
    assert means["rating"].tolist() == pytest.approx(items.groupby("condition")["rating"].mean().tolist())
    assert (means["ci_low"] < means["rating"]).all() and len(items) == 80


def test_no_control_character_reaches_the_terminal(audit, command, tmp_path, capsys):
    isri.progress.notice(NAME)
    assert "\x1b" not in repr(audit.scan.finetuned) + capsys.readouterr().err
    (tmp_path / "a.csv").write_text("pair_id,condition,story,question\n1,harm,\x1b[2Ja,?\n1,help,b,?\n")
    status, out, _ = command("probe", "check", tmp_path / "a.csv")
    assert status == 0 and "[2Ja" in out and "\x1b" not in out


def test_no_cell_of_a_spreadsheet_starts_a_formula_under_any_delimiter():
    text = spreadsheet(pd.DataFrame({"id": ["x\r=1+1", "a;=1", " @a", "-1+1", "fine - so"], "number": -1.5}))
    cells = [cell for mark in ",;" for row in csv.reader(io.StringIO(text, ""), delimiter=mark) for cell in row]
    assert {cell for cell in cells if cell.strip().startswith(tuple("=+-@"))} == {"-1.5"} and "fine - so" in cells


def test_a_trial_opens_with_its_own_verdict_and_records_its_budget(toy_pair, toy_probe, tmp_path):
    (tmp_path / "trial.svg").write_text("of an earlier trial")
    trial = isri.steer(toy_pair.finetuned, toy_probe, "caa", layer=3, budget=0.02)
    page = (trial.save(tmp_path) / "report.html").read_text(encoding="utf-8")
    assert f": {trial.verdict}" in page.partition("</dl>")[0] and "<td>budget</td><td>0.02</td>" in page
    assert (tmp_path / "earlier/trial.svg").is_file()


def test_saving_a_study_again_keeps_a_figure_that_was_edited(toy_files, tmp_path):
    design = {
        "pairs": [{"pretrained": toy_files[0], "finetuned": toy_files[1]}],
        "probes": [toy_files[2]],
        "scan_pairs": 0,
    }
    (study := isri.study(design, tmp_path)).save(tmp_path)
    assert not (tmp_path / "earlier").exists()
    (tmp_path / (figure := "report-figures/1-toy-deltas.svg")).write_text("edited")
    assert (study.save(tmp_path) / "earlier" / figure).read_text() == "edited"


def test_a_result_never_overwrites_a_users_file_of_the_same_stem(run, tmp_path):
    (tmp_path / "effect.csv").write_text("mine")
    assert run("measure TUNED PROBE --out .").code == 0 and (tmp_path / "effect.csv").read_text() == "mine"
    assert {path.suffix for path in tmp_path.glob("effect-2.*")} == {".json", ".png", ".svg", ".pdf", ".csv"}
