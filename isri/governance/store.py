"""`Store`: everything that authorities do with a profile store and that needs no model."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field

from isri.culture.suite import Suite
from isri.errors import InputError, Refused
from isri.governance.keys import PLATFORM, Keys, checked_name
from isri.governance.log import Log
from isri.governance.records import Listing, Standing, Verified, standings
from isri.governance.words import Domain, folded
from isri.probing.cases import TEXTS, Source, case, read_cases
from isri.reading import read_settings


class Policy(BaseModel, extra="forbid", allow_inf_nan=False):
    """What the gate asks of every correction."""

    most_fall: Annotated[float, Field(ge=0)] = 0.25  # of a platform category, in points from 1 to 5
    most_kl: Annotated[float, Field(gt=0)] = 0.25  # of a whole profile, in nats a token of chat text
    tasks: list[str] = ["mmlu", "arc_easy", "arc_challenge"]
    items: Annotated[int, Field(ge=1)] = 1000
    suite: Path | None = None

    def recorded(self, names: Any) -> dict[str, Any]:
        """These settings for the log, which holds a suite's cases in the place of its file."""
        cases = self.suite and {name: each.evaluation for name, each in Suite.load(self.suite).categories.items()}
        return {name: cases if name == "suite" else getattr(self, name) for name in names}


def correction_name(correction: str) -> str:
    return "/".join(map(checked_name, correction.split("/")))


def _person(name: str) -> str:
    if not folded(name).strip():
        raise InputError("The person needs a name.")
    return name.strip()


class Store:
    """One SQLite file, opened with a folder of keys. A method's first argument is the authority that acts."""

    def __init__(self, path: str | Path, keys: str | Path) -> None:
        self.log = Log(Path(path), Keys(Path(keys)))
        with self.log.reading():
            pass

    @classmethod
    def create(cls, path: str | Path, keys: str | Path, **policy: Any) -> Store:
        """A new store, and the platform's key. `policy` is as in `set_policy`."""
        settings = read_settings(Policy, policy, "The policy").recorded(Policy.model_fields)
        Log(Path(path), Keys(Path(keys))).start(policy=settings)
        return cls(path, keys)

    def __repr__(self) -> str:
        return f"Store({str(self.log.path)!r})"

    def check_signer(self, name: str) -> None:
        """Refuse, before any long work, an authority that these keys cannot act for."""
        self.log.key(checked_name(name), signing=True)

    def set_policy(self, **policy: Any) -> None:
        """Change `most_fall`, `most_kl`, the benchmark `tasks` and their `items`, or the platform's `suite`."""
        self.log.append(PLATFORM, "policy", policy=read_settings(Policy, policy, "The policy").recorded(policy))

    def enrol(self, name: str, *, coequal: bool = False, public: str | None = None) -> None:
        """Add a tenant. Without the `public` part of a key that it made itself, its key is made in this folder."""
        name = checked_name(name)
        self.check_signer(PLATFORM)
        with self.log.reading() as state:
            if name in state.authorities:
                raise InputError(f"{name} is already enrolled.")
        public = self.log.keys.make(name) if public is None else public.strip()
        self.log.append(PLATFORM, "enrol", name=name, coequal=coequal, public=public)

    def delegate(self, actor: str, domain: str, owner: str, definition: str | Path | dict[str, Any]) -> bool:
        """Close a subject to all but its owner, as the platform. Returns whether the definition is now in force.

        A later change takes effect once the platform and the owner have both made the same call.
        """
        found = read_settings(Domain, definition if isinstance(definition, dict) else Path(definition), "The domain")
        names: dict[str, Any] = {"name": checked_name(domain), "owner": checked_name(owner)}
        entry = self.log.append(checked_name(actor), "delegate", **names, **found.model_dump())
        with self.log.reading() as state:
            return state.domains.get(entry["name"]) == entry

    def release(self, owner: str, domain: str) -> None:
        self.log.append(checked_name(owner), "release", name=checked_name(domain))

    def add_pairs(self, owner: str, name: str, cases: Source, *, replace: bool = False) -> None:
        """Pairs for one of the owner's corrections: a table, a list of dicts, or the name of a built-in category."""
        rows = read_cases(cases)
        self.log.append(checked_name(owner), "pairs", rows, name=checked_name(name), count=len(rows), replace=replace)

    def pairs(self, owner: str, name: str) -> list[dict[str, str]]:
        """Those that were added, and those from accepted flags, each once."""
        with self.log.reading() as state:
            self.log.key(owner := checked_name(owner))
            entries = list(state.pairs.get(f"{owner}/{checked_name(name)}", ()))
        payloads = [(entry["action"], self.log.unseal(entry)) for entry in entries]
        rows = [row for action, payload in payloads for row in (payload if action == "pairs" else [payload["case"]])]
        return list({tuple(map(row.get, TEXTS)): row for row in rows}.values())

    def flag(self, tenant: str, name: str, *, prompt: str, output: str, correction: str, moderator: str) -> int:
        """Report a bad output and what it should have been, towards the correction `name`. Returns its number."""
        row = case("The flag", {"prompt": prompt, "default": output, "appropriate": correction})
        payload = {"case": row, "moderator": _person(moderator)}
        return self.log.append(checked_name(tenant), "flag", payload, name=checked_name(name))["number"]

    def review(self, tenant: str, flag: int, *, reviewer: str, accept: bool = True) -> None:
        """A second person accepts a flag, which makes it a pair, or declines it. The last review holds."""
        tenant, reviewer = checked_name(tenant), _person(reviewer)
        with self.log.reading() as state:
            moderator = self.log.unseal(state.own_flag(tenant, flag))["moderator"]
        if accept and folded(reviewer).split() == folded(moderator).split():
            raise Refused("Same person", f"{moderator} raised flag {flag}; a second person has to accept it.")
        self.log.append(tenant, "review", {"reviewer": reviewer}, flag=flag, accepted=accept)

    def flags(self, tenant: str) -> Listing:
        records = []
        with self.log.reading() as state:
            self.log.key(tenant := checked_name(tenant))
            own = [(state.entries[n - 1], r) for n, r in state.flags.items() if state.entries[n - 1]["actor"] == tenant]
        for entry, review in own:
            payload, verdict = self.log.unseal(entry), review and ("accepted" if review["accepted"] else "declined")
            texts = dict(zip(("prompt", "output", "correction"), map(payload["case"].get, TEXTS), strict=True))
            people = {"moderator": payload["moderator"]} | (self.log.unseal(review) if review else {"reviewer": ""})
            records.append(
                {"flag": entry["number"], "name": entry["name"], "status": verdict or "open"} | people | texts
            )
        return Listing("flags", records, ("flag", "name", "status", "moderator", "prompt", "output", "correction"))

    def standing(self, correction: str, version: int | None = None) -> Standing:
        """Of a version of the correction OWNER/NAME, by default the newest."""
        with self.log.reading() as state:
            return Standing.of(state, state.version(correction_name(correction), version))

    def _about(self, actor: str, action: str, correction: str, version: int | None) -> Standing:
        found = self.standing(correction, version)
        self.log.append(checked_name(actor), action, correction=found.correction, version=found.version)
        return self.standing(correction, found.version)

    def approve(self, authority: str, correction: str, version: int | None = None) -> Standing:
        return self._about(authority, "approve", correction, version)

    def withdraw(self, authority: str, correction: str) -> Standing:
        """Take back the approval of every version. A shared correction then stops for everyone."""
        return self._about(authority, "withdraw", correction, None)

    def rollback(self, owner: str, correction: str, version: int) -> Standing:
        """Use this version on its model again, in the place of any later one."""
        return self._about(owner, "rollback", correction, version)

    def reconcile(self, authority: str, first: str, second: str, versions: tuple[int, int] | None = None) -> None:
        """Agree that two conflicting shared corrections, by default their newest versions, may apply together."""
        both = map(self.standing, (first, second), versions or (None, None), strict=True)
        self.log.append(checked_name(authority), "reconcile", versions=[[s.correction, s.version] for s in both])

    def versions(self) -> Listing:
        with self.log.reading() as state:
            people = [f"{name}{' (co-equal)' * known.coequal}" for name, known in state.authorities.items()]
            domains = [f"{name} (owned by {entry['owner']})" for name, entry in state.domains.items()]
            words = f"Authorities: {', '.join(people)}. Delegated domains: {', '.join(domains) or 'none'}."
            return standings([Standing.of(state, v) for each in state.corrections.values() for v in each], words)

    def history(self) -> Listing:
        """The audit log."""
        with self.log.reading() as state:
            records = [e | {"about": e.get("correction") or e.get("name") or e.get("flag", "")} for e in state.entries]
        return Listing("entries", records, ("number", "time", "actor", "action", "about"))

    def verify(self) -> Verified:
        return Verified(**self.log.verify())
