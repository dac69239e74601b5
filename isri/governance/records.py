"""What a store shows of itself."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from isri.governance.state import Entry, State, Version
from isri.report.result import Result, plain


@dataclass(frozen=True, repr=False)
class Listing(Result):
    """Records under a name, of which the table shows some columns."""

    name: str
    records: list[dict[str, Any]]
    columns: tuple[str, ...]
    words: str = ""

    def headline(self) -> str:
        return self.words or ("" if self.records else f"No {self.name}.")

    def table(self) -> pd.DataFrame:
        return pd.DataFrame(self.records, columns=list(self.columns))

    def to_dict(self) -> dict[str, Any]:
        return plain({self.name: self.records} | ({"summary": self.words} if self.words else {}))


def _details(entry: Entry) -> dict[str, Any]:
    return {name: entry[name] for name in entry if name not in ("number", "previous", "sealed", "actor", "action")}


@dataclass(frozen=True, repr=False)
class Standing(Result):
    """One version of a correction: where it came from, what the gate measured, and whether it is in use."""

    correction: str
    version: int
    status: str
    approvals: list[str]
    provenance: dict[str, Any]
    gate: dict[str, Any] | None

    @classmethod
    def of(cls, state: State, version: Version) -> Standing:
        named = version.correction, version.number, state.status(version)
        return cls(*named, sorted(version.approvals), _details(version.entry), version.gate and _details(version.gate))

    def headline(self) -> str:
        return f"{self.correction}, version {self.version} ({self.provenance['description']}): {self.status}."

    def table(self) -> pd.DataFrame:
        return pd.DataFrame(self.gate["checks"] if self.gate else [], columns=["check", "result", "passed"])

    def to_dict(self) -> dict[str, Any]:
        about = {"scope": self.provenance["domain"] or self.provenance["scope"]}
        return plain(vars(self) | about | {"model": self.provenance["model"]["name"]})


def standings(found: list[Standing], words: str = "") -> Listing:
    columns = "correction", "version", "scope", "model", "status"
    return Listing("versions", [standing.to_dict() for standing in found], columns, words)


@dataclass(frozen=True, repr=False)
class Verified(Result):
    store: str
    entries: int
    hash: str
    sealed: int
    opened: int
    keys: list[str]
    anchored: bool

    def headline(self) -> str:
        tail = "checked" if self.anchored else "not checked, as these keys had not seen the store before"
        return (
            f"All {self.entries} entries and {self.sealed} sealed payloads are intact. Truncation: {tail}.\n"
            f"The keys of {', '.join(self.keys) or 'no one'} also decrypted {self.opened}.\nHead: {self.hash}"
        )

    def table(self) -> pd.DataFrame:
        return pd.DataFrame()

    def to_dict(self) -> dict[str, Any]:
        return plain(vars(self))
