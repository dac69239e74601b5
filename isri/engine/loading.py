"""From a hub name, folder, adapter or loaded model to weights. What can be checked without weights is checked first."""

import copy
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.utils import cached_file

from isri.engine.anatomy import check_family, structural_copy, unbridged
from isri.engine.linear import fast_bfloat16
from isri.errors import InputError

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def _file(name: str, filename: str) -> str | None:
    return cached_file(
        name,
        filename,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
        _raise_exceptions_for_gated_repo=False,
    )


def _unreadable(name: str, error: Exception) -> InputError:
    return InputError(f"Cannot load {name!r}: {' '.join(str(error).split())[:300]}")


def pick_device(device: str | torch.device | None) -> torch.device:
    if device is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"Device {str(device)!r} is not available: {str(error).splitlines()[0]}") from error


def pick_dtype(dtype: str | torch.dtype | None, device: torch.device) -> torch.dtype:
    if dtype is None:
        return torch.bfloat16 if fast_bfloat16(device) else torch.float32
    if dtype not in DTYPES and dtype not in DTYPES.values():
        raise InputError(f"Unknown dtype {dtype!r}; use {', '.join(DTYPES)}.")
    return DTYPES[dtype] if isinstance(dtype, str) else dtype


def merged(wrapped: Any) -> Any:
    """A PEFT model, itself a structural copy, with its adapter folded into private copies of the weights it changes."""
    from peft.tuners.tuners_utils import BaseTunerLayer

    for layer in wrapped.modules():
        if isinstance(layer, BaseTunerLayer):
            base = layer.get_base_layer()
            dtype = base.weight.dtype
            for name, weight in list(base.named_parameters(recurse=False)):
                setattr(base, name, torch.nn.Parameter(weight.detach().clone(), requires_grad=False))
            # In float64 the sum rounds alike on every machine and at every precision, so fingerprints agree.
            layer.double().merge()
            layer.float().to(dtype)
    model = wrapped.unload()
    vars(model).pop("peft_config", None)
    untie_if_apart(model)
    return model


def untie_if_apart(model: Any) -> None:
    """Record that the embedding and unembedding are no longer one matrix, or saving would lose one of them."""
    if model.get_input_embeddings().weight.data_ptr() != model.get_output_embeddings().weight.data_ptr():
        model.config.tie_word_embeddings = False
        model.all_tied_weights_keys = {}


def _make_room(model: Any, adapter_file: str) -> None:
    """Some adapters carry whole weights, which PEFT writes in place. Those get their own storage, at that size."""
    with safe_open(adapter_file, "pt") as file:
        keys = file.keys()
        shapes = {
            re.sub(r"^base_model\.model\.|\.base_layer", "", key): file.get_slice(key).get_shape() for key in keys
        }
    for name, weight in list(model.named_parameters(remove_duplicate=False)):
        if name in shapes and weight is model.get_input_embeddings().weight and shapes[name][0] != len(weight):
            model.resize_token_embeddings(shapes[name][0], mean_resizing=False)
    for name, weight in model.named_parameters(remove_duplicate=False):
        if name in shapes:
            weight.data = weight.data.clone()


@dataclass(frozen=True)
class Source:
    """A model whose configuration is known and whose weights may not be loaded yet."""

    name: str
    config: Any
    base: "Source | None" = None  # set for an adapter
    loaded: Any = None
    given_tokenizer: Any = None

    @classmethod
    def find(cls, model: Any, tokenizer: Any = None) -> "Source":
        if isinstance(tokenizer, str | Path):
            tokenizer = _read_tokenizer(str(tokenizer))
        source = cls._named(str(model), tokenizer) if isinstance(model, str | Path) else cls._given(model, tokenizer)
        check_family(source.config, source.name)
        if getattr(source.config, "quantization_config", None):
            raise InputError(f"{source.name} is quantised; isri needs floating-point weights.")
        return source

    @classmethod
    def _given(cls, model: Any, tokenizer: Any) -> "Source":
        if not hasattr(model, "named_modules"):
            raise InputError(f"Expected a model name, a folder or a loaded model, not {type(model).__name__}.")
        if hasattr(model, "original_model"):
            if tokenizer is None and model.tokenizer is not None:
                # The bridge's own tokenizer has been made to prepend BOS, so the untouched one is read again.
                tokenizer = _read_tokenizer(model.tokenizer.name_or_path)
            model = unbridged(model)
        elif hasattr(model, "base_model") and hasattr(type(model), "get_base_model"):
            model = merged(structural_copy(model))
        if not hasattr(model, "config") or model.get_output_embeddings() is None:
            raise InputError(f"{type(model).__name__} is not a causal language model from transformers.")
        return cls(model.config.name_or_path or type(model).__name__, model.config, None, model, tokenizer)

    @classmethod
    def _named(cls, name: str, tokenizer: Any) -> "Source":
        try:
            is_adapter = _file(name, "adapter_config.json")
            if not (is_adapter or _file(name, "config.json")):
                raise OSError
        except OSError as error:
            where = "holds no" if Path(name).is_dir() else "is no folder, and the Hugging Face hub gave no"
            raise InputError(f"Cannot find a model: {name!r} {where} config.json or adapter_config.json.") from error
        if is_adapter:
            return cls._adapter(name, tokenizer)
        try:
            return cls(name, AutoConfig.from_pretrained(name, trust_remote_code=False), given_tokenizer=tokenizer)
        except (OSError, ValueError) as error:
            raise _unreadable(name, error) from error

    @classmethod
    def _adapter(cls, name: str, tokenizer: Any) -> "Source":
        from peft import PeftConfig

        try:
            config = PeftConfig.from_pretrained(name)
        except (ValueError, TypeError, KeyError) as error:
            raise _unreadable(name, error) from error
        if config.is_prompt_learning or not config.base_model_name_or_path:
            raise InputError(f"The adapter {name!r} must name its base model and be one that merges into weights.")
        if not _file(name, "adapter_model.safetensors"):
            raise InputError(f"The adapter {name!r} has no adapter_model.safetensors; isri loads no pickled weights.")
        try:
            base = cls._named(config.base_model_name_or_path, None)
        except InputError as error:
            raise InputError(
                f"{error} It is base_model_name_or_path in the adapter_config.json of {name!r}."
            ) from error
        return cls(name, base.config, base, given_tokenizer=tokenizer)

    @property
    def revision(self) -> str | None:
        """The commit of a model from the hub, which names the folder that its files are cached in."""
        if self.loaded is not None or Path(self.name).is_dir():
            return None
        return Path(str(_file(self.name, "adapter_config.json" if self.base else "config.json"))).parent.name

    def tokenizer(self) -> Any:
        if self.given_tokenizer is not None:
            return self.given_tokenizer
        if self.loaded is not None:
            raise InputError(f"{self.name} was passed as a loaded model, so it needs tokenizer= too.")
        if self.base is not None and not _file(self.name, "tokenizer_config.json"):
            return self.base.tokenizer()
        return _read_tokenizer(self.name)

    def load(self, dtype: Any, device: Any, known: tuple["Source", Any] | None = None) -> Any:
        """A private `transformers` model. An adapter whose base is `known` shares the weights that it leaves alone."""
        if self.loaded is not None:
            model = structural_copy(self.loaded)
            device = model.device if device is None else pick_device(device)
            # Buffers keep their precision: rotary frequencies rounded to bfloat16 would move every position.
            for weight in model.parameters() if dtype is not None else ():
                weight.data = weight.data.to(pick_dtype(dtype, device))
            return model.to(device)
        device = pick_device(device)
        dtype = pick_dtype(dtype, device)
        if self.base is not None:
            shared = known is not None and known[0].loaded is None and known[0].name == self.base.name
            return self._adapt(known[1] if known and shared else self.base.load(dtype, device))
        try:
            options = {"use_safetensors": True, "trust_remote_code": False, "output_loading_info": True}
            model, report = AutoModelForCausalLM.from_pretrained(self.name, dtype=dtype, **options)
        except (OSError, RuntimeError, SafetensorError) as error:
            raise _unreadable(self.name, error) from error
        if report["missing_keys"]:
            raise InputError(f"{self.name} lacks weights, among them {min(report['missing_keys'])}.")
        return model.to(device)

    def _adapt(self, base: Any) -> Any:
        from peft import PeftModel

        try:
            model = structural_copy(base)
            _make_room(model, str(_file(self.name, "adapter_model.safetensors")))
            return merged(PeftModel.from_pretrained(model, self.name))
        except (RuntimeError, ValueError, SafetensorError) as error:
            raise _unreadable(self.name, error) from error


def _read_tokenizer(name: str) -> Any:
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot load a tokenizer from {name!r}; save one there or pass tokenizer=.") from error
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # what transformers makes up when the files are missing
        raise InputError(f"{name!r} holds no tokenizer; save one there or pass tokenizer=.")
    return tokenizer


def with_rows_from(donor: Any, recipient: Any) -> Any:
    """The donor, reading any token that its embedding lacks with the recipient's embedding of it."""
    own, other = donor.get_input_embeddings(), recipient.get_input_embeddings().weight
    if len(other) <= len(own.weight):
        return donor
    donor, extended = structural_copy(donor), copy.copy(own)
    rows = torch.cat([own.weight, other[len(own.weight) :].to(own.weight)])
    extended._parameters = {"weight": torch.nn.Parameter(rows, requires_grad=False)}
    extended.num_embeddings = len(rows)
    donor.set_input_embeddings(extended)
    return donor
