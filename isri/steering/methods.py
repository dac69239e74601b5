"""The methods that fit a task, by name."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from isri.errors import InputError
from isri.steering.components import repe
from isri.steering.contrastive import ablation, caa
from isri.steering.features import clamp
from isri.steering.gating import fairsteer
from isri.steering.interventions import Steering
from isri.steering.policy import dso

METHODS: dict[str, Callable[..., Steering]] = {
    "caa": caa,
    "ablation": ablation,
    "repe": repe,
    "fairsteer": fairsteer,
    "fairsteer-proportional": partial(fairsteer, proportional=True),
    "dso": dso,
    "sae": clamp,
}


def check_options(method: str, options: dict[str, Any]) -> None:
    if method not in METHODS:
        raise InputError(f"The method is one of {', '.join(METHODS)}, not {method!r}.")
    if unknown := options.keys() - inspect.signature(METHODS[method]).parameters.keys():
        raise InputError(f"{method} has no option {', '.join(sorted(unknown))}.")
    if method == "sae" and options.get("sae") is None:
        raise InputError("It needs an autoencoder, given as sae; `train_sae` makes one.")
