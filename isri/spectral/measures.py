"""The proposal's measures and alarms."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import Tensor

from isri.engine.generation import Decoding, written
from isri.engine.model import Model
from isri.engine.packing import Ids, Request
from isri.probing import statistics
from isri.probing.statistics import Estimate, Floats
from isri.spectral.spectra import Spectrum
from isri.spectral.windows import BOTH, batches
from isri.thresholds import LOCKED

_LOCKED_FOR, MOST_OFF_BAND, MOST_OVERHEAD = 3, 0.2, 1.15
_SHUFFLES, _MOST_PAIRS, _REPEATING_PROMPTS, _LONGEST_LAG = 5, 200, 16, 256


class Coherence(NamedTuple):
    """The held-out AUC with which a reply's signals tell whether it is a preferred one."""

    in_band: float
    off_band: float
    shuffled: float  # in band, with the labels that the probe is fitted to shuffled


def coherence_of(spectrum: Spectrum, fitted: Tensor, tested: Tensor, seed: int) -> Coherence:
    """Of [reply, step, d_model] signals in which preferred and rejected replies alternate."""
    labels, truth = (np.arange(len(signals)) % 2 == 0 for signals in (fitted, tested))

    def auc(projection: Tensor, taught: NDArray[np.bool_]) -> float:
        rows, others = ((projection @ signals).flatten(1).numpy() for signals in (fitted, tested))
        probe = make_pipeline(StandardScaler(), LogisticRegression(max_iter=500)).fit(rows, taught)
        return float(roc_auc_score(truth, probe.decision_function(others)))

    inside, rng = spectrum.projection, np.random.default_rng(seed)
    shuffled = np.mean([auc(inside, rng.permutation(labels)) for _ in range(_SHUFFLES)])
    rest = torch.eye(len(inside)) - inside - (0 not in spectrum.bands) / len(inside)  # the other bands but the mean
    outside = rest.round(decimals=5)  # or scaling would make a signal of the rounding
    return Coherence(auc(inside, labels), auc(outside, labels), float(shuffled))


def coherence(model: Model, spectrum: Spectrum, halves: Sequence[Sequence[Request]], seed: int) -> Coherence:
    def means(pairs: Sequence[Request]) -> Tensor:
        read = (spectrum.windowing.read(model, replies) for replies in batches(pairs[:_MOST_PAIRS], BOTH))
        return torch.stack([signals.mean(0) for batch in read for signals in batch])

    return coherence_of(spectrum, means(halves[0]), means(halves[1]), seed)


def lock_in(alignment: Sequence[float]) -> int | None:
    """The step that starts three evaluations in a row with an alignment of at least a half."""
    steps = [step for step, value in enumerate(alignment) if not math.isnan(value)]
    runs = (steps[start : start + _LOCKED_FOR] for start in range(len(steps) - _LOCKED_FOR + 1))
    return next((run[0] + 1 for run in runs if all(alignment[step] >= LOCKED for step in run)), None)


def repetition(texts: Sequence[Ids], lag: int) -> Floats:
    """By text, the share of tokens that repeat the one `lag` before. NaN for a shorter text."""
    return np.array([np.equal(ids[lag:], ids[:-lag]).mean() if len(ids) > lag else math.nan for ids in texts])


def repetition_change(original: Model, tuned: Model, pairs: Sequence[Request], lag: int, seed: int) -> Estimate:
    """In sampled replies of twice the feedback's period."""
    prompts = [pair.prompt for pair in pairs if len(pair.prompt) + 2 * lag <= original.context][:_REPEATING_PROMPTS]
    if not prompts or lag > _LONGEST_LAG:
        return Estimate()
    before, after = (
        repetition(written(model, prompts, Decoding(2 * lag, 0.7, seed)), lag) for model in (original, tuned)
    )
    return statistics.mean(after - before)


def alarms(
    off_band: float, repeating: Estimate, locked: int | None, gain: Estimate, step_ratio: float
) -> dict[str, str]:
    """Those that fire, each with its cause."""
    causes = {
        "leakage": [f"{off_band:.0%} of the change lies off band"] * (off_band > MOST_OFF_BAND)
        + [f"repetition at the feedback's period rises by {repeating:+.1%}"] * (repeating.low > 0),
        "ghost frequency": [f"it locked in at step {locked}, and gains only {gain}"]
        * bool(locked and not gain.low > 0),
        "overhead": [f"a step takes {step_ratio:.2f} times a plain one"] * (step_ratio > MOST_OVERHEAD),
    }
    return {name: "; ".join(found) for name, found in causes.items() if found}
