"""From a hub name, folder, adapter or loaded model to weights. What can be checked without weights is checked first."""

import copy
import hashlib
import re
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import xxhash
from accelerate.hooks import remove_hook_from_submodules
from huggingface_hub.errors import GatedRepoError, StrictDataclassError
from safetensors import SafetensorError, safe_open
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.utils import cached_file

from isri import DEMO
from isri.engine.adapters import applied, make_room, whole_weights
from isri.engine.anatomy import check_family, structural_copy, unbridged
from isri.engine.placement import Placement
from isri.engine.room import Load, stored_bits
from isri.engine.weights import DEMO_NAME
from isri.errors import InputError

_MODEL_FILES = (".safetensors", ".json", ".jinja", ".model", ".txt")


def _file(name: str, filename: str, *, report_gate: bool = False) -> str | None:
    return cached_file(
        name,
        filename,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
        _raise_exceptions_for_gated_repo=report_gate,
    )


def _unreadable(name: str, error: Exception) -> InputError:
    return InputError(f"Cannot load {name!r}: {' '.join(str(error).split())[:300]}")


def _unmapped() -> Any:
    """A mapped file stays resident beside its converted weights. `from_pretrained` has no option to read in parts."""
    return mock.patch(
        "transformers.modeling_utils.safe_open", lambda *args, **kw: safe_open(*args, **kw | {"backend": "pread"})
    )


def portable_name(name: str) -> str:
    """A model's name in a form that finds it from any working directory."""
    return str(Path(name).resolve()) if Path(name).is_dir() else name


def _check_resident(model: Any, name: str) -> None:
    if any(weight.is_meta for weight in model.parameters()):
        raise InputError(f"Part of {name} is offloaded from its devices; use more GPUs, or load it in 8 or 4 bits.")


@dataclass(frozen=True)
class Source:
    """A model whose configuration is known and whose weights may not be loaded yet."""

    name: str
    config: Any
    base: Source | None = None  # set for an adapter
    loaded: Any = None
    given_tokenizer: Any = None

    @classmethod
    def find(cls, model: Any, tokenizer: Any = None) -> Source:
        if isinstance(tokenizer, str | Path):
            tokenizer = _read_tokenizer(str(tokenizer))
        model = DEMO if isinstance(model, str) and model == DEMO_NAME else model
        source = cls._named(str(model), tokenizer) if isinstance(model, str | Path) else cls._given(model, tokenizer)
        check_family(source.config, source.name)
        settings = dict(getattr(source.config, "quantization_config", None) or {})
        if (method := settings.get("quant_method", "bitsandbytes")) != "bitsandbytes":
            raise InputError(f"{source.name} is quantised with {method}; isri reads only bitsandbytes' formats.")
        return source

    @classmethod
    def _given(cls, model: Any, tokenizer: Any) -> Source:
        if not hasattr(model, "named_modules"):
            raise InputError(f"Expected a model name, a folder or a loaded model, not {type(model).__name__}.")
        _check_resident(model, type(model).__name__)
        if hasattr(model, "original_model"):
            if tokenizer is None and model.tokenizer is not None:
                # The bridge's own tokenizer has been made to prepend BOS, so the untouched one is read again.
                tokenizer = _read_tokenizer(model.tokenizer.name_or_path)
            model = unbridged(model)
        elif hasattr(model, "base_model") and hasattr(type(model), "get_base_model"):
            model = applied(structural_copy(model))
        if not hasattr(model, "config") or model.get_output_embeddings() is None:
            raise InputError(f"{type(model).__name__} is not a causal language model from transformers.")
        return cls(model.config.name_or_path or type(model).__name__, model.config, None, model, tokenizer)

    @classmethod
    def _named(cls, name: str, tokenizer: Any) -> Source:
        try:
            is_adapter = _file(name, "adapter_config.json")
            if not (is_adapter or _file(name, "config.json", report_gate=True)):
                raise OSError
        except OSError as error:
            if isinstance(error.__cause__, GatedRepoError):
                advice = "ask for access on its Hugging Face page, and log in with `hf auth login`"
                raise InputError(f"{name!r} is gated: {advice}.") from error
            where = "holds no" if Path(name).is_dir() else "is no folder, and the Hugging Face hub gave no"
            raise InputError(f"Cannot find a model: {name!r} {where} config.json or adapter_config.json.") from error
        if is_adapter:
            return cls._adapter(name, tokenizer)
        try:
            return cls(name, AutoConfig.from_pretrained(name, trust_remote_code=False), given_tokenizer=tokenizer)
        except (OSError, ValueError, StrictDataclassError) as error:
            raise _unreadable(name, error) from error

    @classmethod
    def _adapter(cls, name: str, tokenizer: Any) -> Source:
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

    @property
    def stamp(self) -> str:
        """What tells its own files from others without loading them: a hub commit, or a hash of a folder's files."""
        content = xxhash.xxh3_128()
        for path in sorted(Path(self.name).glob("*")) if Path(self.name).is_dir() else ():
            if path.suffix in _MODEL_FILES:
                with path.open("rb") as file:
                    hashlib.file_digest(file, lambda: content)  # type: ignore[arg-type,return-value]
        return self.revision or content.hexdigest()

    @property
    def _adapted(self) -> dict[str, list[int]]:
        try:
            return whole_weights(str(_file(self.name, "adapter_model.safetensors"))) if self.base else {}
        except SafetensorError as error:
            raise _unreadable(self.name, error) from error

    @property
    def vocabulary(self) -> int:
        """The rows of its embedding, which an adapter may bring a longer one of."""
        tables = [shape[0] for name, shape in self._adapted.items() if re.search(r"(embed_\w+|wte)\.weight$", name)]
        return max([self.config.vocab_size, *tables])

    def builds_on(self, other: Source) -> bool:
        """Whether this is an adapter of the other model, or that very model."""
        named = self.loaded is None and other.loaded is None
        return named and any(
            portable_name(s.name) == portable_name(other.name) for s in filter(None, (self, self.base))
        )

    def loads(self, placement: Placement, blocks: int | None = None) -> list[Load]:
        """The weights that loading this would add to memory."""
        return [Load(self.config, placement, blocks, self._adapted)] if self.loaded is None else []

    def tokenizer(self) -> Any:
        if self.given_tokenizer is not None:
            return self.given_tokenizer
        if self.loaded is not None:
            raise InputError(f"{self.name} was passed as a loaded model, so it needs tokenizer= too.")
        if self.base is not None and not _file(self.name, "tokenizer_config.json"):
            return self.base.tokenizer()
        return _read_tokenizer(self.name)

    def load(self, placement: Placement, blocks: int | None = None, known: tuple[Source, Any] | None = None) -> Any:
        """A private `transformers` model, with all its blocks or the first few. It shares what it can with `known`."""
        if self.loaded is not None:
            return self._moved(placement)
        if known is not None and known[0].loaded is None and portable_name(known[0].name) == portable_name(self.name):
            return known[1]
        if self.base is not None:
            return self._adapt(self.base.load(placement, blocks, known))
        if (stored := stored_bits(self.config)) and placement.bits not in (None, stored):
            raise InputError(f"{self.name} is stored in {stored} bits, so it cannot be loaded in {placement.bits}.")
        options = placement.loading_options(bool(stored)) | {"use_safetensors": True, "trust_remote_code": False}
        config = copy.deepcopy(self.config)
        config.num_hidden_layers = blocks or config.num_hidden_layers
        converted = config.dtype != placement.precision or "quantization_config" in options
        try:
            with _unmapped() if converted else nullcontext():
                model, report = AutoModelForCausalLM.from_pretrained(
                    self.name, config=config, output_loading_info=True, **options
                )
        except (OSError, RuntimeError, ValueError, SafetensorError) as error:
            raise _unreadable(self.name, error) from error
        if report["missing_keys"]:
            raise InputError(f"{self.name} lacks weights, among them {min(report['missing_keys'])}.")
        _check_resident(model, self.name)
        model.config.num_hidden_layers = self.config.num_hidden_layers
        remove_hook_from_submodules(model)  # the engine moves activations between devices itself
        return structural_copy(model)

    def _moved(self, placement: Placement) -> Any:
        quantised = stored_bits(self.config)
        if placement.device_map or placement.bits not in (None, quantised) or (quantised and placement.device):
            raise InputError(f"{self.name} is already loaded; give its name or folder to quantise or place it anew.")
        model = structural_copy(self.loaded)
        remove_hook_from_submodules(model)
        # Buffers keep their precision: rotary frequencies rounded to bfloat16 would move every position.
        for weight in model.parameters() if placement.dtype is not None else ():
            weight.data = weight.data.to(placement.precision)
        return model if placement.device is None else model.to(placement.target)

    def _adapt(self, base: Any) -> Any:
        from peft import PeftModel

        try:
            model = structural_copy(base)
            make_room(model, str(_file(self.name, "adapter_model.safetensors")))
            return applied(PeftModel.from_pretrained(model, self.name))
        except (RuntimeError, ValueError, SafetensorError) as error:
            raise _unreadable(self.name, error) from error


def _read_tokenizer(name: str) -> Any:
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # which is all that `tokenizers` raises for a file that it cannot parse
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
