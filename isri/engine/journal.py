"""Finished parts of long work, kept as files under a hash of everything that decides them."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, fields, is_dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xxhash
from pydantic import BaseModel
from safetensors import SafetensorError
from safetensors.torch import load, save_file
from torch import Tensor

from isri import __version__
from isri.files import replacing, write_text

PARTS = ".parts"  # the folder, within that of a result, that holds its journal
_LIBRARIES = ("torch", "transformers", "transformer-lens", "lm-eval", "peft")


def _content(value: Any) -> Any:
    if hasattr(type(value), "identity"):
        return value.identity
    if isinstance(value, Tensor | np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, pd.DataFrame):
        return value.to_dict("list")
    if isinstance(value, BaseModel):
        return value.model_dump()
    if is_dataclass(value):
        return type(value).__name__, [getattr(value, field.name) for field in fields(value)]
    raise TypeError(f"A {type(value).__name__} cannot be part of a key.")


def digest(*values: Any) -> str:
    """A hash of plain data, arrays, tables, dataclasses, and things that have an `identity`."""
    return xxhash.xxh3_128_hexdigest(json.dumps(values, default=_content).encode())


def versions() -> dict[str, str]:
    return {"isri": __version__} | {name: version(name) for name in _LIBRARIES}


@cache
def software() -> str:
    """Parts are only as good as the code that made them."""
    sources = [path.read_text(encoding="utf-8") for path in sorted(Path(__file__).parents[1].rglob("*.py"))]
    return digest(sources, [number.partition("+")[0] for number in versions().values()])


@dataclass(frozen=True)
class Journal:
    """Without a folder it keeps nothing. A key is a function, because hashing weights takes time."""

    folder: Path | None = None

    def _path(self, key: Any, suffix: str) -> Path:
        assert self.folder is not None
        return self.folder / f"{digest(software(), key)}.{suffix}"

    def tensors(self, key: Callable[[], Any], compute: Callable[[], list[Tensor]]) -> list[Tensor]:
        if self.folder is None:
            return compute()
        path = self._path(key(), "safetensors")
        with suppress(FileNotFoundError, SafetensorError):
            kept = load(path.read_bytes())
            return [kept[str(index)] for index in range(len(kept))]
        found = compute()
        with replacing(path) as partial:
            save_file({str(index): tensor.detach().cpu().contiguous() for index, tensor in enumerate(found)}, partial)
        return found

    def recall(self, key: Any) -> Any:
        """The plain data kept under a key, or None."""
        with suppress(FileNotFoundError, ValueError):
            return None if self.folder is None else json.loads(self._path(key, "json").read_bytes())
        return None

    def note(self, key: Any, value: Any) -> None:
        if self.folder is not None:
            write_text(self._path(key, "json"), json.dumps(value))

    def data(self, key: Callable[[], Any], compute: Callable[[], Any]) -> Any:
        if self.folder is None:
            return compute()
        if (found := self.recall(known := key())) is None:
            self.note(known, found := compute())
        return found
