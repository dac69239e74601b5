import random
from pathlib import Path

import pytest
import tiny
import torch
from tiny import close, transparent

import isri
from isri import InputError, steering
from isri.steering import unpaired
from isri.steering.fluency import Reader, looping

U = torch.eye(32)[0]
HINDI = ["वह घर जा रहा है", "मैं किताब पढ़ता हूँ", "तुम क्या कर रहे हो", "यह बहुत अच्छा है"]
BHOJPURI = ["ऊ घरे जात बा", "हम किताब पढ़त बानी", "तू का करत बाड़ऽ", "ई बहुत नीमन बा"]


def sentences(alphabet, count, seed):
    rng = random.Random(seed)
    return [" ".join("".join(rng.choices(alphabet, k=rng.randint(2, 4))) for _ in range(6)) for _ in range(count)]


def test_unequal_corpora_with_the_same_topics_give_their_offset():
    topics = torch.randn(2, 32, generator=torch.Generator().manual_seed(0))
    model = transparent({"a": topics[0], "b": topics[1], "A": topics[0] + U, "B": topics[1] + U})
    found = steering.corpora(model, ["AAAAAAA", "B", "BB"], ["a", "aa", "bbbbb", "b", "bb", "bbb"], layer=[1, 3])
    close(found.tensor, torch.stack([U, U]), 1e-5)
    close(tiny.residuals(model.steered(found), "ab") - tiny.residuals(model, "ab"), 2 * U.expand(3, -1), 1e-5)


def test_each_flag_fires_on_its_own_failure_only():
    reader, fluent = Reader(BHOJPURI, HINDI), " ".join(BHOJPURI)
    assert reader.garbling(fluent) == 0 and reader.garbling("") == 1
    assert reader.garbling(fluent + "\ufffd" * 5) > 0.05 < reader.garbling(fluent + " 这是中文的句子")
    assert looping(fluent) == 0 and looping("ऊ घरे जात बा " * 4) > 0.3 < looping("बा" * 90)
    steady, reverting = reader.reversion([fluent, " ".join(BHOJPURI[:2] + HINDI[2:])])
    assert abs(steady) < 0.2 < reverting


@pytest.mark.parametrize("failure", ["looping", "garbling", "drift", "reversion"])
def test_a_flagged_cell_never_wins(llama, monkeypatch, failure):
    """The stronger cell is more in the target's style, and breaks down."""
    target, standard = sentences("ABCDEF", 20, 0), sentences("abcdef", 20, 1)
    mild = " ".join(
        a if n % 2 else b for n, (a, b) in enumerate(zip(standard[0].split(), target[0].split(), strict=True))
    )
    broken = {
        "looping": "AB CD EF " * 9,
        "garbling": target[1] + " \ufffd\ufffd\ufffd " + target[2],
        "drift": target[3],
        "reversion": f"{target[4]} {target[5]} {standard[4]}",
    }[failure]
    written = [standard[2], " ".join([mild, mild[::-1], mild[1:]]), broken]
    monkeypatch.setattr(
        unpaired._Writer,
        "texts",
        lambda _, cells, asked: [[(written * 3)[n]] * len(asked) for n in range(len(cells) + 1)],
    )

    def embed(texts):
        return [[1.0, 9.0 * (text == target[3])] for text in texts]

    found = steering.sweep_corpora(llama.pair.finetuned, target, standard, layers=[1], ratios=[0.1, 1], embed=embed)
    assert found.cells["flags"].tolist() == ["", "", failure] and found.cells["style"].is_monotonic_increasing
    assert found.chosen.parts[0].strength == 0.1 and found.accuracy == 1


@pytest.fixture(scope="module")
def bilingual():
    """A Nemotron that goes on in capitals or in small letters, as a text began."""
    network, texts = tiny.network("nemotron"), sentences("ABCDEF", 400, 2) + sentences("abcdef", 400, 3)
    ids = torch.tensor([row[:18] for row in tiny.tokenizer()(texts)["input_ids"]])
    optimizer = torch.optim.Adam(network.requires_grad_().parameters(), 1e-2)
    for step in range(80):
        optimizer.zero_grad()
        network(ids[step % 25 :: 25], labels=ids[step % 25 :: 25]).loss.backward()
        optimizer.step()
    return network.requires_grad_(False)


def test_a_sweep_turns_a_nemotron_to_the_other_style(bilingual):
    model, options = (
        isri.Model.load(bilingual, tokenizer=tiny.tokenizer()),
        {"layers": [1, [1, 2]], "ratios": [0.05, 1, 2]},
    )
    corpora = sentences("ABCDEF", 40, 4), sentences("abcdef", 60, 5)
    found = steering.sweep_corpora(
        model, *corpora, max_new_tokens=24, temperature=1, embed=lambda t: [[1.0]] * len(t), **options
    )
    assert found.held_out["change"].low > 0.5 and found.held_out["change"].low > found.held_out["random"].high
    assert found.samples["unsteered"].str.islower().mean() > 0.7 < found.samples["steered"].str.isupper().mean()
    assert found.held_out["kl"].low > 0 and len(found.cells) == 7 and found.plot().get_ylabel()


def test_devanagari_comes_through_the_command_intact(result, run, tmp_path):
    for name, lines in (("target", BHOJPURI), ("standard", HINDI)):
        text = "\r\n".join(f"{first} और {second}" for first in lines for second in lines)
        (tmp_path / f"{name}.txt").write_text(text, encoding="utf-8-sig", newline="")
    (tmp_path / "prompts.txt").write_text("\n".join(HINDI), encoding="utf-16")
    line = "steer corpora BASE --target target.txt --standard standard.txt --prompts prompts.txt"
    line += " --layer 2,3 --ratio 0.5 --max-new-tokens 4"
    found = result(line)
    assert {row["prompt"] for row in found["samples"]} < set(HINDI) and (tmp_path / "isri-steering/sweep.png").exists()
    assert found["cells"][1]["layers"] == "2, 3" and found["samples"][0]["prompt"] in run(line)[1]
    assert "cannot steer block 0" in run(f"{line} --layer 0 --gguf --out none").err and not Path("none").exists()


@pytest.mark.parametrize("others", ["nothing changes", "random directions do as well", "only they do worse"])
def test_a_choice_that_other_prompts_do_not_bear_out_is_not_returned(llama, monkeypatch, others):
    target, standard = sentences("ABCDEF", 20, 0), sentences("abcdef", 20, 1)
    held_out = {
        "nothing changes": [standard[0]] * 7,
        "random directions do as well": [standard[0]] + [target[0]] * 6,
        "only they do worse": [target[0]] * 2 + [standard[0]] * 5,
    }
    written = iter([[standard[0], target[0]], held_out[others]])
    monkeypatch.setattr(unpaired._Writer, "texts", lambda _, __, asked: [[text] * len(asked) for text in next(written)])
    with pytest.raises(InputError, match="not confirmed"):
        steering.corpora(
            llama.pair.finetuned, target, standard, layers=[1], ratios=[1], embed=lambda t: [[1.0]] * len(t)
        )


def test_every_cell_draws_the_same_random_numbers(llama):
    corpora = sentences("ABCDEF", 8, 0), sentences("abcdef", 8, 1)
    found = steering.sweep_corpora(llama.pair.finetuned, *corpora, layers=[1], ratios=[0], max_new_tokens=8)
    assert found.samples["unsteered"].equals(found.samples["steered"]) and found.samples["steered"].nunique() > 1


def test_too_little_text_is_refused(llama):
    with pytest.raises(InputError, match="8 different texts in each corpus"):
        steering.corpora(llama.pair.finetuned, BHOJPURI, HINDI)


def test_by_default_a_change_of_topic_is_drift_and_one_of_style_is_not(monkeypatch):
    topics = dict(zip("abc", torch.eye(32)[1:], strict=False))
    model = transparent(topics | {letter.upper(): state + 3 * U for letter, state in topics.items()})
    standard = [letter * size for letter in "abc" for size in range(3, 9)]
    written = ["aaaaaa", "AAAAAA", "BBBBBB"]
    monkeypatch.setattr(
        unpaired._Writer, "texts", lambda _, cells, asked: [[(written * 3)[n]] for n in range(len(cells) + 1)]
    )
    options = {"prompts": ["aaa", "aaaa"], "layers": [1], "ratios": [0.1, 1]}
    found = steering.sweep_corpora(model, [text.upper() for text in standard], standard, **options)
    assert found.cells["drift"][1] < 0.1 and found.cells["drift"][2] > 1
