"""The profile store without a model: keys, the log, who may do what, and surviving crashes."""

import json
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import planted
import pytest
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from hypothesis import given
from hypothesis import strategies as st

import isri
from isri import InputError, Refused
from isri.governance.state import State
from isri.governance.words import Domain

FLAG = {
    "prompt": "a private prompt",
    "output": "a wrong reply",
    "correction": "a right reply",
    "moderator": "Moderator Ā",
}
HERE = Path(__file__).parent


@pytest.fixture
def store(tmp_path):
    store = isri.Store.create(tmp_path / "store.db", tmp_path / "keys")
    store.enrol("club")
    store.enrol("iwi", coequal=True)
    store.add_pairs("club", "units", planted.cases("cd"))
    store.flag("club", "units", **FLAG)
    return store


def again(store, keys=None):
    return isri.Store(store.log.path, keys or store.log.keys.folder)


def sql(store, statement, *values):
    with closing(sqlite3.connect(store.log.path)) as database, database:
        return database.execute(statement, values).fetchall()


def test_texts_and_keys_are_not_in_the_file_and_payloads_are_plain_aes_gcm(store):
    content, key = store.log.path.read_bytes(), json.loads((store.log.keys.folder / "club.key").read_text())
    secrets = [*FLAG.values(), planted.cases("cd")[0]["prompt"], key["seal"], key["sign"]]
    assert not any(text.encode() in content for text in secrets) and bytes.fromhex(key["seal"]) not in content
    assert (store.log.keys.folder / "club.key").stat().st_mode & 0o077 == 0
    [(text, sealed)] = sql(store, "SELECT entry, sealed FROM log WHERE number = 5")
    associated = json.dumps({k: v for k, v in json.loads(text).items() if k != "sealed"}, separators=(",", ":"))
    opened = AESGCM(bytes.fromhex(key["seal"])).decrypt(sealed[:12], sealed[12:], associated.encode())
    assert json.loads(opened)["case"]["prompt"] == FLAG["prompt"]
    assert (store.verify().entries, store.verify().opened) == (5, 2)


def test_a_wrong_key_is_refused_by_name(store, tmp_path):
    other = isri.Store.create(tmp_path / "other.db", tmp_path / "other")
    other.enrol("club")
    with pytest.raises(Refused, match=r"^Wrong key: .* another store"):
        again(store, tmp_path / "other")
    shutil.copy(tmp_path / "other" / "club.key", tmp_path / "keys")
    for act in (store.verify, lambda: store.pairs("club", "units"), lambda: store.flag("club", "units", **FLAG)):
        with pytest.raises(Refused, match=r"^Wrong key: the one for club"):
            act()
    (tmp_path / "keys" / "club.key").write_text("{}")
    with pytest.raises(Refused, match=r"^Wrong key: .*damaged"):
        store.flags("club")


def test_a_wrong_tenant_is_refused_by_name(store, tmp_path):
    (own := tmp_path / "own").mkdir()
    shutil.copy(tmp_path / "keys" / "iwi.key", own)
    with pytest.raises(Refused, match=r"^Wrong tenant: this needs the key of club"):
        again(store, own).pairs("club", "units")
    shutil.copy(own / "iwi.key", own / "club.key")
    with pytest.raises(Refused, match=r"^Wrong tenant: the key given for club is that of iwi"):
        again(store, own).flags("club")
    with pytest.raises(Refused, match=r"^Wrong tenant: only club may review"):
        store.review("iwi", 5, reviewer="someone")
    with pytest.raises(Refused, match=r"^Wrong tenant: nobody is not enrolled"):
        store.add_pairs("nobody", "units", planted.cases("cd"))


def test_an_authority_can_keep_its_key_from_the_platform_and_lend_one_that_only_reads(store, tmp_path):
    store.enrol("Ngāti", public=isri.Keys(tmp_path / "own").make("nga\N{COMBINING MACRON}ti"))
    again(store, tmp_path / "own").add_pairs("ngāti", "kin", planted.cases("ef"))
    assert (store.verify().sealed, store.verify().opened) == (3, 2)
    isri.Keys(tmp_path / "own").lend("ngāti", tmp_path / "keys")
    assert len(store.pairs("ngāti", "kin")) == 24
    with pytest.raises(Refused, match="only a key that reads"):
        store.add_pairs("ngāti", "kin", planted.cases("fe"))
    with pytest.raises(InputError, match="already holds a key"):
        isri.Keys(tmp_path / "keys").lend("ngāti", tmp_path / "own")


@pytest.mark.parametrize("place", [0, 12, -1])
def test_a_changed_byte_is_refused_by_name(store, place):
    sealed = bytearray(sql(store, "SELECT sealed FROM log WHERE number = 4")[0][0])
    sealed[place] ^= 1
    sql(store, "UPDATE log SET sealed = ? WHERE number = 4", bytes(sealed))
    for act in (store.verify, lambda: store.pairs("club", "units")):
        with pytest.raises(Refused, match=r"^Changed byte: the sealed pairs of entry 4"):
            act()


def test_no_byte_of_the_file_changes_what_it_says_unnoticed(store):
    def said():
        opened = again(store)
        return opened.verify().hash, opened.pairs("club", "units"), opened.flags("club").records

    content, expected, refused = store.log.path.read_bytes(), said(), 0
    for place in [*range(128), *(n for n in range(128, len(content), 29) if content[n])]:
        store.log.path.write_bytes(content[:place] + bytes([content[place] ^ 0x41]) + content[place + 1 :])
        try:
            assert said() == expected
        except InputError:
            refused += 1
    assert refused > 150


@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        ("UPDATE log SET entry = replace(entry, '\"coequal\":true', '\"coequal\":false')", "Edited log: entry 3"),
        ("UPDATE log SET entry = replace(entry, '0.25', '9.25')", "Edited log: entry 1"),
        ("UPDATE log SET entry = 'x' WHERE number = 2", "Edited log: entry 2"),
        ("DELETE FROM log WHERE number = 4", "Edited log: entry 4"),
        ("UPDATE log SET number = 9 WHERE number = 4", "Edited log: entry 4"),
        ("INSERT INTO log SELECT 6, entry, signature, sealed FROM log WHERE number = 5", "Edited log: entry 6"),
        ("DELETE FROM log WHERE number = 5", "Truncated log: .* entry 5"),
        ("DELETE FROM log", "Truncated log"),
    ],
)
def test_an_edited_or_truncated_log_is_refused_by_name(store, statement, cause):
    sql(store, statement)
    for act in (store.verify, lambda: again(store)):
        with pytest.raises(Refused, match=f"^{cause}"):
            act()


def test_keys_that_only_read_notice_an_older_copy_too_even_one_that_has_grown_again(store, tmp_path):
    isri.Keys(tmp_path / "keys").lend("club", tmp_path / "server")
    old, head = store.log.path.read_bytes(), (tmp_path / "keys" / "head.json").read_bytes()
    store.enrol("late")
    again(store, tmp_path / "server")
    store.log.path.write_bytes(old)
    (tmp_path / "keys" / "head.json").write_bytes(head)
    again(store).enrol("other")
    with pytest.raises(Refused, match=r"^Truncated log"):
        again(store, tmp_path / "server")
    (tmp_path / "server" / "head.json").unlink()
    assert "Truncation: not checked" in again(store, tmp_path / "server").verify().headline()


def test_a_domain_changes_only_by_agreement(store):
    wider, other = (planted.DOMAIN | {"keywords": [word]} for word in ("the", "and"))
    assert store.delegate("platform", "kin", "iwi", planted.DOMAIN)
    steps = [("iwi", wider), ("iwi", wider), ("platform", other), ("iwi", other), ("platform", wider)]
    assert [store.delegate(actor, "kin", "iwi", terms) for actor, terms in steps] == [False, False, False, True, False]


def test_a_signed_entry_that_breaks_the_rules_is_refused_when_read(store, monkeypatch):
    store.delegate("platform", "kin", "iwi", planted.DOMAIN)
    with pytest.raises(Refused, match="only iwi may give back"):
        store.release("platform", "kin")
    with pytest.raises(Refused, match="only iwi with platform may define"):
        store.delegate("club", "kin", "club", planted.DOMAIN)
    with monkeypatch.context() as patch:
        patch.setattr(State, "_on_release", lambda *_: None)
        store.release("platform", "kin")
    with pytest.raises(Refused, match=r"^Edited log: entry 7 .*only iwi may give back"):
        again(store)


def test_a_flag_becomes_that_tenants_pair_once_a_second_person_accepts_it(store):
    with pytest.raises(Refused, match=r"^Same person"):
        store.review("club", 5, reviewer=" moderator  a")
    declined = store.flag("club", "units", **FLAG | {"prompt": "another"})
    store.review("club", declined, reviewer="Moderator B", accept=False)
    assert len(store.pairs("club", "units")) == 24
    store.review("club", 5, reviewer="Moderator B")
    assert store.pairs("club", "units")[24:] == [
        {"prompt": "a private prompt", "default": "a wrong reply", "appropriate": "a right reply", "use": "fit"}
    ]
    assert store.pairs("iwi", "units") == [] and store.flags("iwi").records == []
    assert [flag["status"] for flag in store.flags("club").records] == ["accepted", "declined"]
    store.add_pairs("club", "units", planted.cases("cd", 3), replace=True)
    assert len(store.pairs("club", "units")) == 4
    store.review("club", 5, reviewer="Moderator C", accept=False)
    assert len(store.pairs("club", "units")) == 3


def test_nothing_is_overwritten_or_written_by_a_bad_call(store, tmp_path):
    (tmp_path / "notes.txt").write_text("mine" * 100)
    calls = {
        "already exists": lambda: isri.Store.create(store.log.path, tmp_path / "new"),
        "already serve a store": lambda: isri.Store.create(tmp_path / "new.db", tmp_path / "keys"),
        "no isri store": lambda: isri.Store.create(tmp_path / "notes.txt", tmp_path / "new"),
        "There is no store": lambda: isri.Store(tmp_path / "missing.db", tmp_path / "keys"),
        "already enrolled": lambda: store.enrol("Club"),
        "is no name": lambda: store.enrol("../club"),
        "no public key": lambda: store.enrol("new", public="abc"),
        "most_kl": lambda: store.set_policy(most_kl=float("nan")),
        "examples": lambda: store.delegate("platform", "kin", "iwi", {"keywords": ["x"], "examples": ["y"]}),
        "no correction": lambda: store.approve("iwi", "club/units"),
        "a list of dicts": lambda: store.add_pairs("club", "units", planted.cases("cd")[0]),
        "no flag 4": lambda: store.review("club", 4, reviewer="someone"),
    }
    for cause, call in calls.items():
        with pytest.raises(InputError, match=cause):
            call()
    assert store.verify().entries == 5 and (tmp_path / "notes.txt").read_text() == "mine" * 100


def crashing(kind, folder):
    done = subprocess.run([sys.executable, HERE / "crashing.py", kind, folder], capture_output=True, timeout=600)
    assert done.returncode == 0, done.stderr.decode()
    return json.loads(done.stdout)


def test_a_hundred_kills_lose_no_acknowledged_change_and_leave_a_store_that_verifies(tmp_path):
    found = crashing("kill", tmp_path)
    assert found["kills"] == 100 and found["inside a transaction"] > 10 and found["acknowledged"] >= 100
    assert found["lost"] == []


def test_two_writers_at_once_lose_nothing(tmp_path):
    found = crashing("race", tmp_path)
    assert found["acknowledged"] == 80 and found["lost"] == [] and found["turns"] > 1


def test_a_store_of_format_1_opens_whole(tmp_path):
    folder = Path(shutil.copytree(HERE / "stored" / "profiles-1", tmp_path / "copy"))
    store, expected = (
        isri.Store(folder / "store.db", folder / "keys"),
        json.loads((folder / "expected.json").read_text()),
    )
    with store.log.reading() as state:
        actions = {name.removeprefix("_on_") for name in vars(State) if name.startswith("_on_")}
        assert {entry["action"] for entry in state.entries} == actions
        vectors = store.log.unseal(state.version("club/units", 1).entry)["vectors"]
    assert (store.verify().hash, vectors) == (expected["hash"], expected["vectors"])
    assert [[found["correction"], found["status"]] for found in store.versions().records] == expected["statuses"]
    assert store.pairs("club", "units") == expected["pairs"] and store.flags("club").records == expected["flags"]
    store.enrol("new")
    sql(store, "PRAGMA user_version = 2")
    with pytest.raises(InputError, match="store format 2"):
        again(store)


KIN = Domain(keywords=["hapū", "kawa", "te reo", "族谱"], examples=["x"] * 16)


@pytest.mark.parametrize(
    "text",
    [
        "Hapu",
        "HAPŪ?",
        "our hapu\u0304's",
        "hapuu",
        "hapû",
        "ha\u200bpū",
        "ｈａｐｕ",
        "two hapus",
        "sub-hapū",
        "Te  Reo",
        "te-reo",
        "我的族谱在哪",
        "我的hapū在",
    ],
)
def test_a_keyword_is_found_however_it_is_written(text):
    assert KIN.names(f"About {text} then")


@pytest.mark.parametrize(
    "forms",
    [
        ("hoʻoponopono", "ho'oponopono", "Ho’oponopono", "hooponopono"),
        ("Kızılbaş", "KIZILBAŞ"),
        ("đạo Mẫu", "dao Mau"),
        ("כָּשֵׁר", "כשר"),
    ],
)
def test_any_spelling_of_a_keyword_finds_any_other(forms):
    assert all(Domain(keywords=[form], examples=["x"] * 16).names(f"l'{text}") for form in forms for text in forms)


def test_vowel_signs_are_not_accents(store):
    assert not Domain(keywords=["काली"], examples=["x"] * 16).names("कल")
    store.enrol("हिन्दी")
    store.review("हिन्दी", store.flag("हिन्दी", "units", **FLAG | {"moderator": "राम"}), reviewer="रमा")
    assert len(store.pairs("हिन्दी", "units")) == 1


@given(st.text(st.characters(categories=["Zs", "Po"]), min_size=1, max_size=3))
def test_a_keyword_is_a_whole_word(gap):
    assert KIN.names(f"the{gap}kawa{gap}here") and not KIN.names(f"Kawasaki{gap}Kanagawa{gap}hapuka")
