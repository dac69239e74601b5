"""An autoencoder's features: ranked by a contrast, clamped, and as a dictionary for vectors (Imdad 2026)."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from isri.engine.model import Model
from isri.engine.sites import Site
from isri.errors import InputError
from isri.report.result import Result, plain
from isri.steering.autoencoders import TOKENS_AT_ONCE, Autoencoder, load_sae
from isri.steering.edits import unit
from isri.steering.inputs import Source, Texts, load_task
from isri.steering.interventions import Steering, Where
from isri.steering.states import States
from isri.steering.tasks import Task
from isri.steering.tuning import checked_budget, fitted

_TRIED, _MOST_TIMES, _TOP = 3, 10.0, 20
_ROUNDING = 1e-5  # of the largest mean activation


def rank_features(model: Model, sae: Any, positives: Source, negatives: Texts | None = None) -> pd.DataFrame:
    """The features that fire at the texts' last tokens, by the size of their standardised mean difference."""
    sae, (first, second) = load_sae(model, sae), load_task(positives, negatives).contrasts(model)
    sides = States(model, [*first, *second], [sae.layer])[sae.layer].chunk(2)
    sums, peaks = (
        torch.zeros(2, 2, sae.features).double(),
        torch.zeros(sae.features) if sae.peaks is None else sae.peaks,
    )
    for total, states in zip(sums, sides, strict=True):
        for code in map(sae.encode, states.split(TOKENS_AT_ONCE)):
            total += torch.stack([code.double().sum(0), code.double().square().sum(0)]) / len(states)
            peaks = torch.maximum(peaks, code.amax(0))
    means, spread = sums[:, 0], (sums[:, 1] - sums[:, 0] ** 2).mean(0).clamp(min=0).sqrt()
    contrast = (means[0] - means[1]) / spread.clamp(min=1e-3 * means.amax(0))
    columns = {"contrast": contrast, "positives": means[0], "negatives": means[1], "peak": peaks}
    table = pd.DataFrame({name: values.numpy() for name, values in columns.items()}).rename_axis("feature")
    fires = means.amax(0) > _ROUNDING * means.max()  # standardising would make a contrast of mere rounding
    return table[fires.numpy()].sort_values("contrast", key=abs, ascending=False, kind="stable").reset_index()


def clamp(
    model: Model,
    positives: Source,
    negatives: Texts | None = None,
    *,
    sae: Any,
    feature: int | None = None,
    times: float | None = None,
    budget: float | None = None,
    positions: Where = "answer",
    seed: int = 0,
) -> Steering:
    """Hold a feature at `times` its largest seen activation. What is not given is chosen, from the top of the ranking.

    The choice is between 0 and 10 times; a strength below 1 then moves the feature that share of the way.
    """
    sae = load_sae(model, sae)
    if feature is not None and not 0 <= feature < sae.features:
        raise InputError(f"Feature {feature} is out of range: the autoencoder has {sae.features}.")

    def build(pairs: Task) -> Sequence[Steering]:
        ranking = rank_features(model, sae, pairs).set_index("feature")
        if ranking.empty:
            raise InputError("No feature of this autoencoder fires at the last token of any pair.")
        peaks = ranking["peak"].head(_TRIED).to_dict()
        if feature is not None:
            peaks = {feature: ranking["peak"].get(feature, 0.0 if sae.peaks is None else float(sae.peaks[feature]))}
        if times != 0 and not any(peaks.values()):
            hint = "`sae.clamp(feature, value)` holds it at a value of your own"
            raise InputError(f"Feature {feature} has not been seen to fire, so any multiple of its peak is 0; {hint}.")
        multiples = (0.0, _MOST_TIMES) if times is None else (times,)
        found = [sae.clamp(index, multiple * peak) for index, peak in peaks.items() for multiple in multiples]
        return [each.noting(ranking=ranking.head(_TOP).reset_index()) for each in found]

    chosen = budget if feature is not None and times is not None else checked_budget(budget)
    found = fitted(model, load_task(positives, negatives), build, chosen, positions, seed)
    return replace(found, fit=found.fit | {"seen": sorted({*found.fit["seen"], *sae.seen})})


@dataclass(frozen=True, eq=False, repr=False)
class Decomposition(Result):
    """Projections onto an overcomplete dictionary describe a direction; they do not add up to it."""

    coefficients: Tensor  # by feature

    @property
    def count(self) -> int:
        """The features with over a tenth of the largest coefficient."""
        return int((self.coefficients.abs() > 0.1 * self.coefficients.abs().max()).sum())

    @property
    def effective(self) -> float:
        return float(self.coefficients.abs().sum() ** 2 / self.coefficients.square().sum())

    @property
    def top_share(self) -> float:
        return float(self.table()["coefficient"].abs().sum() / self.coefficients.abs().sum())

    def table(self) -> pd.DataFrame:
        top = self.coefficients.abs().argsort(descending=True, stable=True)[:_TOP]
        return pd.DataFrame({"feature": top.numpy(), "coefficient": self.coefficients[top].numpy()})

    def headline(self) -> str:
        return (
            f"{self.count} of {len(self.coefficients)} features have over a tenth of the largest coefficient. "
            f"N_eff = {self.effective:.1f}, and the top {len(self.table())} hold {self.top_share:.0%}."
        )

    def to_dict(self) -> dict[str, Any]:
        return plain(
            {"top": self.table()} | {name: getattr(self, name) for name in ("count", "effective", "top_share")}
        )


def decompose(sae: Autoencoder, direction: Any) -> Decomposition:
    """A vector's cosine with each feature's decoder row or, of a patch's subspace, the length of each row within it.

    `direction` is a tensor, or steering or a subspace patch with a part at the autoencoder's layer.
    """
    if hasattr(direction, "parts"):
        made = direction.models.get("steered") or direction.models.get("finetuned")
        if made and sae.models and made["fingerprint"] != sae.models["steered"]["fingerprint"]:
            raise InputError(
                f"The autoencoder is of {sae.models['steered']['name']}, and this was made for {made['name']}."
            )
        parts = [part for part in direction.parts if part.site == Site(sae.layer)]
        if len(parts) != 1 or getattr(parts[0], "basis", True) is None:
            raise InputError(f"Expected one vector or subspace at block {sae.layer}, not: {direction.headline()}.")
        direction = parts[0].basis if hasattr(parts[0], "basis") else direction.at(sae.layer).tensor
    direction = torch.as_tensor(direction).float()
    if direction.ndim not in (1, 2) or len(direction) != len(sae.offset):
        raise InputError(f"Expected [{len(sae.offset)}] or [{len(sae.offset)}, rank], not {list(direction.shape)}.")
    rows = torch.nn.functional.normalize(sae.decoder, dim=1)
    return Decomposition(
        rows @ unit(direction) if direction.ndim == 1 else (rows @ torch.linalg.qr(direction).Q).norm(dim=1)
    )
