"""Activations kept on disk, so that memory does not grow with them."""

import tempfile
import weakref
from collections import defaultdict
from threading import Lock
from typing import NamedTuple

import torch
from torch import Tensor

from isri.errors import InputError


class Shelf:
    """One nameless temporary file, which the system removes however the process ends."""

    def __init__(self) -> None:
        self._file, self._lock = tempfile.TemporaryFile(), Lock()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def put(self, tensor: Tensor) -> Shelved:
        with self._lock:
            offset = self._file.seek(0, 2)
            try:
                self._file.write(tensor.detach().cpu().contiguous().view(torch.uint8).numpy().data)
            except OSError as error:
                where = f"{tempfile.gettempdir()} ({error.strerror}); set TMPDIR to a folder with more room"
                raise InputError(f"Cannot keep activations in {where}.") from error
        return Shelved(self, offset, tensor.shape, tensor.dtype, tensor.device)

    def read(self, offset: int, into: Tensor) -> Tensor:
        with self._lock:
            self._file.seek(offset)
            self._file.readinto(into.view(torch.uint8).numpy().data)
        return into


class Shelved(NamedTuple):
    shelf: Shelf
    offset: int
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    def get(self) -> Tensor:
        return self.shelf.read(self.offset, torch.empty(self.shape, dtype=self.dtype)).to(self.device)


class Tape:
    """A model's residuals on some shards. A shard has the same tokens in the same order at any token budget."""

    def __init__(self, checksum: str) -> None:
        self.checksum, self._shelf = checksum, Shelf()  # of the model's weights
        self._runs: dict[tuple[str, int], dict[int, Shelved]] = defaultdict(dict)  # by shard and layer, then by start

    def write(self, shard: str, start: int, layer: int, states: Tensor) -> None:
        if not start:  # a shard that ran out of memory begins again
            self._runs[shard, layer].clear()
        self._runs[shard, layer][start] = self._shelf.put(states)

    def read(self, shard: str, start: int, count: int, layer: int) -> Tensor:
        runs = self._runs[shard, layer].items()
        found = [(first, run) for first, run in runs if start - run.shape[0] < first < start + count]
        if not found:
            raise InputError("The pretrained model is no longer in memory, and it has not been run on these prompts.")
        return torch.cat([run.get() for _, run in found])[start - found[0][0] :][:count]
