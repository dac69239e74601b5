"""What a report records of a model, so that the very same one can be found again."""

from typing import Any

from isri.engine.model import Model
from isri.engine.room import stored_bits


def describe(model: Model) -> dict[str, Any]:
    weights, base = model.weights, model.source and model.source.base
    return {
        "name": weights.shown,
        "revision": model.source and model.source.revision,
        "base": base and base.name,
        "base_revision": base and base.revision,
        "fingerprint": weights.fingerprint,
        "bits": stored_bits(weights.config),
        "width": weights.config.hidden_size,
    }
