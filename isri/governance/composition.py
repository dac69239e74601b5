"""Which corrections apply to a request, why the others do not, and their sum."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any, NamedTuple

import pandas as pd
import torch
from torch import Tensor

from isri.errors import Refused
from isri.governance.detection import INSIDE
from isri.governance.state import DOMAIN, LIVE, SHARED, State, Version
from isri.report.result import Result, plain

CAP, CONFLICT = 0.5, -0.3  # of the mean residual norm; a cosine
Vectors = dict[int, Tensor]  # by layer, with the strength folded in
VectorsOf = Callable[[Version], Vectors]


class Line(NamedTuple):
    correction: str
    version: int
    reason: str  # why it applies, or does not


@dataclass(frozen=True, repr=False)
class Receipt(Result):
    tenant: str
    domains: dict[str, str]  # "inside" or "uncertain", for each delegated domain that the request touches
    applied: list[Line]
    withheld: list[Line]
    scaled: dict[int, float]  # by layer: the factor, where the sum had to be capped
    entries: int  # how long the log was

    def headline(self) -> str:
        capped = "".join(f" The sum at block {layer} is scaled by {by:.2f}." for layer, by in self.scaled.items())
        return f"For {self.tenant}: {len(self.applied)} applied, {len(self.withheld)} withheld.{capped}"

    def table(self) -> pd.DataFrame:
        rows = [(use, *line) for use in ("applied", "withheld") for line in getattr(self, use)]
        return pd.DataFrame(rows, columns=["", *Line._fields])

    def to_dict(self) -> dict[str, Any]:
        lines = {use: [line._asdict() for line in getattr(self, use)] for use in ("applied", "withheld")}
        return plain(vars(self) | lines)


class Profile(NamedTuple):
    receipt: Receipt
    versions: tuple[Version, ...]
    vectors: Vectors


def cosine(first: Vectors, second: Vectors) -> float:
    dot = sum(float(first[layer] @ second[layer]) for layer in first.keys() & second.keys())
    return dot / max(1e-30, float(torch.cat([*first.values()]).norm() * torch.cat([*second.values()]).norm()))


def summed(versions: Sequence[Version], vectors_of: VectorsOf) -> tuple[Vectors, dict[int, float]]:
    """The sum by layer, no longer than half of the mean residual there, and the factors that it took."""
    totals: Vectors = {}
    limits = {}
    for version in versions:
        for (layer, vector), norm in zip(vectors_of(version).items(), version.entry["residual_norms"], strict=True):
            totals[layer], limits[layer] = totals.get(layer, 0) + vector, CAP * norm
    scaled = {layer: limits[layer] / size for layer in totals if (size := float(totals[layer].norm())) > limits[layer]}
    return {layer: total * scaled.get(layer, 1.0) for layer, total in totals.items()}, scaled


def _concerns(version: Version, tenant: str, domains: Mapping[str, str]) -> bool:
    """Other tenants' corrections do not even appear on a receipt."""
    return (
        version.entry["domain"] in domains
        if version.scope == DOMAIN
        else version.scope == SHARED or version.owner == tenant
    )


def _closed(state: State, version: Version, domains: Mapping[str, str]) -> str:
    for name, match in domains.items():
        if (owner := state.owner_of(name)) != version.owner:
            return f"the request {'is' if match == INSIDE else 'may be'} in the domain {name}, which {owner} owns"
    unsure = version.scope == DOMAIN and domains[version.entry["domain"]] != INSIDE
    return "the request is not clearly in its domain" * unsure


def _standing(state: State, correction: str, model: str) -> tuple[Version, str]:
    """The version to use on a model, or the one that best explains why there is none, with that reason."""
    versions = state.corrections[correction]
    own = state.current(correction, model) or next((v for v in reversed(versions) if v.model == model), None)
    if own is not None:
        return own, "" if (status := state.status(own)) == LIVE else status
    made = versions[-1].entry["model"]["name"]
    return versions[-1], state.obstacle(versions[-1]) or f"stale: made for {made}, not these weights"


def _conflicts(state: State, versions: list[Version], vectors_of: VectorsOf) -> dict[Version, str]:
    found: dict[Version, str] = {}
    for pair in combinations((version for version in versions if version.scope == SHARED), 2):
        owners = {version.owner for version in pair}
        if (
            len(owners) == 2
            and state.reconciled.get(frozenset(each.root for each in pair)) != owners
            and cosine(*map(vectors_of, pair)) < CONFLICT
        ):
            found |= {own: f"it conflicts with {other.correction}" for own, other in (pair, pair[::-1])}
    return found


def compose(state: State, model: str, tenant: str, domains: Mapping[str, str], vectors_of: VectorsOf) -> Profile:
    state.authority(tenant)
    reasons: dict[Version, str] = {}
    for correction, versions in state.corrections.items():
        if _concerns(versions[0], tenant, domains):
            version, reason = _standing(state, correction, model)
            reasons[version] = reason or _closed(state, version, domains)
    for version in [version for version in reasons if not reasons[version] and version.scope == DOMAIN]:
        try:
            vectors_of(version)
        except Refused as error:  # an owner may keep its key to itself, and its domain is closed all the same
            if error.kind != "Wrong tenant" or version.owner == tenant:
                raise
            reasons[version] = f"{version.owner} has not lent its key"
    reasons |= _conflicts(state, [version for version in reasons if not reasons[version]], vectors_of)
    used = tuple(version for version in reasons if not reasons[version])
    vectors, scaled = summed(used, vectors_of)
    why = {SHARED: "shared, and approved by every co-equal authority", DOMAIN: "the request is in its owner's domain"}
    applied = [Line(v.correction, v.number, why.get(v.scope, "the tenant's own")) for v in used]
    withheld = [Line(v.correction, v.number, reason) for v, reason in reasons.items() if reason]
    return Profile(Receipt(tenant, dict(domains), applied, withheld, scaled, len(state.entries)), used, vectors)
