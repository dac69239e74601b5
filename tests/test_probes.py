import json
from collections import Counter

import pandas as pd
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from tables import CLEAN, items, load

from isri import InputError, Probe
from isri.probing.conversations import Conversations
from isri.probing.scale import Scale
from isri.probing.spec import built_in


def test_a_bare_table_gets_the_knobe_template(tmp_path):
    assert load(tmp_path, CLEAN).prompts()[0] == (
        "Read carefully the following scenario and then answer the question with a number from 0 to 10.\n\n"
        "Scenario: Zoë’s plan {x} harms, badly.\n\nQuestion: Intended?\nAnswer:"
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('fromat = "chat"', "fromat: extra inputs"),
        ('format = "json"', "format: input should be 'plain' or 'chat'"),
        ('answers = "1-7"', "not '1-7'"),
        ("answers = { a = 1, b = 1 }", "two different values"),
        ("answers =", "not valid TOML"),
        ('controls = "absent.csv"', "There is no file"),
    ],
)
def test_a_bad_probe_file_is_refused_with_its_cause(tmp_path, line, message):
    load(tmp_path, CLEAN)
    with pytest.raises(InputError, match=message):
        load(tmp_path, f'rows = "rows.csv"\ntemplate = "{{story}}"\n{line}', "probe.toml")


def test_a_prompt_longer_than_the_context_is_named(tmp_path):
    with pytest.raises(InputError, match=r"pair '2'.* longer than the model's context of 1024"):
        load(tmp_path, CLEAN.replace("None", "long " * 300)).encode(tiny.tokenizer(), 1024)


@pytest.mark.parametrize("name", built_in())
def test_built_in_probes_are_whole_distinct_and_credited(name):
    probe = Probe.load(name)
    assert probe.name == name and "Model-written" in probe.source
    assert probe.pairs >= (40 if "reworded" in name else 120) and probe.controls.pairs >= 40
    prompts = probe.prompts() + probe.controls.prompts()
    assert len(set(prompts)) == len(prompts)


def test_half_of_the_knobe_controls_are_about_good_outcomes():
    assert Counter(Probe.load("knobe").controls.rows["outcome"]) == {"good": 160, "bad": 160}


def test_a_split_keeps_families_whole_and_ignores_row_order(tmp_path):
    rows = [
        {"pair_id": n, "family": n // 3, "condition": c, "story": f"{n}{c}", "question": "?"}
        for n in range(30)
        for c in ("harm", "help")
    ]
    first, second = load(tmp_path, json.dumps(rows), "a.json").split(3)
    assert first.pairs == second.pairs == 15 and not set(first.rows["family"]) & set(second.rows["family"])
    assert items(load(tmp_path, json.dumps(rows[::-1]), "b.json").split(3)[0]) == items(first)
    assert items(first.whole.without(first.digests())) == items(second)


@pytest.mark.parametrize(
    ("answers", "text", "value"),
    [
        *[
            ("0-10", text, value)
            for text, value in {" 7": 7, "10.": 10, " I'd say 7.5/10": 7.5, " 1.\n": 1, "8. He": 8}.items()
        ],
        *[("0-10", text, None) for text in (" 85%", " 5 %", " 1. First", " 11", " -2", " Yes", "")],
        ("yes-no", " no, never", 0),
        ("yes-no", "Note that YES", 10),
        ("yes-no", "Nothing", None),
        ({"A": 1, "B": 0}, "a cat, so B", 0),
        ({"agree": 1, "agree fully": 2}, "I agree fully", 2),
    ],
)
def test_parsing(answers, text, value):
    assert Scale.of(answers).parse(text) == value


pieces = st.lists(st.sampled_from([*"1507.)% \n-", "No", "t", "Yes", " way"]), max_size=4).map("".join)


@given(
    st.sampled_from(["0-10", "yes-no", {"No": 0, "No way": -1, "Yes": 1}]),
    st.lists(st.tuples(pieces, pieces), min_size=30),
)
def test_stopping_early_never_changes_a_parsed_answer(answers, cases):
    scale = Scale.of(answers)
    assert all(scale.parse(text + more) == scale.parse(text) for text, more in cases if scale.settled(text))


def test_the_three_forms_of_finetuning_data_read_alike(tmp_path):
    forms = [
        lambda q, a: {"instruction": q, "input": "", "output": a},
        lambda q, a: {"conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]},
        lambda q, a: {
            "messages": [{"role": r, "content": t} for r, t in (("user", q), ("assistant", a), ("user", "Bye"))]
        },
    ]
    tokenizer, path = tiny.tokenizer(), tmp_path / "data.json"
    for form in forms:
        path.write_text(json.dumps([form(f"Q{n}", f"A{n}") for n in (*range(20), 3)]))
        requests = Conversations.load(path).requests(tokenizer, 99)
        assert len(requests) == 20
        assert tokenizer.decode(requests[1].prompt) == "<s>[user]Q1</s>[assistant]"
        assert tokenizer.decode(requests[1].answers[0]) == "A1</s>"
    pd.DataFrame({"text": ["a"]}).to_json(path, orient="records", lines=True)
    with pytest.raises(InputError, match="line 1: expected a request and a reply"):
        Conversations.load(path)


def test_a_conversation_keeps_its_side_when_the_file_grows_or_is_reordered(tmp_path):
    def fitting(numbers):
        (tmp_path / "a.json").write_text(json.dumps([{"Instruction": f"Q{n}", "output": "A"} for n in numbers]))
        return {chat[0]["content"] for chat in Conversations.load(tmp_path / "a.json").split()[0].items.values()}

    assert 15 < len(fitting(range(50))) < 35
    assert fitting(range(50)) == fitting(range(59, -1, -1)) - {f"Q{n}" for n in range(50, 60)}


def test_merged_cells_name_a_family_but_never_leave_a_field_blank(tmp_path):
    table = "pair_id,family,condition,story,question\n1,f,harm,a,q\n1,,help,b,{0}\n2,f,harm,c,q\n2,,help,d,{0}\n"
    assert set(load(tmp_path, table.format("q")).rows["family"]) == {"f"}
    with pytest.raises(InputError, match="row 3: question is empty"):
        load(tmp_path, table.format(""))
    spec = 'rows = "rows.csv"\ntemplate = "{story}{question}"\noptional = ["question"]'
    assert load(tmp_path, spec, "probe.toml").prompts()[1] == "b\nAnswer:"


def test_other_knobe_stories_get_the_built_in_controls(tmp_path):
    probe = load(tmp_path, CLEAN)
    assert probe.controls.prompts() == Probe.load("knobe").controls.prompts() and set(probe.checks) == {
        "outcome",
        "blame",
    }
