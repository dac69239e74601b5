"""Corrections on a model: the gate, approvals, domains, mixed batches, retraining and export."""

import json
import shutil
from types import SimpleNamespace

import planted
import pytest
import tiny
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

import isri
from isri import InputError, Refused
from isri.governance import corrections
from isri.governance.composition import cosine
from isri.steering.cases import Cases

PLAIN, KIN, UNNAMED = "moon story plum mint", "moon story HAPU mint", "TERN MOA SWIFT KIWI"
FIT = {"layer": 2, "budget": 0.004}


def opened(folder, model):
    store = isri.Store(folder / "store.db", folder / "keys")
    return store, isri.Profiles(store, model)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """A shared correction, one of each tenant's own, and one for a delegated domain, all live."""
    root = tmp_path_factory.mktemp("governed")
    model = isri.Model.load(tiny.saved(planted.network(early=0.1), root / "model"), dtype="float32", device="cpu")
    isri.Store.create(root / "store" / "store.db", root / "store" / "keys", tasks=[], suite=planted.write_suite(root))
    store, profiles = opened(root / "store", model)
    store.enrol("club")
    store.enrol("iwi", coequal=True)
    store.delegate("platform", "kin", "iwi", planted.DOMAIN)
    for owner, name, cases, scope in (
        ("platform", "first", planted.cases("ab"), {"shared": True}),
        ("club", "units", planted.cases("cd"), {}),
        ("iwi", "words", planted.cases("gh"), {}),
        ("iwi", "kin", planted.cases("ef", words=planted.BIRDS), {"domain": "kin"}),
    ):
        store.add_pairs(owner, name, cases)
        isri.propose(profiles, owner, name, **scope, **FIT)
    store.approve("iwi", "platform/first")
    return root, model


@pytest.fixture
def world(built, tmp_path):
    store, profiles = opened(shutil.copytree(built[0] / "store", tmp_path / "store"), built[1])
    return SimpleNamespace(store=store, profiles=profiles, model=built[1], folder=tmp_path / "store")


def applied(profiles, tenant, prompt=PLAIN):
    return [line.correction for line in profiles.receipt(tenant, prompt).applied]


def withheld(profiles, tenant, prompt=PLAIN):
    return {line.correction: line.reason for line in profiles.receipt(tenant, prompt).withheld}


def points(model, letters):
    return Cases.of(letters, planted.cases(letters, seed=9)).points([model])[0].mean()


def test_a_request_gets_the_sum_of_the_shared_vectors_and_its_own_tenants(world):
    profiles, ids = world.profiles, torch.tensor(world.model.encode([PLAIN]))
    assert applied(profiles, "club") == ["platform/first", "club/units"] and withheld(profiles, "club") == {}
    total = profiles.steering("platform/first").tensor + profiles.steering("club/units").tensor
    network = planted.network(early=0.1)
    last = (torch.arange(ids.shape[1]) == ids.shape[1] - 1)[:, None]
    network.model.layers[2].register_forward_hook(lambda _, inputs, output: output + last * total * scale)
    scale = profiles.receipt("club", PLAIN).scaled.get(2, 1.0)
    tiny.close(profiles.model_for("club", PLAIN).logits(ids), network(ids).logits)
    assert points(profiles.model_for("club"), "cd") > 3.5 > 3.2 > points(profiles.model_for("iwi"), "cd")


@pytest.mark.parametrize("prompt", [KIN, UNNAMED, f"{PLAIN}. {UNNAMED}. {PLAIN}."])
def test_in_a_delegated_domain_exactly_the_owners_vector_applies(world, prompt):
    profiles, ids = world.profiles, torch.tensor(world.model.encode([prompt]))
    assert applied(profiles, "club", prompt) == ["iwi/kin"]
    assert applied(profiles, "iwi", prompt) == ["iwi/words", "iwi/kin"]
    assert withheld(profiles, "club", prompt) == dict.fromkeys(
        ["platform/first", "club/units"], "the request is in the domain kin, which iwi owns"
    )
    tiny.close(
        profiles.model_for("club", prompt).logits(ids), world.model.steered(profiles.steering("iwi/kin")).logits(ids)
    )


def test_an_earlier_turn_keeps_a_conversation_in_the_domain(world):
    chat = [{"role": role, "content": text} for role, text in (("user", KIN), ("assistant", PLAIN), ("user", PLAIN))]
    assert applied(world.profiles, "club", chat) == ["iwi/kin"]


def test_in_doubt_or_in_two_owners_domains_nothing_applies(world, monkeypatch):
    world.store.delegate("platform", "walks", "club", planted.DOMAIN | {"keywords": ["tramp"]})
    assert applied(world.profiles, "club", "hapū tramp") == []
    monkeypatch.setattr(isri.Profiles, "_domains", lambda *_: [{"kin": "uncertain"}])
    assert applied(world.profiles, "club") == [] and "may be in" in withheld(world.profiles, "club")["platform/first"]


def test_a_domain_stays_closed_without_its_owners_key_and_opens_when_given_back(world):
    (world.folder / "keys" / "iwi.key").rename(world.folder / "iwi.key")
    assert applied(world.profiles, "club", KIN) == [] and "not lent" in withheld(world.profiles, "club", KIN)["iwi/kin"]
    with pytest.raises(Refused, match=r"^Wrong tenant"):
        world.profiles.generate([("iwi", PLAIN)])
    (world.folder / "iwi.key").rename(world.folder / "keys" / "iwi.key")
    world.store.release("iwi", "kin")
    assert applied(world.profiles, "club", KIN) == ["platform/first", "club/units"]


def test_others_cannot_register_a_correction_in_a_domain(world):
    world.store.add_pairs("platform", "kin", planted.cases("fe", words=planted.BIRDS))
    with pytest.raises(Refused, match=r"^Delegated domain: 2\d pairs of platform/kin lie in kin"):
        isri.propose(world.profiles, "platform", "kin", shared=True, **FIT)
    with pytest.raises(Refused, match="only iwi may steer the domain kin"):
        isri.propose(world.profiles, "club", "units", domain="kin", **FIT)
    with pytest.raises(Refused, match="no co-equal authority"):
        isri.propose(world.profiles, "club", "units", shared=True, **FIT)
    world.store.add_pairs("club", "units", planted.cases("cd", 3, words=planted.BIRDS))
    assert isri.propose(world.profiles, "club", "units", **FIT).provenance["data"]["left_out"] == 3


def test_a_shared_correction_needs_every_co_equal_authority_and_each_can_stop_it(world):
    store, profiles = world.store, world.profiles
    other = isri.Store(world.folder / "store.db", world.folder / "keys")
    other.withdraw("iwi", "platform/first")
    assert withheld(profiles, "club") == {"platform/first": "withdrawn by iwi"}
    assert isri.propose(profiles, "platform", "first", shared=True, **FIT).status == "awaiting approval by iwi"
    assert store.rollback("platform", "platform/first", 1).status == "withdrawn by iwi"
    assert store.approve("iwi", "platform/first", 1).status == "live"
    for act in (store.approve, store.withdraw):
        with pytest.raises(Refused, match="club has no say"):
            act("club", "platform/first")
    with pytest.raises(Refused, match="platform has no say"):
        store.withdraw("platform", "iwi/kin")
    store.enrol("newcomer", coequal=True)
    assert applied(profiles, "club") == ["club/units"]


def test_conflicting_peers_are_both_withheld_until_both_agree(world):
    store, profiles = world.store, world.profiles
    store.set_policy(most_fall=4)
    store.add_pairs("iwi", "reverse", planted.cases("ba"))
    isri.propose(profiles, "iwi", "reverse", shared=True, **FIT)
    store.approve("platform", "iwi/reverse")
    for owner in ("iwi", "platform"):
        assert withheld(profiles, "club") == {
            "platform/first": "it conflicts with iwi/reverse",
            "iwi/reverse": "it conflicts with platform/first",
        }
        store.reconcile(owner, "platform/first", "iwi/reverse")
    assert len(applied(profiles, "club")) == 3


def test_the_sum_is_capped_at_half_of_the_residual(world):
    world.store.set_policy(most_kl=9, most_fall=4)
    found = isri.propose(world.profiles, "club", "units", layer=2, strength=5)
    [profile] = world.profiles.composed([("club", PLAIN)])
    assert profile.receipt.scaled[2] < 0.2
    assert float(profile.vectors[2].norm()) == pytest.approx(found.provenance["residual_norms"][0] / 2)


def test_the_gate_rejects_what_does_not_help_or_harms_a_category_or_costs_too_much(world):
    store, profiles = world.store, world.profiles
    store.add_pairs("club", "reverse", planted.cases("ba"))
    harmful = isri.propose(profiles, "club", "reverse", **FIT)
    assert harmful.status.startswith("rejected: category first") and harmful.gate["checks"][0]["passed"]
    assert isri.propose(profiles, "club", "units", layer=2, strength=-0.1).status.startswith("rejected: its own cases")
    store.set_policy(most_kl=0.001)
    assert isri.propose(profiles, "club", "units", **FIT).status.startswith("rejected: KL on chat text")
    assert [line[:2] for line in profiles.receipt("club", PLAIN).applied] == [("platform/first", 1), ("club/units", 1)]
    with pytest.raises(InputError, match="has not passed the gate"):
        store.rollback("club", "club/reverse", 1)
    assert store.approve("club", "club/reverse").status.startswith("rejected")


def test_small_falls_of_a_category_do_not_add_up_even_by_way_of_a_withdrawal(world):
    def proposed(name):
        world.store.add_pairs("club", name, planted.cases("ba"))
        return isri.propose(world.profiles, "club", name, layer=2, strength=0.02).status

    assert proposed("one") == "live" and proposed("two").startswith("rejected: category first")
    world.store.withdraw("club", "club/one")
    assert proposed("two") == "live"
    world.store.approve("club", "club/one")
    assert withheld(world.profiles, "club") == {"club/two": "awaiting the gate, beside club/one"}
    assert isri.run_gate(world.profiles, "club/two").status.startswith("rejected: category first")


def test_a_shared_correction_stays_guarded_when_its_pairs_are_replaced(world):
    world.store.add_pairs("platform", "first", planted.cases("gh", 2), replace=True)
    world.store.add_pairs("club", "reverse", planted.cases("ba"))
    assert "; platform/first, -" in isri.propose(world.profiles, "club", "reverse", **FIT).status


def test_the_platform_cannot_gate_a_live_domain_correction_away_and_no_one_changes_a_corrections_reach(world):
    world.store.set_policy(most_kl=1e-9)
    assert isri.run_gate(world.profiles, "iwi/kin").status == "live"
    with pytest.raises(InputError, match="platform/first is shared"):
        isri.propose(world.profiles, "platform", "first", **FIT)


def test_copies_on_other_models_follow_the_approved_version(world):
    store, (first, second) = world.store, (isri.Profiles(world.store, planted.model(early=n)) for n in (0.11, 0.12))
    for profiles in (first, second):
        isri.refresh(profiles, "club")
    assert store.standing("club/units").provenance["follows"] == 1
    store.withdraw("iwi", "platform/first")
    assert applied(first, "club") == ["club/units"]
    store.approve("iwi", "platform/first")
    assert applied(world.profiles, "club") == applied(first, "club") == ["platform/first", "club/units"]
    isri.propose(world.profiles, "club", "units", layer=1, budget=0.002)
    assert [each["version"] for each in isri.refresh(first, "club").records] == [5]
    store.rollback("club", "club/units", 1)
    assert first.receipt("club", PLAIN).applied[1][:2] == ("club/units", 2)


@pytest.mark.parametrize(
    "prompt", ["", [], ["hi"], [{"role": "user"}], [{"role": "user", "content": [{"text": "hi"}]}]]
)
def test_a_malformed_prompt_is_refused(world, prompt):
    with pytest.raises(InputError, match="A prompt is some text"):
        world.profiles.generate([("club", prompt)])


@pytest.mark.parametrize(
    ("status", "live"), [("preserved", True), ("uninformative", True), ("degraded", False), ("inconclusive", False)]
)
def test_the_gate_runs_the_benchmarks_and_an_open_one_is_no_pass(world, benchmark_data, monkeypatch, status, live):
    world.store.set_policy(tasks=["arc_easy"], items=8)
    monkeypatch.setattr("isri.evaluation.preservation.preservation", lambda *_: status)
    assert (isri.propose(world.profiles, "club", "units", data=benchmark_data, **FIT).status == "live") == live


def test_missing_benchmark_data_stops_before_any_work(world, tmp_path):
    world.store.set_policy(tasks=["arc_easy"])
    with pytest.raises(InputError, match="needs the data of arc_easy"):
        isri.propose(world.profiles, "club", "units", data=tmp_path, **FIT)
    assert world.store.standing("club/units").version == 1


def test_a_tenant_cannot_pass_its_own_gate(world, tmp_path):
    (own := tmp_path / "own").mkdir()
    shutil.copy(world.folder / "keys" / "club.key", own)
    profiles = isri.Profiles(isri.Store(world.folder / "store.db", own), world.model)
    assert isri.propose(profiles, "club", "units", **FIT).status == "awaiting the gate"
    with pytest.raises(Refused, match="only platform may run the gate"):
        profiles.store.log.append("club", "gate", correction="club/units", version=2, failures=[], beside=[])
    assert isri.run_gate(world.profiles, "club/units").status == "live"


def test_a_gate_is_not_recorded_if_the_profile_changed_meanwhile(world, monkeypatch):
    record = corrections.recorded
    monkeypatch.setattr(
        corrections, "recorded", lambda checks: world.store.withdraw("iwi", "platform/first") and record(checks)
    )
    with pytest.raises(InputError, match="changed meanwhile"):
        isri.propose(world.profiles, "club", "units", **FIT)
    assert world.store.standing("club/units").status == "awaiting the gate"


def test_any_version_can_be_rolled_back_to(world):
    first = world.profiles.steering("club/units").tensor
    isri.propose(world.profiles, "club", "units", layer=1, budget=0.01)
    assert world.store.standing("club/units", 1).status == "superseded"
    world.store.rollback("club", "club/units", 1)
    assert torch.equal(world.profiles.steering("club/units").tensor, first)
    assert world.store.standing("club/units", 2).status == "rolled back"
    assert world.store.rollback("club", "club/units", 2).status == "live"
    with pytest.raises(Refused, match="only club may roll back"):
        world.store.rollback("iwi", "club/units", 1)


def test_a_batch_from_16_tenants_equals_each_row_alone(world, monkeypatch):
    """On a model whose text is sensitive to any vector, with versions written straight into the log."""
    model, generator = isri.Model.load(tiny.network(), tokenizer=tiny.tokenizer()), torch.Generator().manual_seed(0)
    store, profiles, requests = world.store, isri.Profiles(world.store, model), []
    monkeypatch.setattr("isri.governance.detection.Detector._classifiers", {})  # random weights know no subjects

    def add(owner, layer, scope="tenant", domain=None):
        payload = {"vectors": (3 * torch.randn(1, 32, generator=generator)).tolist(), "seen": []}
        record = {"scope": scope, "domain": domain, "follows": None, "layers": [layer], "residual_norms": [99.0]}
        store.log.append(owner, "version", payload, name="own", model=profiles.about, **record)
        store.log.append("platform", "gate", correction=f"{owner}/own", version=1, failures=[], beside=[])

    add("platform", 1, "shared")
    store.approve("iwi", "platform/own")
    add("iwi", 2, "domain", "kin")
    for number in range(16):
        store.enrol(tenant := f"t{number}")
        add(tenant, number % 4)
        requests += [(tenant, PLAIN), (tenant, PLAIN * (number + 2) if number % 3 else KIN)]
    assert [applied(profiles, *request) for request in requests[:2]] == [["platform/own", "t0/own"], ["iwi/own"]]
    together = profiles.generate(requests, 10)
    alone = [profiles.model_for(*request).generate([request[1]], 10, chat=True)[0] for request in requests]
    assert [reply.text for reply in together] == alone and len(set(alone[::2])) > 8
    assert [reply.receipt for reply in together] == [profiles.receipt(*request) for request in requests]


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
