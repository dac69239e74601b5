"""A store with live corrections on a hand-built model, for the tests of serving, the gate and retraining."""

import shutil
from types import SimpleNamespace

import planted
import pytest
import tiny

import isri
from isri.steering.cases import Cases

PLAIN, KIN, UNNAMED = "moon story plum mint", "moon story HAPU mint", "TERN MOA SWIFT KIWI"
FIT = {"layer": 2, "budget": 0.004}


def opened(folder, model):
    store = isri.Store(folder / "store.db", folder / "keys")
    return store, isri.Profiles(store, model)


@pytest.fixture(scope="session")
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
