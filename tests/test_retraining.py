"""Corrections on new weights: refreshing, retraining and export, and the commands."""

import json

import planted
import pytest
import tiny
from governed import KIN, PLAIN, applied, points, withheld
from peft import PeftModel
from transformers import AutoModelForCausalLM

import isri
from isri import Refused
from isri.governance.composition import cosine


def test_other_weights_or_another_tokenizer_make_a_vector_stale(world):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template += " "
    for other in (planted.model(early=0.11), isri.Model.load(planted.network(early=0.1), tokenizer=tokenizer)):
        profiles = isri.Profiles(world.store, other)
        assert applied(profiles, "club") == [] and withheld(profiles, "club")["club/units"].startswith("stale")
        for act in (profiles.steering, lambda name, profiles=profiles: isri.run_gate(profiles, name)):
            with pytest.raises(Refused, match=r"^Stale vector: version 1 of club/units"):
                act("club/units")


def test_a_wider_tier_shares_the_pairs_and_needs_approval_anew(world):
    wider = isri.Profiles(world.store, planted.model(early=0.1, hidden_size=48))
    found = {each["correction"]: each["status"] for each in isri.refresh(wider, "club").records}
    assert found == {
        "platform/first": "awaiting approval by iwi, platform",
        "club/units": "awaiting approval by club",
        "iwi/kin": "awaiting approval by iwi",
    }
    world.store.approve("club", "club/units")
    assert wider.steering("club/units").tensor.shape == (48,) and points(wider.model_for("club"), "cd") > 3.5
    assert applied(world.profiles, "club") == ["platform/first", "club/units"]
    assert isri.refresh(wider, "club").records == []
    narrow = isri.refresh(isri.Profiles(world.store, planted.model(early=0.11)), "club").records
    assert [each["status"] for each in narrow] == ["live"] * 3


def test_a_vector_that_has_turned_needs_approval_anew_and_a_withdrawn_one_is_not_brought_back(world):
    world.store.add_pairs("club", "units", planted.cases("ef"), replace=True)
    world.store.withdraw("iwi", "platform/first")
    (world.folder / "keys" / "iwi.key").unlink()
    turned, lacking = isri.refresh(isri.Profiles(world.store, planted.model(early=0.11)), "club").records
    assert turned["status"] == "awaiting approval by club" and abs(turned["provenance"]["cosine"]) < 0.3
    assert lacking["status"].startswith("stale. Wrong tenant")


@pytest.fixture
def chats(tmp_path):
    texts = planted.sentences(40, 5)
    (tmp_path / "alpaca.json").write_text(
        json.dumps([{"instruction": text, "output": "zzz zz"} for text in texts[:20]])
    )
    turns = [[{"from": "human", "value": text}, {"from": "gpt", "value": "zz zzz"}] * 2 for text in texts[20:]]
    (tmp_path / "sharegpt.jsonl").write_text("\n".join(json.dumps({"conversations": each}) for each in turns))
    return [tmp_path / "alpaca.json", tmp_path / "sharegpt.jsonl"]


@pytest.mark.parametrize("bits", [None, 4])
def test_the_weekly_cycle(world, chats, tmp_path, bits):
    base = isri.Model.load(world.model.name, dtype="float32", device="cpu", bits=bits)
    found = isri.retrain(world.store, "club", base, chats, tmp_path / "week1", epochs=1, rate=1e-3)
    assert found.loss_after.value < found.loss_before.value - 0.02
    assert [(each.correction, each.status) for each in found.versions] == [
        (name, "live") for name in ("platform/first", "club/units", "iwi/kin")
    ]
    served = isri.Profiles(world.store, isri.Model.load(tmp_path / "week1", dtype="float32", device="cpu", bits=bits))
    assert applied(served, "club") == ["platform/first", "club/units"]
    old, new = (
        profiles.payload(world.store.log._state.version("club/units", n))[0]
        for profiles, n in ((world.profiles, 1), (served, 2))
    )
    assert 0.9 < cosine(old, new) == found.versions[1].provenance["cosine"] < 1
    assert world.store.standing("club/units", 1).status == ("live" if bits else "stale")
    assert applied(world.profiles, "iwi") == ["platform/first", "iwi/words"]
    isri.retrain(world.store, "club", base, chats, tmp_path / "week2", epochs=1, rate=1e-3, seed=1)
    assert withheld(served, "club") == {"club/units": "stale"}
    with pytest.raises(Refused, match=r"^Stale vector: .*retired"):
        served.steering("club/units", 2)
    world.store.rollback("club", "club/units", 2)
    assert applied(served, "club") == ["platform/first", "club/units"]


def test_an_exported_adapter_holds_the_correction_and_spares_the_domain(world, chats, tmp_path, monkeypatch):
    isri.retrain(world.store, "club", world.model, chats, tmp_path / "week", epochs=0.2)
    profiles = isri.Profiles(world.store, isri.Model.load(tmp_path / "week", dtype="float32", device="cpu"))
    with pytest.raises(isri.ExportError, match="fails the gate"):
        monkeypatch.setattr("isri.workflows.profile_export._MOST_LEAK", 0)
        isri.export_profile(profiles, "club", tmp_path / "out", steps=2)
    assert not any((tmp_path / "out").iterdir())
    monkeypatch.undo()
    checks = isri.export_profile(profiles, "club", tmp_path / "out").records
    assert checks[-1]["check"] == "others' domains" and all(each["passed"] is not False for each in checks)
    merged = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(world.model.name), tmp_path / "out")
    assert points(isri.Model.load(merged.merge_and_unload(), tokenizer=tiny.tokenizer()), "cd") > 3.3


def test_the_commands(command, world, chats, tmp_path, monkeypatch):
    monkeypatch.setenv("ISRI_STORE", str(world.folder / "store.db"))
    monkeypatch.setenv("ISRI_KEYS", str(world.folder / "keys"))
    model = world.model.name, "--dtype", "float32"
    command("profile", "enrol", "new", "--public", command("profile", "key", "new", "--keys", tmp_path / "own").out)
    command("profile", "lend", "new", world.folder / "keys", "--keys", tmp_path / "own")
    (tmp_path / "cases.json").write_text(json.dumps(planted.cases("ba")))
    assert (
        command("profile", "pairs", "bad", tmp_path / "cases.json", "--as", "new", "--keys", tmp_path / "own").out
        == "24 pairs.\n"
    )
    assert (
        "awaiting the gate"
        in command("profile", "propose", *model, "bad", "--as", "new", "--keys", tmp_path / "own").out
    )
    judged = command("profile", "gate", *model, "new/bad")
    assert judged.code == 1 and "rejected: category first" in judged.out
    number = command(
        "profile",
        "flag",
        "units",
        "--as",
        "club",
        "--prompt",
        "p",
        "--output",
        "c",
        "--correction",
        "d",
        "--moderator",
        "A",
    ).out
    assert command("profile", "review", number.strip(), "--as", "club", "--reviewer", "a", "--accept").code == 2
    command("profile", "review", number.strip(), "--as", "club", "--reviewer", "B", "--decline")
    assert "declined" in command("profile", "flags", "--as", "club").out
    assert "withdrawn by iwi" in command("profile", "withdraw", "platform/first", "--as", "iwi").out
    replies = json.loads(
        command("profile", "generate", *model, PLAIN, KIN, "--as", "club", "--as", "new", "--json").out
    )["replies"]
    assert [[line["correction"] for line in each["receipt"]["applied"]] for each in replies] == [
        ["club/units"],
        ["iwi/kin"],
    ]
    assert "live" in command("profile", "approve", "platform/first", "--as", "iwi").out
    assert (
        command("profile", "retrain", *model, *chats, "--as", "club", "--epochs", 0.2, "--out", tmp_path / "week").code
        == 0
    )
    assert "live" in command("profile", "rollback", "club/units", 1, "--as", "club").out
    assert "No versions" in command("profile", "refresh", *model, "--as", "club").out
    assert (
        "iwi (co-equal)" in command("profile", "show").out and "KL on chat" in command("profile", "show", "iwi/kin").out
    )
    assert (
        "retrain" in command("profile", "log").out
        and json.loads(command("profile", "verify", "--json").out)["anchored"]
    )
