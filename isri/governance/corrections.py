"""From an authority's pairs to a version of its correction, and through the gate."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from isri.engine.journal import digest, versions
from isri.errors import InputError, Refused
from isri.governance.composition import cosine, summed
from isri.governance.detection import INSIDE
from isri.governance.gate import Gate, helps, recorded
from isri.governance.keys import PLATFORM, checked_name
from isri.governance.records import Listing, Standing, standings
from isri.governance.serving import Profiles
from isri.governance.state import DOMAIN, SHARED, TENANT, State, Version
from isri.governance.store import correction_name
from isri.probing.cases import TEXTS
from isri.progress import notice
from isri.report.result import plain
from isri.steering.cases import Cases
from isri.steering.methods import METHODS
from isri.steering.states import typical_norms
from isri.steering.tuning import checked_budget, validation_texts

LEAST_PAIRS = 20
ADDITIVE = ("caa", "repe")
_SETTINGS = ("method", "layer", "budget", "strength", "seed")


def usable_cases(profiles: Profiles, owner: str, name: str) -> tuple[Cases, int]:
    """A correction's pairs, less those inside a domain that is another's, and how many that left out."""
    rows = profiles.store.pairs(owner, name)
    matches = profiles.domains(["\n".join(row[text] for text in TEXTS) for row in rows])
    with profiles.store.log.reading() as state:
        closed = [
            {d for d, match in each.items() if match == INSIDE and state.owner_of(d) != owner} for each in matches
        ]
    kept = [row for row, domains in zip(rows, closed, strict=True) if not domains]
    lost = f"{len(rows) - len(kept)} pairs of {owner}/{name} lie in {', '.join(sorted(set().union(*closed)))}"
    if len(kept) < LEAST_PAIRS <= len(rows):
        raise Refused("Delegated domain", f"{lost}, which is not {owner}'s to steer, and too few others are left.")
    if len(kept) < LEAST_PAIRS:
        raise InputError(f"{owner}/{name} has {len(rows)} pairs; fitting and judging need at least {LEAST_PAIRS}.")
    return Cases.of(f"{owner}/{name}", kept), len(rows) - len(kept)


def held_out(profiles: Profiles, version: Version) -> Cases:
    """Those that the version was sealed with, so that no later change of pairs weakens or blocks a gate."""
    return Cases.of(version.correction, profiles.payload(version).held_out)


def _extract(
    profiles: Profiles, owner: str, name: str, scope: dict[str, Any], settings: dict[str, Any], earlier: Version | None
) -> Version:
    model, (cases, left_out), strength = profiles.model, usable_cases(profiles, owner, name), settings["strength"]
    if left_out:
        notice(f"{left_out} pairs of {cases.name} lie in others' domains, and are left out.")
    options = {key: settings[key] for key in ("layer", "budget", "seed")}
    fitting, judged = cases.halves(settings["seed"])
    found = METHODS[settings["method"]](model, fitting, **options)
    found = found if strength is None else found * strength
    vectors = dict(zip(found.layers, torch.atleast_2d(found.tensor), strict=True))
    norms = typical_norms(model, [text.whole for text in validation_texts(model, 0, 12)], found.layers)
    record = {
        "model": profiles.about,
        "description": found.headline(),
        "layers": found.layers,
        "residual_norms": list(norms.values()),
        "settings": settings,
        "calibration": found.fit.get("validation"),
        "data": {"hash": digest(sorted(cases.digests())), "pairs": cases.pairs, "left_out": left_out},
        "follows": earlier and earlier.number,
        "cosine": cosine(vectors, profiles.vectors(earlier)) if earlier and _alike(earlier, profiles.about) else None,
        "software": versions(),
    }
    payload = {"vectors": [each.tolist() for each in vectors.values()], "seen": found.fit["seen"]}
    payload["held_out"] = judged.cases
    entry = profiles.store.log.append(owner, "version", payload, name=name, **scope, **plain(record))
    with profiles.store.log.reading() as state:
        return next(each for each in state.corrections[f"{owner}/{name}"] if each.entry["number"] == entry["number"])


def _judge(profiles: Profiles, version: Version, gate: Gate) -> Standing:
    profiles.check_fresh(version)
    with profiles.store.log.reading() as state:
        others = state.companions(version)
    shared = [each for each in others if each.scope == SHARED]
    without, within, common = (
        profiles.under(summed(some, profiles.vectors)[0]) for some in (others, [*others, version], shared)
    )
    checks = [helps(held_out(profiles, version), without, within)]
    if version.scope != DOMAIN:  # which no request outside its domain gets
        # Small falls must not add up, so a tenant's are counted from the shared profile, and those of that from none.
        baselines = [profiles.model, common] if version.scope == SHARED else [common]
        checks += gate.categories([held_out(profiles, each) for each in shared], baselines, within)
    record = recorded(checks + gate.capability(profiles.model, within))
    beside = [[each.correction, each.number] for each in others]

    def unchanged(state: State) -> None:
        now = [[each.correction, each.number] for each in state.companions(version)]
        if now != beside or state.policy != gate.policy:
            raise InputError(f"The profile changed meanwhile; run `isri profile gate` on {version.correction} again.")

    named = {"correction": version.correction, "version": version.number}
    profiles.store.log.append(PLATFORM, "gate", check=unchanged, **named, beside=beside, **record)
    return profiles.store.standing(version.correction, version.number)


def gate_of(profiles: Profiles, data: str | Path | None) -> Gate | None:
    """The gate, if the keys can sign for the platform."""
    key = profiles.store.log.keys.get(PLATFORM)
    with profiles.store.log.reading() as state:
        return Gate(state.policy, data) if key and key.sign else None


def _judged(profiles: Profiles, version: Version, gate: Gate | None) -> Standing:
    return _judge(profiles, version, gate) if gate else profiles.store.standing(version.correction, version.number)


def propose(
    profiles: Profiles,
    owner: str,
    name: str,
    *,
    shared: bool = False,
    domain: str | None = None,
    method: str = "caa",
    layer: int | list[int] | None = None,
    budget: float | None = None,
    strength: float | None = None,
    data: str | Path | None = None,
    seed: int = 0,
) -> Standing:
    """Extract a new version from the correction's pairs and, with the platform's key at hand, run the gate.

    It is for the owner's own requests, for everyone's (`shared`), or for everyone's in a `domain` of the owner's.
    Layer and strength are chosen under a KL `budget`, unless both are given.
    """
    owner, name, domain = checked_name(owner), checked_name(name), domain and checked_name(domain)
    if shared and domain:
        raise InputError("A correction is shared or for a domain, not both.")
    if method not in ADDITIVE:
        raise InputError(f"Corrections are summed, so the method is {' or '.join(ADDITIVE)}, not {method!r}.")
    if strength is not None and (layer is None or budget is not None):
        raise InputError("A strength goes with a layer, and in the place of a budget.")
    scope = {"scope": SHARED if shared else DOMAIN if domain else TENANT, "domain": domain}
    with profiles.store.log.reading() as state:
        profiles.store.check_signer(owner)
        state.check_scope(owner, name, str(scope["scope"]), domain)
    chosen = method, layer, checked_budget(budget) if strength is None else None, strength, seed
    gate, settings = gate_of(profiles, data), dict(zip(_SETTINGS, chosen, strict=True))
    return _judged(profiles, _extract(profiles, owner, name, scope, settings, None), gate)


def run_gate(
    profiles: Profiles, correction: str, version: int | None = None, *, data: str | Path | None = None
) -> Standing:
    """Judge a version, by default the newest, as the platform. It needs a key that reads for the owner."""
    with profiles.store.log.reading() as state:
        profiles.store.check_signer(PLATFORM)
        found, policy = state.version(correction_name(correction), version), state.policy
    return _judge(profiles, found, Gate(policy, data))


def _alike(version: Version, model: dict[str, Any]) -> bool:
    return all(version.entry["model"][key] == model[key] for key in ("layers", "width"))


def _outdated(state: State, tenant: str, model: dict[str, Any]) -> list[Version]:
    """Of each correction that concerns the tenant: the last version that was itself approved, unless the model has it.

    One for a model of the same shape goes before any other. Comparing with that, vectors cannot drift week by week.
    """
    found = []
    for correction, known in state.corrections.items():
        approved = [each for each in known if each.source is None and not state.obstacle(each)]
        if approved and (known[0].scope != TENANT or known[0].owner == tenant):
            wanted = max(approved, key=lambda each: (_alike(each, model), each.number))
            if (own := state.current(correction, model["identity"])) is None or own.number < wanted.number:
                found.append(wanted)
    return sorted(found, key=lambda version: version.scope != SHARED)  # the others are judged on top of those


def refreshed(profiles: Profiles, tenant: str, gate: Gate | None) -> list[Standing]:
    with profiles.store.log.reading() as state:
        state.authority(tenant)
        outdated = _outdated(state, tenant, profiles.about)
    found = []
    for earlier in outdated:
        old, settings = earlier.entry, earlier.entry["settings"]
        if _alike(earlier, profiles.about):
            settings = settings | {"layer": old["layers"]}
        else:  # another tier: its layers and its scale have to be found anew
            settings = settings | {"layer": None, "strength": None, "budget": checked_budget(settings["budget"])}
        try:
            profiles.store.check_signer(earlier.owner)
            scope = {key: old[key] for key in ("scope", "domain")}
            version = _extract(profiles, earlier.owner, old["name"], scope, settings, earlier)
            found.append(_judged(profiles, version, gate))
        except InputError as error:  # one correction must not cost the others
            if isinstance(error, Refused) and error.kind not in ("Wrong tenant", "Delegated domain"):
                raise
            notice(f"{earlier.correction} stays stale. {error}")
            found.append(replace(profiles.store.standing(earlier.correction, earlier.number), status=f"stale. {error}"))
    return found


def refresh(profiles: Profiles, tenant: str = PLATFORM, *, data: str | Path | None = None) -> Listing:
    """Extract, calibrate and judge again, on this model, every correction that a tenant's requests had on another."""
    return standings(refreshed(profiles, checked_name(tenant), gate_of(profiles, data)))
