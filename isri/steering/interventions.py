"""`Steering`: what every method returns. It is data: it adds, scales and saves, and `model.steered` applies it."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from numbers import Real
from pathlib import Path
from typing import Any, Protocol, Self

import gguf
import pandas as pd
import torch
from torch import Tensor

from isri.engine.artifacts import check_stamp, opened_artifact, save_artifact, stamp
from isri.engine.model import Model, check_layer
from isri.engine.sites import RESID, Site, checked_positions, indices
from isri.errors import InputError
from isri.files import replacing
from isri.report.result import Result, plain
from isri.steering.edits import KINDS, Add, Edit

FORMAT_VERSION = 1
RANDOM_CONTROLS = 5
_ORIGIN = "task", "format", "away", "seed"  # how a file was read; a sum keeps what its terms do not differ in
Where = str | Collection[int]


def check_gguf_layers(layers: Collection[int]) -> None:
    if 0 in layers:
        raise InputError("llama.cpp cannot steer block 0; choose later layers.")


class _Pairs(Protocol):
    def without(self, digests: set[str]) -> Self: ...


@dataclass(frozen=True, eq=False, repr=False)
class Steering(Result):
    parts: tuple[Edit, ...]
    method: str = "vector"
    models: dict[str, dict[str, str]] = field(default_factory=dict)  # under "steered", the only weights that it fits
    fit: dict[str, Any] = field(default_factory=dict)  # how it was made, and on which pairs
    __array_ufunc__ = None  # so that a NumPy number times this is this, scaled

    @property
    def layers(self) -> list[int]:
        return sorted({part.site.layer for part in self.parts})

    @property
    def layer(self) -> int:
        """The deepest steered block."""
        return self.layers[-1]

    @property
    def tensor(self) -> Tensor:
        """The vector times its strength: [d_model], or [part, d_model] if there are several."""
        return torch.stack([part.strength * part.vector for part in self.parts]).squeeze(0)

    def at(self, layer: int | Iterable[int]) -> Steering:
        """Only the parts at one block or several."""
        wanted = indices(layer, "layer")
        if not set(wanted) <= set(self.layers):
            raise InputError(f"This steering has the layers {self.layers}, not {layer}.")
        return replace(self, parts=tuple(part for part in self.parts if part.site.layer in wanted))

    def at_positions(self, positions: Where | None) -> Steering:
        if positions is None:
            return self
        return replace(self, parts=tuple(replace(part, positions=checked_positions(positions)) for part in self.parts))

    def __mul__(self, factor: float) -> Steering:
        factor = factor.item() if isinstance(factor, Tensor) and factor.numel() == 1 else factor
        if not isinstance(factor, Real):
            return NotImplemented
        if not math.isfinite(factor):
            raise InputError(f"The strength must be a finite number, not {factor}.")
        return replace(self, parts=tuple(replace(part, strength=part.strength * float(factor)) for part in self.parts))

    __rmul__ = __mul__

    def __truediv__(self, divisor: float) -> Steering:
        return self * (1 / divisor)

    def __neg__(self) -> Steering:
        return self * -1

    def __add__(self, other: Steering) -> Steering:
        """Vectors at one site are summed; other edits apply in turn."""
        if not isinstance(other, Steering):
            return NotImplemented
        made = {each.models["steered"]["fingerprint"] for each in (self, other) if each.models}
        if len(made) > 1 or len(self.parts[0].vector) != len(other.parts[0].vector):
            raise InputError("These were made for different models, so they cannot be added.")
        parts = list(self.parts)
        for part in other.parts:
            place = max((index for index, known in enumerate(parts) if known.site == part.site), default=None)
            if place is not None and _summable(known := parts[place], part):
                total = known.strength * known.vector + part.strength * part.vector
                parts[place] = replace(known, vector=total, strength=1.0)
            else:
                parts.append(part)
        method = self.method if self.method == other.method else f"{self.method} + {other.method}"
        first, second = self.fit | other.fit, other.fit | self.fit
        fit = {key: first[key] for key in _ORIGIN if key in first and first[key] == second[key]}
        fit["seen"] = sorted({*self.fit.get("seen", ()), *other.fit.get("seen", ())})
        parts.sort(key=lambda part: part.site.layer)
        return Steering(tuple(parts), method, self.models or other.models, fit)

    def __radd__(self, other: int) -> Steering:
        return self if other == 0 else NotImplemented  # as `sum` starts

    def __sub__(self, other: Steering) -> Steering:
        return self + -other

    def random(self, seed: int) -> Steering:
        """The control: the same edits along random directions of equal norm."""
        generator = torch.Generator().manual_seed(seed)
        return replace(self, parts=tuple(part.random(generator) for part in self.parts), method="random")

    def for_model(self, model: Model) -> Steering:
        """This steering tied to a model's weights, whichever it was tied to before."""
        made = stamp(model.weights) | {"family": model.weights.config.model_type}
        return replace(self, models={"steered": made})

    def noting(self, **details: Any) -> Steering:
        return replace(self, fit=self.fit | plain(details))

    def unseen[P: _Pairs](self, task: P) -> P:
        """The pairs of a task or a probe that this was not fitted on."""
        return task.without(set(self.fit.get("seen", ())))

    def edits(self, model: Model, positions: Where | None = None) -> list[Edit]:
        if self.models:
            check_stamp(self.models["steered"], model.weights, "steering")
        for part in self.parts:
            check_layer(part.site.layer, model.layers)
            if part.vector.shape != (model.width,):
                raise InputError(f"The vector has width {len(part.vector)}, and the model {model.width}.")
        return [part.to(model.weights.devices[part.site.layer]) for part in self.at_positions(positions).parts]

    def save(self, path: str | Path) -> None:
        """Write a safetensors file: each part's tensors, and the rest as JSON in its metadata."""
        tensors = {f"{name}.{i}": value for i, part in enumerate(self.parts) for name, value in part.tensors.items()}
        save_artifact(path, "steering", self.to_dict(), tensors)

    @classmethod
    def load(cls, path: str | Path) -> Steering:
        with opened_artifact(path, "steering", FORMAT_VERSION) as (record, tensors):
            if not all(tensor.isfinite().all() for tensor in tensors.values()):
                raise InputError(f"{path} holds values that are not finite.")
            parts = tuple(_part(index, settings, tensors) for index, settings in enumerate(record["parts"]))
            return cls(parts, record["method"], record["models"], record["fit"])

    def to_gguf(self, path: str | Path) -> None:
        """Write a control vector for llama.cpp's --control-vector, with its strength folded in."""
        if not all(type(part) is Add and part.site.hook == RESID and not part.keep_norm for part in self.parts):
            raise InputError(f"llama.cpp can only add vectors, and {self.method} does more than that.")
        if any(part.positions != "all" for part in self.parts):
            raise InputError("llama.cpp steers every position; fit with positions='all', or use .at_positions('all').")
        check_gguf_layers(self.layers)
        with replacing(Path(path)) as partial:
            writer = gguf.GGUFWriter(partial, "controlvector")
            writer.add_string("controlvector.model_hint", self.models.get("steered", {}).get("family", "unknown"))
            writer.add_uint32("controlvector.layer_count", len(self.layers))
            for layer in self.layers:
                writer.add_tensor(f"direction.{layer}", torch.atleast_2d(self.at(layer).tensor).sum(0).numpy())
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
            writer.close()

    def headline(self) -> str:
        layers, strengths = self.layers, {part.strength for part in self.parts}
        span = len(layers) > 2 and layers[-1] - layers[0] == len(layers) - 1
        where = f"{layers[0]}-{layers[-1]}" if span else ", ".join(map(str, layers))
        strength = f", strength {min(strengths):.3g}" * (len(strengths) == 1 and strengths != {1})
        return f"{self.method} at block{'s' * (len(layers) > 1)} {where}{strength}"

    def table(self) -> pd.DataFrame:
        return pd.DataFrame(self.fit.get("by_layer", []))

    def to_dict(self) -> dict[str, Any]:
        parts = [
            {"kind": type(part).__name__.lower(), **part.site._asdict()}
            | {f.name: getattr(part, f.name) for f in fields(part) if f.name not in ("site", *part.tensors)}
            for part in self.parts
        ]
        about = {"format_version": FORMAT_VERSION, "description": self.headline(), "method": self.method}
        return plain(about | {"layer": self.layer, "parts": parts, "models": self.models, "fit": self.fit})


def _summable(first: Edit, second: Edit) -> bool:
    plain_sums = all(type(part) is Add and not part.keep_norm for part in (first, second))
    return plain_sums and first.positions == second.positions


def _part(index: int, settings: dict[str, Any], tensors: Mapping[str, Tensor]) -> Edit:
    own: dict[str, Any] = {name.split(".")[0]: tensor for name, tensor in tensors.items() if name.endswith(f".{index}")}
    kind, site = KINDS[settings.pop("kind")], Site(settings.pop("layer"), settings.pop("hook"))
    settings["positions"] = checked_positions(settings["positions"])
    return kind(site, **own | settings)


def vector(tensor: Any, layer: int | Iterable[int], *, positions: Where = "answer") -> Steering:
    """Steering that adds your own [d_model] vector after one block or several, or [layer, d_model] vectors."""
    rows = torch.atleast_2d(torch.as_tensor(tensor).detach().float().cpu().clone())
    given = list(layer) if isinstance(layer, Iterable) else [layer]
    if len(indices(given, "layer")) < len(given):
        raise InputError(f"The layers {given} name a block twice.")
    if rows.ndim != 2 or len(rows) not in (1, len(given)) or not rows.isfinite().all():
        raise InputError(f"Expected one finite vector, or one for each of {len(given)} layers, not {list(rows.shape)}.")
    parts = [Add(Site(int(at)), row) for at, row in zip(given, rows.expand(len(given), -1), strict=True)]
    return Steering(tuple(sorted(parts, key=lambda part: part.site))).at_positions(positions)
