"""What the log says now, and who may add what to it. The same rules judge an entry when it is written and read."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from isri.errors import InputError, Refused
from isri.governance.keys import PLATFORM

Entry = dict[str, Any]
TENANT, SHARED, DOMAIN = "tenant", "shared", "domain"
LIVE = "live"
LEAST_COSINE = 0.9  # with the version that it follows, for a re-extracted vector to keep that one's approvals


class Authority(NamedTuple):
    public: str
    coequal: bool


@dataclass(eq=False)
class Version:
    """One extraction of a correction, for one model."""

    entry: Entry
    number: int
    approvals: set[str]
    withdrawals: set[str] = field(default_factory=set)
    gate: Entry | None = None
    stale: bool = False
    rolled_back: bool = False

    @property
    def owner(self) -> str:
        return self.entry["actor"]

    @property
    def correction(self) -> str:
        return f"{self.owner}/{self.entry['name']}"

    @property
    def scope(self) -> str:
        return self.entry["scope"]

    @property
    def model(self) -> str:
        return self.entry["model"]["identity"]

    @property
    def passed(self) -> bool:
        return self.gate is not None and not self.gate["failures"]


def _only(actor: str, allowed: str, what: str) -> None:
    if actor != allowed:
        raise Refused(f"Wrong tenant: only {allowed} may {what}, not {actor}.")


class State:
    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.policy: dict[str, Any] = {}
        self.authorities: dict[str, Authority] = {}
        self.domains: dict[str, Entry] = {}
        self.corrections: dict[str, list[Version]] = {}
        self.pairs: dict[str, list[Entry]] = defaultdict(list)  # by correction: given pairs and accepted flags
        self.flags: dict[int, Entry | None] = {}  # by entry: its review
        self.reconciled: dict[frozenset[Version], set[str]] = defaultdict(set)
        self.lineages: dict[tuple[str, str], set[str]] = defaultdict(set)  # by tenant and base: its models

    def authority(self, name: str) -> Authority:
        if name not in self.authorities:
            raise Refused(f"Wrong tenant: {name} is not enrolled in this store.")
        return self.authorities[name]

    def version(self, correction: str, number: int | None = None) -> Version:
        """By default the newest."""
        if not (versions := self.corrections.get(correction)):
            raise InputError(f"There is no correction {correction!r}; they are named OWNER/NAME.")
        if number is not None and not 1 <= number <= len(versions):
            raise InputError(f"{correction} has versions 1 to {len(versions)}, not {number}.")
        return versions[-1 if number is None else number - 1]

    def approvers(self, version: Version) -> set[str]:
        peers = {name for name, authority in self.authorities.items() if authority.coequal}
        return peers if version.scope == SHARED else {version.owner}

    def obstacle(self, version: Version) -> str:
        """What keeps a version from being used on its model, if anything does."""
        if version.gate is None:
            return "awaiting the gate"
        if not version.passed:
            return f"rejected: {'; '.join(version.gate['failures'])}"
        if version.withdrawals:
            return f"withdrawn by {', '.join(sorted(version.withdrawals))}"
        if missing := self.approvers(version) - version.approvals:
            return f"awaiting approval by {', '.join(sorted(missing))}"
        if version.scope == DOMAIN and self.domains.get(version.entry["domain"], {}).get("owner") != version.owner:
            return "its domain has been given back"
        return "rolled back" * version.rolled_back

    def usable(self, correction: str) -> list[Version]:
        return [version for version in self.corrections[correction] if not self.obstacle(version)]

    def live(self, correction: str, model: str) -> Version | None:
        return next((v for v in reversed(self.usable(correction)) if v.model == model and not v.stale), None)

    def status(self, version: Version) -> str:
        current = LIVE if self.live(version.correction, version.model) is version else "superseded"
        return self.obstacle(version) or ("stale" if version.stale else current)

    def apply(self, entry: Entry) -> None:
        if (entry["action"] == "create") == bool(self.entries):
            raise InputError("A store is created once, by its first entry.")
        getattr(self, f"_on_{entry['action']}")(entry["actor"], entry)
        self.entries.append(entry)

    def _on_create(self, actor: str, entry: Entry) -> None:
        self.authorities[PLATFORM] = Authority(entry["public"], coequal=True)
        self._on_policy(actor, entry)

    def _on_policy(self, actor: str, entry: Entry) -> None:
        _only(actor, PLATFORM, "set the gate's policy")
        self.policy = self.policy | entry["policy"]

    def _on_enrol(self, actor: str, entry: Entry) -> None:
        _only(actor, PLATFORM, "enrol")
        if not re.fullmatch(r"[0-9a-f]{64}\.[0-9a-f]{64}", entry["public"]):
            raise InputError("That is no public key; `isri profile key NAME` prints one.")
        for name, known in self.authorities.items():
            if name == entry["name"] or known.public == entry["public"]:
                raise InputError(f"{name} is already enrolled{' with that key' * (name != entry['name'])}.")
        self.authorities[entry["name"]] = Authority(entry["public"], entry["coequal"])

    def _on_delegate(self, actor: str, entry: Entry) -> None:
        name = entry["name"]
        self.authority(entry["owner"])
        _only(actor, self.domains[name]["owner"] if name in self.domains else PLATFORM, f"define the domain {name}")
        self.domains[name] = entry

    def owner_of(self, domain: str) -> str:
        if domain not in self.domains:
            raise InputError(f"There is no delegated domain {domain!r}.")
        return self.domains[domain]["owner"]

    def _on_release(self, actor: str, entry: Entry) -> None:
        _only(actor, self.owner_of(entry["name"]), f"give back the domain {entry['name']}")
        del self.domains[entry["name"]]

    def _on_pairs(self, actor: str, entry: Entry) -> None:
        correction = f"{actor}/{entry['name']}"
        self.pairs[correction] = [*(() if entry["replace"] else self.pairs[correction]), entry]

    def _on_flag(self, actor: str, entry: Entry) -> None:
        self.flags[entry["number"]] = None

    def open_flag(self, actor: str, number: int) -> Entry:
        if number not in self.flags:
            raise InputError(f"There is no flag {number}.")
        _only(actor, self.entries[number - 1]["actor"], f"review flag {number}")
        if self.flags[number] is not None:
            raise InputError(f"Flag {number} has already been reviewed.")
        return self.entries[number - 1]

    def _on_review(self, actor: str, entry: Entry) -> None:
        flag = self.open_flag(actor, entry["flag"])
        self.flags[entry["flag"]] = entry
        if entry["accepted"]:
            self.pairs[f"{actor}/{flag['name']}"].append(flag)

    def check_scope(self, owner: str, scope: str, domain: str | None) -> None:
        if scope == SHARED and not self.authority(owner).coequal:
            raise Refused(f"Wrong tenant: {owner} is no co-equal authority, so it cannot propose a shared correction.")
        if scope not in (SHARED, TENANT):
            _only(owner, self.owner_of(domain or ""), f"steer the domain {domain}")

    def _on_version(self, actor: str, entry: Entry) -> None:
        self.check_scope(actor, entry["scope"], entry["domain"])
        correction = f"{actor}/{entry['name']}"
        version = Version(entry, len(self.corrections.get(correction, ())) + 1, {actor})
        if entry["follows"] is not None:
            earlier = self.version(correction, entry["follows"])
            alike = (entry["cosine"] or 0) >= LEAST_COSINE and earlier.scope == version.scope
            version.approvals = set(earlier.approvals if alike else ())
        self.corrections.setdefault(correction, []).append(version)

    def _on_gate(self, actor: str, entry: Entry) -> None:
        _only(actor, PLATFORM, "run the gate")
        self.version(entry["correction"], entry["version"]).gate = entry

    def _on_approve(self, actor: str, entry: Entry) -> None:
        version = self.version(entry["correction"], entry["version"])
        if actor not in self.approvers(version):
            raise Refused(f"Wrong tenant: {actor} has no say over {version.correction}.")
        version.approvals.add(actor)
        version.withdrawals.discard(actor)

    def _on_withdraw(self, actor: str, entry: Entry) -> None:
        self.version(entry["correction"])
        if not (versions := [v for v in self.corrections[entry["correction"]] if actor in self.approvers(v)]):
            raise Refused(f"Wrong tenant: {actor} has no say over {entry['correction']}.")
        for version in versions:
            version.approvals.discard(actor)
            version.withdrawals.add(actor)

    def _on_rollback(self, actor: str, entry: Entry) -> None:
        wanted = self.version(entry["correction"], entry["version"])
        _only(actor, wanted.owner, f"roll back {wanted.correction}")
        if not wanted.passed:
            raise InputError(f"Version {wanted.number} of {wanted.correction} has not passed the gate.")
        for version in self.corrections[wanted.correction][wanted.number - 1 :]:
            version.rolled_back = version is not wanted if version.model == wanted.model else version.rolled_back
        wanted.stale = False

    def _on_reconcile(self, actor: str, entry: Entry) -> None:
        both = frozenset(self.version(*named) for named in entry["versions"])
        if actor not in {version.owner for version in both}:
            raise Refused(f"Wrong tenant: {actor} owns neither correction.")
        self.reconciled[both].add(actor)

    def _on_retrain(self, actor: str, entry: Entry) -> None:
        base, new = entry["base"]["identity"], entry["model"]["identity"]
        old = (self.lineages[actor, base] | {base}) - {new}
        self.lineages[actor, base].add(new)
        for version in (version for versions in self.corrections.values() for version in versions):
            version.stale |= version.owner == actor and version.scope == TENANT and version.model in old

    def _on_export(self, actor: str, entry: Entry) -> None:
        """Only a record, of which versions went into an adapter."""
