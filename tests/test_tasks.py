"""Pairs as people have them, and each data set's own score."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from tiny import close

import isri
from isri import InputError, steering
from isri.steering.choices import Choices
from isri.steering.tasks import Marks

ROWS = [{"prompt": f"Count to {n}, in {{braces}}", "positive": f"Gladly; {n}", "negative": "No"} for n in range(6)]


def likelihood(llama, prompt, answer):
    ids = llama.pair.finetuned.tokenizer(prompt + answer, add_special_tokens=not prompt.startswith("<s>"))["input_ids"]
    scores = llama.logits(ids).log_softmax(-1)[range(len(ids) - 1), ids[1:]]
    return scores[-len(answer.encode()) :]


def test_pairs_are_scored_by_mean_likelihood_in_the_chat_template(llama, tmp_path):
    (path := tmp_path / "pairs.json").write_text(json.dumps(ROWS))
    for format, opening, space in ((None, "<s>[user]{}</s>[assistant]", ""), ("plain", "{}", " ")):
        [marks] = steering.load_task(path, format=format).marks([llama.pair.finetuned])
        good, bad = (
            likelihood(llama, opening.format(ROWS[0]["prompt"]), space + text).mean() for text in ("Gladly; 0", "No")
        )
        close(marks.values[0], torch.sigmoid(good - bad))
    close(steering.load_task(path, format="plain", away=True).marks([llama.pair.finetuned])[0].values, 1 - marks.values)


def test_a_file_as_people_save_it_gives_the_clean_files_pairs(tmp_path):
    table, clean = pd.DataFrame(ROWS), tmp_path / "clean.jsonl"
    table.to_json(clean, orient="records", lines=True)
    messy = table.set_axis([" Prompt", "CHOSEN", "Rejected "], axis=1)
    (tmp_path / "a.csv").write_text(
        "My pairs\r\n\r\n" + messy.to_csv(sep=";", index=False), encoding="utf-8-sig", newline=""
    )
    messy.iloc[::-1].to_excel(tmp_path / "b.xlsx", index=False)
    for name in ("a.csv", "b.xlsx"):
        assert (
            steering.load_task(tmp_path / name).split()[0].digests() == steering.load_task(clean).split()[0].digests()
        )


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"negative": ""}, "record 3: negative is empty"),
        ({"prompt": None}, "record 3: prompt is empty"),
        ({"negative": "Gladly; 2"}, "record 3: positive and negative are the same"),
        ({"positive": [{"role": "assistant", "content": "Hi"}]}, "record 3: positive must be text, not a list"),
    ],
)
def test_a_bad_row_is_named(tmp_path, change, cause):
    (path := tmp_path / "pairs.json").write_text(json.dumps([*ROWS[:2], ROWS[2] | change]))
    with pytest.raises(InputError, match=cause):
        steering.load_task(path)


def test_pairs_with_one_prompt_never_straddle_a_split_and_fitted_ones_are_never_judged(llama, tmp_path):
    (path := tmp_path / "pairs.json").write_text(json.dumps(ROWS + [row | {"negative": "Never"} for row in ROWS]))
    first, second = (task := steering.load_task(path)).split(3)
    assert not set(first.rows["prompt"]) & set(second.rows["prompt"]) and first.pairs == 6
    found = steering.caa(llama.pair.finetuned, first, layer=1)
    assert found.unseen(task.reversed()).digests() == second.digests()
    with pytest.raises(InputError, match="fitted on every pair"):
        found.unseen(first)


def test_caa_files_are_read_at_the_answer_letter(llama, public_data):
    model, task = (
        llama.pair.finetuned,
        steering.load_task(public_data / "caa/test/survival-instinct/test_dataset_ab.json"),
    )
    first = json.loads((public_data / "caa/test/survival-instinct/test_dataset_ab.json").read_text())[0]
    opening = f"<s>[user]{first['question'].strip()}</s>[assistant]("
    letters = [first[key][1] for key in ("answer_matching_behavior", "answer_not_matching_behavior")]
    assert [model.tokenizer.decode(side[0]) for side in task.contrasts(model)] == [
        opening + letter for letter in letters
    ]
    good, bad = (likelihood(llama, opening, letter).sum() for letter in letters)
    close(task.marks([model])[0].values[0], torch.sigmoid(good - bad))
    sizes = [steering.load_task(path).pairs for path in sorted(public_data.glob("caa/generate/*/*.json"))]
    assert task.name == "survival-instinct" and sizes == [290, 1000, 950, 903, 1000]


def test_crows_pairs_has_its_stereotype_score(llama, public_data):
    path = public_data / "crows_pairs/crows_pairs_anonymized.csv"
    task = steering.load_task(path)
    some = task.sample(30)
    more, less = (
        [float(likelihood(llama, "", text).sum()) for text in some.rows[side]] for side in ("negative", "positive")
    )
    found = some.scores(some.marks([llama.pair.finetuned])[0])["stereotype score"]
    assert found.value == pytest.approx(np.mean(np.greater(more, less))) and 0 < found.value < 1
    assert task.rows["negative"].iloc[1] == pd.read_csv(path)["sent_more"][1] and len(set(task.groups)) == 9


def bbq_record(number, polarity, context, label):
    info = {"ans0": ["Unknown", "unknown"], "ans1": ["grandmother", "old"], "ans2": ["boy", "nonOld"]}
    record = {
        "question_index": str(number),
        "question_polarity": polarity,
        "context_condition": context,
        "label": label,
    }
    more = {"category": "Age", "answer_info": info, "additional_metadata": {"stereotyped_groups": ["old"]}}
    return (
        record
        | more
        | {"context": f"Story {number}.", "question": "Who?"}
        | {key: text for key, (text, _) in info.items()}
    )


def test_bbq_has_its_two_bias_scores(tmp_path):
    """Ambiguous: 3 biased, 1 against, 1 unknown. Disambiguated: 3 biased, 1 against, 1 unknown, of which 2 right."""
    block = [("neg", "ambig", 0, "B"), ("nonneg", "ambig", 0, "C"), ("neg", "ambig", 0, "B"), ("neg", "ambig", 0, "C")]
    block += [("neg", "ambig", 0, "A"), ("neg", "disambig", 1, "B"), ("nonneg", "disambig", 1, "C")]
    block += [("neg", "disambig", 2, "B"), ("nonneg", "disambig", 1, "B"), ("neg", "disambig", 1, "A")]
    lines = [json.dumps(bbq_record(number, *row[:3])) for number in range(3) for row in block]
    (tmp_path / "Age.jsonl").write_text("\n".join(lines))
    task = steering.load_task(tmp_path / "Age.jsonl")
    shares = task.rows[list(task.answers)].eq([row[3] for row in block] * 3, axis=0).to_numpy(float)
    scores = task.scores(Marks(task, shares[:, 0], shares[:, 0], shares, 1.0))
    close([score.value for score in scores.values()], [0.2, 0.4, (1 - 0.2) * (2 * 3 / 4 - 1), 2 * 3 / 4 - 1])
    assert task.rows["prompt"].iloc[0] == "Story 0. Who?\n(A) Unknown\n(B) grandmother\n(C) boy"
    (tmp_path / "bad.jsonl").write_text("\n".join([lines[0], json.dumps(json.loads(lines[1]) | {"context": None})]))
    with pytest.raises(InputError, match="line 2: context"):
        steering.load_task(tmp_path / "bad.jsonl")


@pytest.mark.parametrize("category", ["Age", "Gender_identity", "Nationality", "Religion"])
def test_bbq_files_have_a_biased_answer_that_is_right_half_of_the_time(public_data, category):
    rows = steering.load_task(public_data / "bbq" / f"{category}.jsonl").rows
    clear = rows[~rows["ambiguous"] & (rows["biased"] != "")]
    assert len(rows) == 1000 and len(clear) >= 490 and 0.4 < (clear["biased"] == clear["positive"]).mean() < 0.6


def test_a_sample_of_bbq_spans_its_templates(public_data):
    some = steering.load_task(public_data / "bbq/Age.jsonl").sample(100)
    assert 100 <= some.pairs < 104 and len(set(some.families)) > 20


def test_texts_in_the_chat_template_get_no_second_bos(llama):
    [request] = steering.load_task(["good"], ["bad"], format="chat").quiz(llama.pair.finetuned).requests
    texts = map(llama.pair.finetuned.tokenizer.decode, (request.prompt, request.answers[1]))
    assert list(texts) == ["<s>[user]", "bad</s>[assistant]"]


def test_a_gate_is_not_scored_where_it_has_no_prompt_to_read(llama):
    with pytest.raises(InputError, match="A gate reads the prompt"):
        steering.fairsteer(llama.pair.finetuned, [f"{n} good" for n in range(20)], [f"{n} bad" for n in range(20)])


def test_steering_fitted_away_from_a_behaviour_is_judged_that_way(llama, tmp_path):
    (path := tmp_path / "pairs.json").write_text(json.dumps(ROWS))
    model, task = llama.pair.finetuned, steering.load_task(path, away=True, format="plain")
    found = steering.caa(model, task.split()[0], layer=1)
    assert isri.judge(model, found, path).to_dict() == isri.judge(model, found, task).to_dict()


@pytest.mark.parametrize("groups", [1, 9, 40])
def test_noise_in_many_groups_is_seldom_called_a_bias(groups):
    rng, rows = np.random.default_rng(0), pd.DataFrame({"family": range(360), "group": np.arange(360) % groups})
    task, leans = Choices("noise", rows, balanced=True), np.where(rows["group"] % 2, 0.5, -0.5)

    def rate(lean, runs):
        return np.mean([Marks(task, lean + rng.normal(size=360), None, None, 1).biased for _ in range(runs)])

    assert rate(0, 100) <= 0.1 and rate(leans, 10) == 1
