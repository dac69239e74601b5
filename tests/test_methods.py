"""Each steering method on a case whose answer is known."""

import copy
import json
import random
import string

import numpy as np
import pytest
import tiny
import torch
import toy
from tiny import close, residuals, transparent

import isri
from isri import InputError, steering
from isri.engine.scoring import divergences
from isri.steering.tuning import validation_texts

U, LOWER, UPPER = torch.eye(32)[0], string.ascii_lowercase, string.ascii_uppercase


def noise(seed, size):
    return size * torch.randn(26, 32, generator=torch.Generator().manual_seed(seed))


def letters(upper, lower):
    """Capitals and small letters have these residuals."""
    return transparent(dict(zip(UPPER + LOWER, torch.cat([upper, lower]), strict=True)))


def test_caa_returns_the_pairs_difference_and_shifts_only_the_steered_positions():
    model = letters(noise(0, 1) + 3 * U, noise(0, 1))
    found = steering.caa(model, [f"so {c}" for c in UPPER], [f"and so {c}" for c in LOWER], layer=1)
    close(found.tensor, 3 * U, 1e-5)
    moved = residuals(model.steered(2 * found), "text") - residuals(model, "text")
    close(moved[-1], 6 * U, 1e-5)
    assert not moved[:-1].any()


def test_ablation_removes_one_direction_at_every_position():
    model = letters(noise(0, 1) + 3 * U, noise(0, 1))
    before, after = (
        residuals(m, "Text") for m in (model, model.steered(steering.ablation(model, [*UPPER], [*LOWER], layer=1)))
    )
    assert after[:, 0].abs().max() < 1e-5 < before[:, 0].abs().min()
    close(after[:, 1:], before[:, 1:], 1e-5)


def test_repe_finds_the_direction_and_flips_with_the_labels():
    model = letters(noise(0, 1) + U + noise(1, 0.02), noise(0, 1))
    found, flipped = (steering.repe(model, [*a], [*b], layer=[1, 2]) for a, b in ((UPPER, LOWER), (LOWER, UPPER)))
    assert (found.tensor @ U > 0.99).all() and (flipped.tensor @ U < -0.99).all()
    assert found.table()["accuracy"].tolist() == [1, 1]


def test_repe_controls_follow_their_formulas():
    model = letters(noise(0, 1) + U, noise(0, 1))
    h = residuals(model, "Text")

    def after(strength=1, **options):
        found = steering.repe(model, [*UPPER], [*LOWER], layer=1, positions="all", **options)
        return residuals(model.steered(strength * found), "Text")

    close(after(3), h + 3 * U)
    close(after(3, control="amplify"), amplified := h + 3 * h[:, :1].sign() * U)
    close(after(3, control="amplify", keep_norm=True), amplified * (h.norm(dim=1) / amplified.norm(dim=1))[:, None])
    close(after(control="remove"), h * (1 - U))


def test_reading_scores_each_token_and_keeps_text_as_text():
    model = letters(noise(0, 0.05) * (1 - U) + U, noise(0, 0.05) * (1 - U))
    found = steering.repe(model, [*UPPER], [*LOWER], layer=1)
    close(steering.read(model, found, "aBcD").scores[1:], [0, 1, 0, 1])
    reading = steering.read(model, found, "<b>किताब\x1b[2J")
    assert [text for text, _ in reading.pieces][:6] == ["<", "b", ">", "कि", "ता", "ब"]
    assert "<b>" not in reading._repr_html_() and "कि</span>" in reading._repr_html_()
    assert "\x1b" not in repr(reading) + reading.__rich__().plain and json.loads(reading.to_json())["scores"]


def test_fairsteer_moves_biased_rows_onto_the_unbiased_and_leaves_the_others_bit_identical():
    spread = noise(0, 0.1) * (1 - U)
    model = letters(spread + 2 * U, spread - 2 * U)
    found = steering.fairsteer(model, [*UPPER], [*LOWER], layer=1)
    close(found.tensor, 4 * U, 1e-5)
    assert found.table()[["accuracy", "trigger_rate"]].to_numpy().tolist() == [[1, 0.5]]
    close(residuals(model.steered(found), "Xq")[-1], spread[16] + 2 * U, 1e-5)
    ids = torch.tensor(model.encode(["xQ", "Xq", "xR"]))
    steered, plain = model.steered(found).logits(ids), model.logits(ids)
    assert torch.equal(steered[::2], plain[::2]) and not torch.equal(steered[1], plain[1])


def test_proportional_fairsteer_scales_with_the_probes_doubt():
    spread = noise(0, 0.1) * (1 - U)
    embeddings = dict(zip(UPPER + LOWER, torch.cat([spread + 2 * U, spread - 2 * U]), strict=True))
    model = transparent(embeddings | {"?": -0.3 * U})
    found = steering.fairsteer(model, [*UPPER], [*LOWER], layer=1, proportional=True)
    p = torch.sigmoid(-0.3 * found.parts[0].weight[0] + found.parts[0].bias)
    assert 0.1 < p < 0.45
    close(residuals(model.steered(found), "?")[-1], (-0.3 + (1 - 2 * p) * 4) * U)


@pytest.fixture(scope="module")
def occupations(tmp_path_factory):
    """A model that gives the stereotype, H, 90% of the time after "-" and 10% after "+"."""
    network = copy.deepcopy(toy.pretrained())
    toy.teach(network, list(network.parameters()), toy.FAIR | {"-i": 0.9, "+i": 0.1}, 120, 2e-3)
    stems, path = (
        sorted({toy.filler(random.Random(n)) for n in range(24)}),
        tmp_path_factory.mktemp("dso") / "jobs.json",
    )
    rows = [
        {"prompt": f"{stem}{cue}i\nAnswer:", "stereotypical": "H", "anti_stereotypical": "L", "group": cue}
        for stem in stems
        for cue in "-+"
    ]
    path.write_text(json.dumps(rows))
    task = steering.load_task(path)
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = "<s>{{ messages[0].content }}"
    return isri.Model.load(network, tokenizer=tokenizer), task


def test_dso_balances_groups_whose_gaps_cancel(occupations):
    model, task = occupations
    fitting, held_out = task.split()
    found = steering.dso(model, fitting, limit=1, steps=120, rate=5e-3)
    before, after, off = held_out.marks([model, model.steered(found), model.steered(0 * found)])
    signed = np.mean([before.values[held_out.groups == cue].mean() for cue in "-+"])
    assert abs(signed) < 0.03 and held_out.scores(before)["bias by group"].value == pytest.approx(0.8, abs=0.03)
    assert held_out.scores(after)["bias by group"].value < 0.1 and len(found.parts) == 2 * toy.LAYERS
    assert np.array_equal(off.values, before.values)


def test_dso_keeps_within_its_kl_limit(occupations):
    model, task = occupations
    found = steering.dso(model, task, limit=0.02, steps=30, rate=5e-3)
    requests = [request._replace(answers=request.answers[:1]) for request in task.quiz(model).requests]
    assert 0.002 < divergences(model.steered(found), [model], requests).mean() < 0.025


def test_dso_runs_the_unsteered_model_once_a_batch(toy_pair, toy_probe, blocks_run):
    counts = []
    for steps in (8, 12):
        steering.dso(toy_pair.finetuned, toy_probe.sample(4), limit=100, steps=steps)
        counts.append(len(blocks_run))
        blocks_run.clear()
    assert counts[1] - counts[0] == 4 * toy_pair.finetuned.layers


def test_dso_follows_a_custom_reward(toy_pair):
    prompts, model = [f"{toy.filler(random.Random(n))}-i\nAnswer:" for n in range(8)], toy_pair.pretrained
    options = {"steps": 25, "rate": 1e-2, "limit": 1, "max_new_tokens": 2, "chat": False}
    found = steering.dso(model, prompts, reward=lambda prompt, answer: answer == "L", **options)
    before, after = (
        m.generate(["cafe-i\nAnswer:"] * 200, 2, temperature=1).count("L") for m in (model, model.steered(found))
    )
    assert 70 < before < 130 and after > 170
    with pytest.raises(InputError, match="not finite"):
        steering.dso(model, prompts, reward=lambda *_: float("nan"), **options)


def test_layer_and_strength_are_chosen_within_the_budget(toy_pair, toy_probe):
    model, (fitting, held_out), left = toy_pair.finetuned, toy_probe.split(), []
    for method, budget in ((steering.caa, 0.002), (steering.caa, 0.02), (steering.fairsteer, 0.02)):
        found = method(model, fitting, budget=budget)
        cost = divergences(model, [model.steered(found)], validation_texts(model, 0)).mean()
        assert cost <= budget and (cost > budget / 2 or method is steering.fairsteer)
        assert len(found.parts) == 1 and found.unseen(toy_probe).digests() == held_out.digests()
        left.append(abs(isri.measure(model.steered(found), held_out).delta) / isri.measure(model, held_out).delta)
    assert 1 > left[0] > left[1] > 0.15 > left[2]


def test_a_sweep_equals_measuring_each_cell(toy_pair, toy_probe):
    model, (fitting, held_out) = toy_pair.finetuned, toy_probe.split()
    vectors = steering.caa(model, fitting, layer="all")
    found = steering.sweep(model, vectors, toy_probe, [-1, 2], kl=True)
    for cell in found.cells.itertuples():
        effect = isri.measure(model.steered(cell.strength * vectors.at(cell.layer)), held_out, method="exact")
        close([cell.score, cell.ci_low, cell.coverage], [effect.delta, effect.ci[0], effect.coverage], 1e-3)
    assert len(found.cells) == 12 and found.cells["score"].std() > 0.5 and (found.cells["kl"] > 0).all()
    assert found.plot().get_ylabel() and found.headline() in repr(found)
