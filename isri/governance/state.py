"""What the log says now, and who may add what to it. The same rules judge an entry when it is written and read."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from isri.errors import InputError, Refused
from isri.governance.keys import PLATFORM

Entry = dict[str, Any]
TENANT, SHARED, DOMAIN = "tenant", "shared", "domain"
LIVE = "live"
_TERMS = "owner", "keywords", "examples", "counterexamples"
LEAST_COSINE = 0.9  # with an approved version, for a re-extracted vector to share its approvals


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
    source: Version | None = None  # the approved version that it is so like that it shares its approvals

    @property
    def root(self) -> Version:
        return self.source or self

    @property
    def reach(self) -> tuple[str, str | None]:
        """Equal for versions that apply to the same requests."""
        return self.scope, self.owner if self.scope == TENANT else self.entry["domain"]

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
        raise Refused("Wrong tenant", f"only {allowed} may {what}, not {actor}.")


class State:
    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.policy: dict[str, Any] = {}
        self.authorities: dict[str, Authority] = {}
        self.domains: dict[str, Entry] = {}
        self.amendments: dict[str, Entry] = {}  # by domain: a new definition that one side has yet to agree to
        self.corrections: dict[str, list[Version]] = {}
        self.pairs: dict[str, list[Entry]] = defaultdict(list)  # by correction: given pairs and accepted flags
        self.flags: dict[int, Entry | None] = {}  # by entry: its review
        self.reconciled: dict[frozenset[Version], set[str]] = defaultdict(set)
        self.lineages: dict[tuple[str, str], set[str]] = defaultdict(set)  # by tenant and base: its models

    def authority(self, name: str) -> Authority:
        if name not in self.authorities:
            raise Refused("Wrong tenant", f"{name} is not enrolled in this store.")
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

    def _barred(self, version: Version) -> str:
        if version.gate is None:
            return "awaiting the gate"
        if not version.passed:
            return f"rejected: {'; '.join(version.gate['failures'])}"
        if version.withdrawals:
            return f"withdrawn by {', '.join(sorted(version.withdrawals))}"
        if version.scope == DOMAIN and self.domains.get(version.entry["domain"], {}).get("owner") != version.owner:
            return "its domain has been given back"
        return "rolled back" * version.rolled_back

    def obstacle(self, version: Version) -> str:
        """What keeps a version from being used on its model, if anything does."""
        missing = sorted(self.approvers(version) - version.approvals)
        return self._barred(version) or f"awaiting approval by {', '.join(missing)}" * bool(missing)

    def current(self, correction: str, model: str) -> Version | None:
        """The newest version for a model that is in use or, failing that, that only lacks approval."""
        fresh = [v for v in self.corrections[correction] if v.model == model and not v.stale and not self._barred(v)]
        return max(fresh, key=lambda version: (not self.obstacle(version), version.number), default=None)

    def companions(self, version: Version) -> list[Version]:
        """The versions of other corrections that this one would be added to."""
        found = (self.current(name, version.model) for name in self.corrections if name != version.correction)
        return [v for v in found if v and (v.reach == version.reach or (v.scope, version.scope) == (SHARED, TENANT))]

    def status(self, version: Version) -> str:
        if obstacle := self.obstacle(version) or "stale" * version.stale:
            return obstacle
        if self.current(version.correction, version.model) is not version:
            return "superseded"
        # Otherwise corrections that each pass alone could be brought together by approvals or rollbacks.
        gate: Any = version.gate
        for other in self.companions(version):
            earlier = other.reach == version.reach and other.gate and other.gate["number"] < gate["number"]
            if earlier and not self.obstacle(other) and [other.correction, other.number] not in gate["beside"]:
                return f"awaiting the gate, beside {other.correction}"
        return LIVE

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
        """A domain decides whose steering a request gets, so neither side may change its extent alone."""
        name, offer = entry["name"], self.amendments.get(entry["name"])
        self.authority(entry["owner"])
        sides = {PLATFORM, self.domains[name]["owner"] if name in self.domains else PLATFORM}
        if actor not in sides:
            raise Refused(
                "Wrong tenant", f"only {' with '.join(sorted(sides))} may define the domain {name}, not {actor}."
            )
        agreed = {offer["actor"]} if offer and all(offer[term] == entry[term] for term in _TERMS) else set()
        self.amendments.pop(name, None)
        (self.domains if agreed | {actor} == sides else self.amendments)[name] = entry

    def owner_of(self, domain: str) -> str:
        if domain not in self.domains:
            raise InputError(f"There is no delegated domain {domain!r}.")
        return self.domains[domain]["owner"]

    def _on_release(self, actor: str, entry: Entry) -> None:
        _only(actor, self.owner_of(entry["name"]), f"give back the domain {entry['name']}")
        del self.domains[entry["name"]]
        self.amendments.pop(entry["name"], None)

    def _on_pairs(self, actor: str, entry: Entry) -> None:
        correction = f"{actor}/{entry['name']}"
        kept = [each for each in self.pairs[correction] if each["action"] == "flag" or not entry["replace"]]
        self.pairs[correction] = [*kept, entry]

    def _on_flag(self, actor: str, entry: Entry) -> None:
        self.flags[entry["number"]] = None

    def own_flag(self, actor: str, number: int) -> Entry:
        if number not in self.flags:
            raise InputError(f"There is no flag {number}.")
        _only(actor, self.entries[number - 1]["actor"], f"review flag {number}")
        return self.entries[number - 1]

    def _on_review(self, actor: str, entry: Entry) -> None:
        flag = self.own_flag(actor, entry["flag"])
        self.flags[entry["flag"]], correction = entry, f"{actor}/{flag['name']}"
        others = [each for each in self.pairs[correction] if each is not flag]
        self.pairs[correction] = [*others, flag] if entry["accepted"] else others

    def check_scope(self, owner: str, name: str, scope: str, domain: str | None) -> None:
        if scope == SHARED and not self.authority(owner).coequal:
            raise Refused(
                "Wrong tenant", f"{owner} is no co-equal authority, so it cannot propose a shared correction."
            )
        if scope not in (SHARED, TENANT):
            _only(owner, self.owner_of(domain or ""), f"steer the domain {domain}")
        for first in self.corrections.get(f"{owner}/{name}", [])[:1]:
            if (first.scope, first.entry["domain"]) != (scope, domain):
                reach = {SHARED: "shared", TENANT: "for its own requests"}.get(
                    first.scope, f"for {first.entry['domain']}"
                )
                raise InputError(f"{first.correction} is {reach}; propose it as that, or under another name.")

    def _on_version(self, actor: str, entry: Entry) -> None:
        self.check_scope(actor, entry["name"], entry["scope"], entry["domain"])
        correction = f"{actor}/{entry['name']}"
        version = Version(entry, len(self.corrections.get(correction, ())) + 1, {actor})
        if entry["follows"] is not None:
            version.approvals, earlier = set(), self.version(correction, entry["follows"])
            if (entry["cosine"] or 0) >= LEAST_COSINE and earlier.source is None:
                version.source, version.approvals, version.withdrawals = earlier, earlier.approvals, earlier.withdrawals
        self.corrections.setdefault(correction, []).append(version)

    def _on_gate(self, actor: str, entry: Entry) -> None:
        _only(actor, PLATFORM, "run the gate")
        version = self.version(entry["correction"], entry["version"])
        if not (version.scope == DOMAIN and version.passed and entry["failures"]):  # that is not the platform's to stop
            version.gate = entry

    def _on_approve(self, actor: str, entry: Entry) -> None:
        version = self.version(entry["correction"], entry["version"])
        if actor not in self.approvers(version):
            raise Refused("Wrong tenant", f"{actor} has no say over {version.correction}.")
        version.approvals.add(actor)
        version.withdrawals.discard(actor)

    def _on_withdraw(self, actor: str, entry: Entry) -> None:
        self.version(entry["correction"])
        if not (versions := [v for v in self.corrections[entry["correction"]] if actor in self.approvers(v)]):
            raise Refused("Wrong tenant", f"{actor} has no say over {entry['correction']}.")
        for version in versions:
            version.approvals.discard(actor)
            version.withdrawals.add(actor)

    def _on_rollback(self, actor: str, entry: Entry) -> None:
        wanted = self.version(entry["correction"], entry["version"])
        _only(actor, wanted.owner, f"roll back {wanted.correction}")
        if not wanted.passed:
            raise InputError(f"Version {wanted.number} of {wanted.correction} has not passed the gate.")
        later = self.corrections[wanted.correction][wanted.number :]
        undone = [version for version in later if version.model == wanted.model]
        for version in later:  # what was extracted again from a version goes back and forth with it
            if version in undone or version.source in (wanted, *undone):
                version.rolled_back = version in undone or version.source is not wanted
        wanted.rolled_back = wanted.stale = False

    def _on_reconcile(self, actor: str, entry: Entry) -> None:
        both = frozenset(self.version(*named).root for named in entry["versions"])
        if actor not in {version.owner for version in both}:
            raise Refused("Wrong tenant", f"{actor} owns neither correction.")
        self.reconciled[both].add(actor)

    def _on_retrain(self, actor: str, entry: Entry) -> None:
        base, new = entry["base"]["identity"], entry["model"]["identity"]
        old = (self.lineages[actor, base] | {base}) - {new}
        self.lineages[actor, base].add(new)
        for version in (version for versions in self.corrections.values() for version in versions):
            version.stale |= version.owner == actor and version.scope == TENANT and version.model in old

    def _on_export(self, actor: str, entry: Entry) -> None:
        """Only a record, of which versions went into an adapter."""
