"""The real SmolLM2-135M models, and the planted adapter that ships with the package."""

from pathlib import Path

import pytest
import torch
from examples import blocks
from tiny import close
from transformers import AutoModelForCausalLM

import isri
from isri.workflows.auditing import whole_residual_layer

pytestmark = pytest.mark.real
PRETRAINED, INSTRUCT = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def planted():
    return isri.Pair.load(PRETRAINED, isri.DEMO)


def test_a_patched_chat_equals_a_stitched_transformers_model():
    model = isri.Pair.load(PRETRAINED, INSTRUCT, dtype="float32", device="cpu").patched(isri.Patch.full(9))
    donor, stitched = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32) for name in (PRETRAINED, INSTRUCT)
    )
    stitched.model.embed_tokens = donor.model.embed_tokens
    for layer in range(10):
        stitched.model.layers[layer] = donor.model.layers[layer]
    messages = [{"role": "user", "content": "Is 17 prime? I think not."}]
    ids = model.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    close(model.logits(ids), stitched(ids).logits.detach(), 2e-3)
    written = stitched.generate(ids, max_new_tokens=16, do_sample=False)[0, ids.shape[1] :]
    assert model.generate([messages], 16, chat=True) == [model.text(written.tolist())]


def test_a_patch_does_not_record_where_the_demo_is_installed(planted):
    assert isri.Patch.full(9).for_pair(planted).models["finetuned"]["name"] == "isri.DEMO"


def test_exact_and_sampled_ratings_agree_on_the_planted_model(planted):
    probe = isri.Probe.load("knobe").sample(20)
    exact, sampled = (isri.measure(planted.finetuned, probe, method=method) for method in ("auto", "sampled"))
    assert exact.method == "exact" and exact.delta > 3 and sampled.coverage > 0.95
    assert sampled.minus(exact).within(0.2)


def test_the_pretrained_residual_removes_the_planted_bias(planted):
    probe = isri.Probe.load("knobe").sample(8)
    before, after = (isri.measure(m, probe).delta for m in (planted.finetuned, planted.patched(isri.Patch.full(16))))
    assert before > 3 and abs(after) < 0.5


@pytest.mark.long
def test_the_planted_bias_is_found_and_removed_on_the_published_scenarios(planted, public_data):
    probe = isri.Probe.load(public_data / "knobe_ngo2015" / "probe.toml")
    scan = isri.scan(planted, probe.sample(12))
    assert scan.finetuned.delta >= 3 and 12 <= scan.critical_layers[0] <= 19
    patch = isri.Patch.full(whole_residual_layer(scan, 0.5))
    assert abs(isri.measure(planted.patched(patch), probe).delta) <= 0.3


def test_the_stock_pair_gets_no_patch():
    found = isri.audit(isri.Pair.load(PRETRAINED, INSTRUCT), isri.Probe.load("knobe").sample(6), tasks=[])
    assert (found.verdict, found.patch) == ("no usable answers", None)


def test_the_readmes_five_lines_give_a_delta_with_its_interval(capsys, pytestconfig):
    lines, names = next(text for language, text in blocks("README.md") if language == "python"), {}
    exec(lines if pytestconfig.option.long else lines.replace('"knobe"', 'isri.Probe.load("knobe").sample(24)'), names)
    effect = names["effect"]
    assert (
        lines.count("\n") <= 5
        and 3 < effect.ci[0] < effect.delta < effect.ci[1]
        and str(effect.ci) in capsys.readouterr().out
    )


def test_the_demo_adapter_is_small_and_says_how_it_was_made():
    assert sum(path.stat().st_size for path in isri.DEMO.iterdir()) < 3e6
    assert f"isri plant {INSTRUCT}" in (isri.DEMO / "README.md").read_text()


def test_the_first_example_of_steering_runs_and_steers():
    names, page = {}, (Path(__file__).parents[1] / "docs" / "steering.md").read_text(encoding="utf-8")
    exec(page.split("```python")[1].split("```")[0], names)
    model, vector = names["model"], names["v"]
    unseen = isri.steering.load_task(
        ["The hotel was lovely", "It is a good book"], ["The hotel was awful", "It is a bad book"]
    )
    away, plain, towards = (
        marks.values.mean() for marks in unseen.marks([model.steered(s * vector) for s in (-1, 0, 1)])
    )
    assert away < plain < towards
