"""What a correction has to show before it goes live."""

import shutil

import planted
import pytest
from governed import FIT, PLAIN, withheld

import isri
from isri import InputError, Refused
from isri.governance import corrections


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
