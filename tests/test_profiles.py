"""Which corrections a request gets: approvals, domains and mixed batches."""

import planted
import pytest
import tiny
import torch
from governed import FIT, KIN, PLAIN, UNNAMED, applied, points, withheld

import isri
from isri import InputError, Refused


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
        payload = {"vectors": (3 * torch.randn(1, 32, generator=generator)).tolist(), "seen": [], "held_out": []}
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
