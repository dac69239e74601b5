"""Where a model's weights go, and in what form."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from isri.engine.linear import fast_bfloat16
from isri.errors import InputError, require

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_MAPS = ("auto", "balanced", "balanced_low_0", "sequential")


@dataclass(frozen=True)
class Placement:
    """What the user asked for. Whatever is None is chosen on the machine that loads the model."""

    dtype: Any = None
    device: Any = None  # for a pair, one device or two
    device_map: str | dict[str, Any] | None = None
    bits: int | None = None

    def __post_init__(self) -> None:
        if self.dtype is not None and self.dtype not in (*DTYPES, *DTYPES.values()):
            raise InputError(f"Unknown dtype {self.dtype!r}; use {', '.join(DTYPES)}.")
        if self.bits not in (None, 4, 8):
            raise InputError(f"Weights can be quantised to 4 or 8 bits, not {self.bits!r}.")
        if self.device_map is not None and self.device is not None:
            raise InputError("Give a device or a device_map, not both.")
        if not (self.device_map is None or isinstance(self.device_map, dict) or self.device_map in _MAPS):
            raise InputError(f"The device_map is {', '.join(_MAPS)} or a table of modules, not {self.device_map!r}.")

    @property
    def _devices(self) -> Sequence[Any]:
        if isinstance(self.device, str):
            return [name.strip() for name in self.device.split(",")]
        return self.device if isinstance(self.device, list | tuple) else [self.device]

    def sides(self) -> tuple[Placement, Placement]:
        """The pretrained and the finetuned model's."""
        if len(self._devices) not in (1, 2):
            raise InputError(f"A pair takes one device or two, not {self.device!r}.")
        return replace(self, device=self._devices[0]), replace(self, device=self._devices[-1])

    @property
    def target(self) -> torch.device:
        """The device or, under a device_map, the first of them."""
        if len(self._devices) != 1:
            raise InputError(f"One model takes one device, not {self.device!r}; a device_map spreads it over several.")
        device = next(iter(self.device_map.values())) if isinstance(self.device_map, dict) else self._devices[0]
        if device is None:
            device = "cuda" if torch.cuda.is_available() else "cpu"
        try:
            return torch.empty(0, device=device).device
        except (RuntimeError, AssertionError, ImportError) as error:
            raise InputError(f"Device {str(device)!r} is not available: {str(error).splitlines()[0]}") from error

    @property
    def precision(self) -> torch.dtype:
        if self.dtype is None:
            return torch.bfloat16 if fast_bfloat16(self.target) else torch.float32
        return DTYPES.get(self.dtype, self.dtype)

    def pair_precision(self) -> torch.dtype:
        """That of a pair's finetuned model, on the machine that is asked."""
        return self.sides()[1].precision

    def loading_options(self, quantised: bool) -> dict[str, Any]:
        """For `from_pretrained`. Four bits means what QLoRA trains on: NF4, with its scales quantised too."""
        options = {"dtype": self.precision, "device_map": self.device_map or {"": self.target}}
        if self.bits or quantised:
            require("bitsandbytes", "quantize")
        if self.bits and not quantised:
            from transformers import BitsAndBytesConfig

            four = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
            options["quantization_config"] = BitsAndBytesConfig(**{f"load_in_{self.bits}bit": True}, **four)
        return options
