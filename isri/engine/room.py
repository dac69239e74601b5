"""Whether models will fit in memory, worked out from their configurations before anything loads."""

import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import combinations
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
from transformers import AutoModelForCausalLM

from isri.engine.adapters import too_many_to_merge
from isri.engine.placement import Placement
from isri.errors import InputError

_WORKING_ROOM = 1.1  # activations, on top of the weights
_BYTES = {4: 0.52, 8: 1.0}  # of a quantised weight with its share of the scales
_FACTOR_IN_A_BLOCK = re.compile(r"\.\d+\..*\.lora_[AB]\.weight$")
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
_CHANGES: dict[str, dict[str, Any]] = {
    "--dtype bfloat16": {"dtype": "bfloat16"},
    "--device-map auto": {"device": None, "device_map": "auto"},
    "--bits 8": {"bits": 8},
    "--bits 4": {"bits": 4},
    "--device cpu": {"device": "cpu", "device_map": None},
}


class Load(NamedTuple):
    """Weights that are to be loaded: all blocks, or the first few."""

    config: Any
    placement: Placement
    blocks: int | None = None
    adapter: Mapping[str, Sequence[int]] | None = None  # the shape of each of its tensors


Loads = Callable[[Placement], Sequence[Load]]


def stored_bits(config: Any) -> int | None:
    """The bits of a checkpoint that was saved quantised."""
    settings = dict(getattr(config, "quantization_config", None) or {})
    return (4 if settings.get("load_in_4bit") or settings.get("_load_in_4bit") else 8) if settings else None


def _skeleton(config: Any) -> Any:
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(type(config).from_dict(config.to_dict()))


def _counts(model: Any) -> tuple[int, int]:
    matrices = sum(w.numel() for name, w in model.named_parameters() if w.ndim == 2 and any(map(str.isdigit, name)))
    return model.num_parameters(), matrices


def parameter_counts(config: Any) -> tuple[int, int]:
    """All parameters, and those in the matrices of the blocks."""
    return _counts(_skeleton(config))


def _copies(model: Any, adapter: Mapping[str, Sequence[int]], quantised: bool) -> int:
    """The parameters that `adapters.applied` copies: all that the adapter touches, unless its factors run apart."""

    def touched(tensors: Collection[str]) -> int:
        weights = model.named_parameters(remove_duplicate=False)
        return sum(w.numel() for name, w in weights if any(t.startswith(name.removesuffix("weight")) for t in tensors))

    factors = set(filter(_FACTOR_IN_A_BLOCK.search, adapter))
    parameters = model.num_parameters() + sum(map(prod, adapter.values()))
    apart = quantised or too_many_to_merge(touched([name for name in adapter if ".lora_" in name]), parameters)
    return touched(adapter.keys() - factors if apart else adapter)


def footprint(load: Load) -> float:
    model, bits = _skeleton(load.config), stored_bits(load.config) or load.placement.bits
    (total, matrices), width = _counts(model), load.placement.precision.itemsize
    total += _copies(model, load.adapter, bool(bits)) if load.adapter else 0
    share = 1 if load.blocks is None else load.blocks / load.config.num_hidden_layers
    return (total - matrices) * width + share * matrices * (_BYTES[bits] if bits else width)


def size(loads: Sequence[Load]) -> float:
    return sum(map(footprint, loads))


def free_bytes(device: torch.device) -> float:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # no container, or one without a limit
        return min(free, int(_CONTAINER_LIMIT.read_text()) - psutil.Process().memory_info().rss)
    return free


def _devices(placement: Placement) -> tuple[torch.device, ...]:
    if isinstance(placement.device_map, dict):
        return tuple(dict.fromkeys(Placement(device=name).target for name in placement.device_map.values()))
    if placement.device_map and placement.target.type == "cuda":
        return tuple(torch.device("cuda", index) for index in range(torch.cuda.device_count()))
    return (placement.target,)


def shortage(loads: Sequence[Load]) -> str:
    """What these weights lack, if anything."""
    if os.environ.get("ISRI_MEMORY_CHECK") == "0":
        return ""
    needs: Counter[tuple[torch.device, ...]] = Counter()
    for load in loads:
        needs[_devices(load.placement)] += int(footprint(load) * _WORKING_ROOM)
    for devices, need in needs.items():
        if need > (free := sum(map(free_bytes, devices))):
            return f"about {need / 1e9:.3g} GB on {', '.join(map(str, devices))}, where {free / 1e9:.3g} GB are free"
    return ""


def _remedies(loads: Loads, placement: Placement) -> list[str]:
    """The shortest sets of options under which the weights fit."""
    for count in range(1, 4):
        fitting = []
        for names in combinations(_CHANGES, count):
            settings = [setting for name in names for setting in _CHANGES[name].items()]
            if len(dict(settings)) == len(settings) and not shortage(loads(replace(placement, **dict(settings)))):
                fitting.append(" ".join(names))
        if fitting:
            return fitting
    return []


def check_room(what: str, loads: Loads, placement: Placement, turns: Sequence[Loads] = ()) -> None:
    """Refuse what cannot fit, and name the changes under which it would. `turns` is the same work in stages."""
    if not (lack := shortage(loads(placement))):
        return
    fitting = _remedies(loads, placement)
    if turns and not any(shortage(turn(placement)) for turn in turns):
        fitting.append("a plain `isri scan` or `isri study`, which run one model after the other")
    least = size(loads(replace(placement, dtype="bfloat16", bits=4))) * _WORKING_ROOM
    advice = (
        f"It would fit with {', or '.join(fitting)}" if fitting else f"Even at 4 bits it takes {least / 1e9:.3g} GB"
    )
    raise InputError(f"Not enough memory: {what} takes {lack}. {advice}.")
