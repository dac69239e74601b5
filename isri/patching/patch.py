"""`Patch`: what to take from the pretrained model, as data that can be saved."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pandas as pd
import torch
import xxhash
from torch import Tensor

from isri.engine import sites
from isri.engine.artifacts import check_stamp, opened_artifact, save_artifact, stamp
from isri.engine.pair import Pair
from isri.engine.sites import Site, checked_positions, indices
from isri.errors import InputError
from isri.patching.injection import Injection
from isri.probing.conversations import Conversations
from isri.probing.probe import Probe
from isri.report.result import Result, plain

FORMAT_VERSION = 1
Layers = int | Iterable[int]
Positions = str | Collection[int]
_KINDS = {sites.RESID: "whole residual", sites.HEADS: "heads", sites.ATTENTION: "attention", sites.MLP: "MLP"}


def _injection(site: Site, strength: float, positions: Positions, **narrowing: Any) -> Injection:
    if not math.isfinite(strength):
        raise InputError(f"The strength must be a finite number, not {strength}.")
    return Injection(site, float(strength), checked_positions(positions), **narrowing)


def _fingerprints(pair: Pair) -> dict[str, dict[str, str]]:
    return {"pretrained": stamp(pair.pretrained.weights), "finetuned": stamp(pair.finetuned.weights)}


@dataclass(frozen=True, eq=False, repr=False)
class Patch(Result):
    """Injections from the pretrained model into the finetuned one. Apply it with `pair.patched(patch)`."""

    parts: tuple[Injection, ...]
    models: dict[str, dict[str, str]] = field(default_factory=dict)  # the only weights that it applies to, if any
    fit: dict[str, Any] = field(default_factory=dict)  # how it was fitted, and on which pairs
    probe: Probe | None = None  # the probe that it was fitted for; not saved
    keep: Conversations | None = None  # the user's data that it was fitted to protect; not saved

    @classmethod
    def _at(cls, hook: str, layer: Layers, strength: float, positions: Positions, **narrowing: Any) -> Patch:
        layers = indices(layer, "layer")
        return cls(tuple(_injection(Site(index, hook), strength, positions, **narrowing) for index in layers))

    @classmethod
    def full(cls, layer: Layers, *, strength: float = 1.0, positions: Positions = "all") -> Patch:
        """The published patch: the pretrained residual after one block or several, blended in at `strength`."""
        return cls._at(sites.RESID, layer, strength, positions)

    @classmethod
    def subspace(cls, layer: int, basis: Tensor, *, strength: float = 1.0, positions: Positions = "all") -> Patch:
        """Only the part of the pretrained residual that lies in the span of a [d_model, rank] basis."""
        basis = basis.detach().float().cpu().contiguous().clone()
        if basis.ndim != 2 or not basis.numel() or not (basis.T @ basis - _identity(basis)).abs().max() < 1e-3:
            raise InputError("The basis must be a [d_model, rank] matrix with orthonormal columns.")
        return cls._at(sites.RESID, layer, strength, positions, basis=basis)

    @classmethod
    def head(cls, layer: Layers, head: Layers, *, strength: float = 1.0, positions: Positions = "all") -> Patch:
        """What one attention head or several write to the residual stream in the pretrained model."""
        return cls._at(sites.HEADS, layer, strength, positions, heads=indices(head, "head"))

    @classmethod
    def attention(cls, layer: Layers, *, strength: float = 1.0, positions: Positions = "all") -> Patch:
        """The pretrained model's attention output."""
        return cls._at(sites.ATTENTION, layer, strength, positions)

    @classmethod
    def mlp(cls, layer: Layers, *, strength: float = 1.0, positions: Positions = "all") -> Patch:
        """The pretrained model's MLP output."""
        return cls._at(sites.MLP, layer, strength, positions)

    def __add__(self, other: Patch) -> Patch:
        fits = self.fit, other.fit
        clash = any(all(key in fit for fit in fits) and self.fit[key] != other.fit[key] for key in ("seed", "keep"))
        if clash or (self.models and other.models and self.models != other.models):
            raise InputError("These patches were made for different models, or with different seeds or keep data.")
        fit: dict[str, Any] = {
            key: each[key] for each in fits for key in ("probe", "seed", "margin", "keep") if key in each
        }
        fit["seen"] = sorted({digest for each in fits for digest in each.get("seen", ())})
        return Patch(
            self.parts + other.parts,
            self.models or other.models,
            fit,
            other.probe or self.probe,
            self.keep or other.keep,
        )

    def __mul__(self, factor: float) -> Patch:
        return replace(self, parts=tuple(replace(part, strength=part.strength * factor) for part in self.parts))

    def random(self, seed: int) -> Patch:
        """The same swap in random subspaces of equal rank."""
        generator = torch.Generator().manual_seed(seed)
        bases = (
            None if p.basis is None else torch.linalg.qr(torch.randn(p.basis.shape, generator=generator)).Q
            for p in self.parts
        )
        return replace(self, parts=tuple(replace(p, basis=basis) for p, basis in zip(self.parts, bases, strict=True)))

    @property
    def layer(self) -> int:
        """The deepest patched block."""
        return max(part.site.layer for part in self.parts)

    @property
    def rank(self) -> int | None:
        """The number of directions swapped, or None where whole activations are."""
        ranks = [part.basis.shape[1] for part in self.parts if part.basis is not None]
        return sum(ranks) if len(ranks) == len(self.parts) else None

    def for_pair(self, pair: Pair) -> Patch:
        """This patch, tied to the pair's weights so that it is refused on any others."""
        self.interventions(pair)
        return replace(self, models=_fingerprints(pair))

    def fitted_on(self, probe: Probe, seed: int, **details: Any) -> Patch:
        """This patch, noting the pairs that it was fitted or chosen on. Only hashes of their text are saved."""
        fit = {"probe": probe.name, "seed": seed, **details, "seen": sorted(probe.digests())}
        return replace(self, fit=fit, probe=probe.whole or probe)

    def unseen(self, probe: Probe) -> Probe:
        """The pairs of a probe, and of its controls, that this patch was not fitted on."""
        return probe.without(set(self.fit.get("seen", ())))

    def interventions(self, pair: Pair) -> Sequence[Injection]:
        for side, made in self.models.items():
            check_stamp(made, getattr(pair, side).weights, "patch", f"{side} model")
        config = pair.finetuned.weights.config
        for part in self.parts:
            if part.heads and part.heads[-1] >= config.num_attention_heads:
                raise InputError(f"Head {part.heads[-1]} is out of range: a block has {config.num_attention_heads}.")
            if part.basis is not None and len(part.basis) != config.hidden_size:
                raise InputError(f"The basis has width {len(part.basis)}, and the model {config.hidden_size}.")
        return [replace(part, donor=pair.pretrained) for part in self.parts]

    def save(self, path: str | Path) -> None:
        """Write a safetensors file: the bases as tensors, the rest as JSON in its metadata."""
        bases = {f"basis.{i}": part.basis for i, part in enumerate(self.parts) if part.basis is not None}
        save_artifact(path, "patch", self.to_dict(), bases)

    @classmethod
    def load(cls, path: str | Path) -> Patch:
        with opened_artifact(path, "patch", FORMAT_VERSION) as (record, bases):
            parts = [
                _injection(
                    Site(part["layer"], part["hook"]),
                    part["strength"],
                    part["positions"],
                    heads=part["heads"] and tuple(part["heads"]),
                    basis=bases[f"basis.{index}"] if part["rank"] else None,
                )
                for index, part in enumerate(record["parts"])
            ]
            return cls(tuple(parts), record["models"], record["fit"])

    def headline(self) -> str:
        return "; ".join(map(_describe, self.parts))

    def table(self) -> pd.DataFrame:
        return pd.DataFrame()

    def to_dict(self) -> dict[str, Any]:
        parts = [
            {**part.site._asdict(), "strength": part.strength, "positions": part.positions, "heads": part.heads}
            | {"rank": None if part.basis is None else part.basis.shape[1]}
            | {"basis_hash": None if part.basis is None else xxhash.xxh3_64_hexdigest(part.basis.numpy().tobytes())}
            for part in self.parts
        ]
        about = {"format_version": FORMAT_VERSION, "description": self.headline(), "layer": self.layer}
        return plain(about | {"rank": self.rank, "parts": parts, "models": self.models, "fit": self.fit})


def _identity(basis: Tensor) -> Tensor:
    return basis.new_ones(basis.shape[1]).diag()


def _describe(part: Injection) -> str:
    kind = _KINDS[part.site.hook] if part.basis is None else f"rank-{part.basis.shape[1]} subspace"
    heads = f" {', '.join(map(str, part.heads))}" if part.heads else ""
    strength = f", strength {part.strength:g}" * (part.strength != 1)
    positions = f", positions {part.positions}" * (part.positions != "all")
    return f"{kind}{heads} at block {part.site.layer}{strength}{positions}"
