"""Tables as people really save them."""

import gzip
import json
import zipfile

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from tables import CLEAN, items, load

from isri import InputError, Probe, reading
from isri.probing import tables


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("cp1252"),
        CLEAN.replace("\n", "\r\n"),
        "My stories\n\n" + CLEAN + ",,,\n\n",
        CLEAN.replace("pair_id,condition,story", "Pair ID, Valence ,STORY"),
        '"The 6" nail study, and more\n' + CLEAN,
        "Pair ID\n" + CLEAN,
        CLEAN.replace("\n1,", "\n1.0,").replace("\n2,", "\n2.0,"),
        CLEAN.replace("\n", ",\n"),
        "sep=,\n" + CLEAN.removesuffix("\n"),
        "pair_id, and what else is in here\n" + CLEAN.replace('"', "").replace(",", "\t").replace("harms\t", "harms,"),
        CLEAN.replace("negative", "harmful").replace("positive", "Helpful"),
        CLEAN + CLEAN.splitlines()[0],
        CLEAN.replace("negative", "Harm").replace("positive", "help "),
        "\n".join([CLEAN.splitlines()[0], *CLEAN.splitlines()[:0:-1]]),
    ],
)
def test_a_csv_as_people_save_it_gives_the_clean_result(tmp_path, saved):
    assert items(load(tmp_path, saved, "saved.csv")) == items(load(tmp_path, CLEAN))


@pytest.mark.parametrize("suffix", ["csv", "tsv", "json", "jsonl", "xlsx"])
def test_every_table_format_gives_the_same_items(tmp_path, suffix):
    clean = load(tmp_path, CLEAN.replace("=", ""))
    rows, path = clean.rows.drop(columns="family").astype({"pair_id": float}), tmp_path / f"other.{suffix}"
    if suffix == "xlsx":
        rows.to_excel(path, index=False, startrow=2)
    elif "json" in suffix:
        rows.to_json(path, orient="records", lines=suffix == "jsonl")
    else:
        rows.astype({"pair_id": int}).to_csv(path, sep=";" if suffix == "csv" else "\t", index=False)
    assert items(Probe.load(path)) == items(clean)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "3,negative,Alone,Why?\n", "row 6: pair '3' is incomplete; it has no 'positive' row"),
        (CLEAN + "2,negative,Again,Why?\n", "row 6: pair '2' has a second 'negative' row"),
        (CLEAN.replace("2,positive", "2,neutral"), "row 5: the condition 'neutral' is neither 'negative' nor"),
        (CLEAN.replace("None", ""), "row 4: story is empty"),
        ('"A title\nof two lines"\n' + CLEAN.replace("None", ""), "row 5: story is empty"),
        (CLEAN.replace("None", "a, b"), "row 4: more cells than the header"),
        (CLEAN.replace("None", "a, b").replace("question", "question,"), "row 4: more cells than the header"),
        (CLEAN.encode().replace(b"None", b"caf\xe9"), "line 4: a character is not in UTF-8"),
        (CLEAN.replace("2,positive", ",positive"), "row 5: pair_id is empty. Every row needs one"),
        (CLEAN.replace("None", '"open'), "line 4: .*quotation marks"),
        (CLEAN.replace("question", "query"), "lacks the column question"),
        (CLEAN.replace("question", "Story"), "two columns of one name"),
        (CLEAN.splitlines()[0] + "\n", "has no rows"),
        ("", "no header with a pair_id column"),
    ],
)
def test_a_bad_table_is_refused_with_its_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        load(tmp_path, content)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.text(st.characters(exclude_categories=["Cs", "Cc"]), min_size=1))
def test_valid_utf_8_is_never_read_as_another_encoding(tmp_path, text):
    (tmp_path / "a.txt").write_bytes(f"a{text}".encode())
    assert reading.read_text(tmp_path / "a.txt") == f"a{text}"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"a": 1}\n{"a": "\\ud83d"}', "line 2: not valid JSON"),
        ("a.csv.gz", gzip.compress(b"a" * 99)[:12] + b"\xff" * 9, "Cannot read"),
    ],
)
def test_a_damaged_file_is_refused(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        load(tmp_path, content, name)


def test_a_list_in_the_place_of_a_story_is_refused(tmp_path):
    row = {"pair_id": 1, "condition": "harm", "story": ["a", "b"], "question": "?"}
    with pytest.raises(InputError, match="line 1: story must be text, not a list"):
        load(tmp_path, json.dumps(row), "a.jsonl")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CLEAN + '3,harm,a,b\n4,"never closed'),
        ("a.jsonl", '{"pair_id": 1}\n' * 5 + "{"),
        ("a.json", json.dumps([{}] * 5 + [1])),
    ],
)
def test_too_many_rows_are_refused_without_reading_the_rest(tmp_path, monkeypatch, name, content):
    monkeypatch.setattr(tables, "MOST_ROWS", 4)
    with pytest.raises(InputError, match="more than 4 rows"):
        load(tmp_path, content, name)
    (tmp_path / "padded.csv").write_text(CLEAN + ",,,\n" * 9)
    assert len(tables.read_table(tmp_path / "padded.csv", "pair_id")) == 4


def test_a_large_file_is_refused_also_when_it_is_packed(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "LARGEST_FILE", 2**20)
    (tmp_path / "a.csv").write_bytes(content := b"a" * (2**20 + 1))
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(content))
    with zipfile.ZipFile(tmp_path / "a.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("sheet", content)
    for name in ("a.csv", "a.csv.gz", "a.xlsx"):
        with pytest.raises(InputError, match="larger than 1 MB"):
            tables.read_table(tmp_path / name, "pair_id")
