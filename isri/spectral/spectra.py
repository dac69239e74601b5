"""`spectrum`: in which bands a contrast's energy lies, and the spectral vector that keeps the strongest.

The masked transform and its inverse together are a real, orthogonal projection. By Parseval, norms and inner products
of masked spectra equal those of projected signals, so nothing after this file is complex.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from isri.engine.model import Model
from isri.engine.packing import Request
from isri.engine.sites import Site
from isri.errors import InputError
from isri.reading import read_settings
from isri.report import spectral_plots
from isri.report.charts import Chart
from isri.report.result import Plotted, plain
from isri.spectral.windows import BOTH, Windowing, batches, preferences
from isri.steering.edits import Periodic
from isri.steering.inputs import Source, load_task
from isri.steering.interventions import Steering, vector

_KEPT, _NOTHING = 0.8, 1e-6  # shares of the energy


def basis(transform: str, size: int) -> tuple[Tensor, Tensor]:
    """An orthonormal transform as a matrix, and each row's band. Band 0 is the mean."""
    if transform == "fourier":
        bins = torch.arange(size)
        return torch.fft.fft(torch.eye(size), norm="ortho"), torch.minimum(bins, size - bins)
    if size & (size - 1):
        raise InputError(f"Haar wavelets need a window that is a power of two, not {size}.")
    rows = torch.ones(1, 1)
    while len(rows) < size:
        coarse, fine = torch.kron(rows, torch.ones(1, 2)), torch.kron(torch.eye(len(rows)), torch.tensor([[1.0, -1.0]]))
        rows = torch.cat([coarse, fine]) / 2**0.5
    return rows.to(torch.complex64), torch.tensor([row.bit_length() for row in range(size)])


@dataclass(frozen=True, eq=False, repr=False)
class Spectrum(Plotted):
    contrast: Tensor  # V: [step, d_model], the preferred replies' mean signal minus the rejected ones'
    windowing: Windowing
    layers: list[int]
    whole: bool = True  # whether any reply filled a window
    blank: Steering = field(default=Steering((), "spectral"))  # what its steering says of its model and its pairs

    def __post_init__(self) -> None:
        energy = self.energy
        if not energy[0 if self.windowing.constant else 1 :].sum() > _NOTHING * energy.sum():
            cause = "it is constant; constant=True allows that band" if energy[0] > 0 else "the two sides do not differ"
            raise InputError(f"The spectral vector is empty, as {cause}.")

    @cached_property
    def _basis(self) -> tuple[Tensor, Tensor]:
        return basis(self.windowing.transform, len(self.contrast))

    @property
    def energy(self) -> Tensor:
        """By band. A Fourier band is a bin with its conjugate."""
        rows, bands = self._basis
        return torch.bincount(bands, (rows @ self.contrast.to(rows)).abs().square().sum(1))

    @cached_property
    def bands(self) -> list[int]:
        """The fewest that hold four fifths of the energy, not counting the mean's unless that may be kept."""
        energy = self.energy
        energy[0] *= self.windowing.constant
        ranked, order = energy.sort(descending=True, stable=True)
        return sorted(order[ranked.cumsum(0) - ranked < _KEPT * ranked.sum()].tolist())

    @cached_property
    def projection(self) -> Tensor:
        rows, bands = self._basis
        kept = rows[torch.isin(bands, torch.tensor(self.bands))]
        return (kept.mH @ kept).real.contiguous()

    @cached_property
    def pattern(self) -> Tensor:
        """The spectral vector S, as a [step, d_model] signal."""
        return self.projection @ self.contrast

    def alignment(self, shifts: Tensor) -> Tensor:
        """Of each [step, d_model] change in a signal: 1 where it holds the whole of S."""
        pattern = self.pattern.to(shifts)
        return (shifts * pattern).sum((-2, -1)) / pattern.square().sum()

    def off_band(self, shifts: Tensor) -> float:
        return float(1 - (self.projection @ shifts).square().sum() / shifts.square().sum())

    def steering(self) -> Steering:
        """S as steering: a vector for each layer, or one for each token of a window, over and over along the reply."""
        if self.windowing.axis == "layers":
            steps = self.pattern.diff(dim=0, prepend=0 * self.pattern[:1])  # as what is added stays in the residual
            return replace(self.blank, parts=vector(steps, self.layers).parts)
        if not self.whole:
            raise InputError("No reply fills a window, so there is no pattern to steer one with; try the layers' axis.")
        mean = self.pattern.mean(0)
        return replace(self.blank, parts=(Periodic(Site(self.layers[0]), mean, pattern=self.pattern - mean),))

    def headline(self) -> str:
        shares, where = self.energy / self.energy.sum(), "-".join(map(str, sorted({self.layers[0], self.layers[-1]})))
        return (
            f"Along the {self.windowing.axis} at block {where}, the mean holds {shares[0]:.0%} of the energy. "
            f"The vector keeps the bands {', '.join(map(str, self.bands))}, with {shares[self.bands].sum():.0%}."
        )

    def table(self) -> pd.DataFrame:
        size, bands = len(self.contrast), range(len(self.energy))
        cycles = [band if self.windowing.transform == "fourier" else 2 ** (band - 1) for band in bands[1:]]
        columns = {"band": bands, "period": [float("inf"), *(size / count for count in cycles)]}
        shares = (self.energy / self.energy.sum()).tolist()
        return pd.DataFrame(columns | {"share": shares, "kept": [band in self.bands for band in bands]})

    def to_dict(self) -> dict[str, Any]:
        about = {"summary": self.headline(), "layers": self.layers, "bands": self.table()}
        return plain(about | self.windowing.model_dump(include=set(Windowing.model_fields) - {"layer"}))

    def chart(self) -> Chart:
        return spectral_plots.energy(self.to_dict())


def spectrum_of(model: Model, requests: Sequence[Request], windowing: Windowing) -> Spectrum:
    basis(windowing.transform, windowing.window)
    total, count = torch.zeros(windowing.window, model.width, dtype=torch.float64), 0
    for replies in batches(requests, BOTH):
        signals = windowing.read(model, replies)
        for preferred, rejected in zip(signals[::2], signals[1::2], strict=True):
            shared = min(len(preferred), len(rejected))
            total, count = total + (preferred[:shared] - rejected[:shared]).sum(0), count + shared
    whole = any(min(map(len, request.answers)) >= windowing.window for request in requests)
    return Spectrum((total / count).float(), windowing, windowing.layers(model), whole)


def spectrum(model: Model, pairs: Source, **windowing: Any) -> Spectrum:
    """The spectrum of a task's contrast. Options: `layer`, `window`, `axis`, `transform` and `constant`."""
    settings, task = read_settings(Windowing, windowing, "The options"), load_task(pairs)
    found = spectrum_of(model, preferences(model, task), settings)
    blank = found.blank.for_model(model).noting(task=task.name, **task.options, seen=sorted(task.digests()))
    return replace(found, blank=blank)
