"""Spectral steering vectors, and finetuning with patterned feedback beside its baselines."""

from isri.spectral.distilling import distil
from isri.spectral.runs import Run, train
from isri.spectral.spectra import Spectrum, spectrum
from isri.spectral.training import Recipe

__all__ = ["Recipe", "Run", "Spectrum", "distil", "spectrum", "train"]
