"""What patches and steering have in common on disk: safetensors with a JSON record, tied to the weights they fit."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from isri.engine.weights import Weights
from isri.errors import InputError
from isri.files import replacing


def stamp(weights: Weights) -> dict[str, str]:
    return {"name": weights.shown, "fingerprint": weights.fingerprint, "dtype": weights.precision}


def check_stamp(made: Mapping[str, str], weights: Weights, kind: str, role: str = "model") -> None:
    if made["fingerprint"] != weights.fingerprint:
        hint = f" If they are the same files, load them as {made['dtype']}." * (made["dtype"] != weights.precision)
        raise InputError(
            f"This {kind} was made for other weights: its {role} was {made['name']} ({made['fingerprint'][:8]}), "
            f"and this is {weights.shown} ({weights.fingerprint[:8]}).{hint}"
        )


def save_artifact(path: str | Path, kind: str, record: dict[str, Any], tensors: Mapping[str, Tensor]) -> None:
    with replacing(Path(path)) as partial:
        copies = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
        save_file(copies, partial, {f"isri.{kind}": json.dumps(record)})


def is_artifact(path: str | Path, kind: str) -> bool:
    try:
        with safe_open(path, "pt") as file:
            return f"isri.{kind}" in (file.metadata() or {})
    except SafetensorError, OSError:
        return False


@contextmanager
def opened_artifact(path: str | Path, kind: str, newest: int) -> Iterator[tuple[dict[str, Any], dict[str, Tensor]]]:
    """A file's record and tensors. Whatever the caller then finds missing in them is an error that names the file."""
    try:
        with safe_open(path, "pt") as file:
            record, tensors = json.loads(file.metadata()[f"isri.{kind}"]), file.get_tensors()
        if (version := record["format_version"]) > newest:
            raise InputError(f"{path} has {kind} format {version}; this isri reads up to {newest}.")
        yield record, {name: tensor.clone() for name, tensor in tensors.items()}
    except FileNotFoundError as error:
        raise InputError(f"There is no file {path}.") from error
    except (SafetensorError, OSError, KeyError, TypeError, json.JSONDecodeError) as error:
        raise InputError(f"{path} is not an isri {kind} file.") from error
