"""Sparse autoencoders of the residual stream (Templeton et al. 2024), loaded with SAELens."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from safetensors import SafetensorError
from torch import Tensor

from isri.engine.artifacts import check_stamp, stamp
from isri.engine.model import Model, check_layer
from isri.engine.packing import Ids
from isri.engine.scoring import activations
from isri.engine.sites import Site
from isri.errors import InputError, require
from isri.probing.conversations import Conversations
from isri.progress import bar
from isri.report.result import Result, plain
from isri.steering.edits import Clamp, sparse_code
from isri.steering.interventions import Steering, Where

_WITHOUT_PICKLE = ("sae_lens", "gemma_2", "gemma_3", "llama_scope", "sparsify")  # SAELens' loaders
_LEAST_EXPLAINED = 0.1  # by an autoencoder that carries no fingerprint
_TEXTS_AT_ONCE, TOKENS_AT_ONCE = 32, 256


@dataclass(frozen=True, eq=False, repr=False)
class Autoencoder(Result):
    """f = code(h @ encoder + bias), and ĥ = f @ decoder + offset."""

    layer: int
    encoder: Tensor  # [d_model, feature]
    bias: Tensor
    threshold: Tensor
    top_k: int | None
    decoder: Tensor  # [feature, d_model]
    offset: Tensor
    centred: bool = False  # whether it was trained on residuals without their mean over the width
    models: dict[str, dict[str, str]] = field(default_factory=dict)
    seen: list[str] = field(default_factory=list)  # the pairs among its training texts
    peaks: Tensor | None = None  # each feature's largest activation on the text that it was measured on
    quality: dict[str, float] = field(default_factory=dict)

    @property
    def features(self) -> int:
        return len(self.decoder)

    def encode(self, states: Tensor) -> Tensor:
        return sparse_code(states.float(), self.encoder, self.bias, self.threshold, self.top_k)

    def clamp(self, feature: int, value: float, *, positions: Where = "answer") -> Steering:
        """Steering that holds a feature at an activation; 0 suppresses it."""
        if not 0 <= feature < self.features or not np.isfinite(value):
            raise InputError(
                f"Give a feature from 0 to {self.features - 1} and a finite value, not {feature}, {value}."
            )
        kept = slice(feature, feature + 1) if self.top_k is None else slice(None)
        code = {"encoder": self.encoder[:, kept], "bias": self.bias[kept], "threshold": self.threshold[kept]}
        settings = {"top_k": self.top_k, "column": 0 if self.top_k is None else int(feature), "value": float(value)}
        part = Clamp(Site(self.layer), self.decoder[feature], **code, **settings)  # type: ignore[arg-type]
        found = Steering((part,), f"sae feature {feature} to {value:.3g}", self.models, {"seen": self.seen})
        return found.at_positions(positions)

    def measured(self, chunks: Sequence[Tensor]) -> Autoencoder:
        states, peaks, error, active = torch.cat(list(chunks)).float(), torch.zeros(self.features), 0.0, 0
        states = states - states.mean(1, keepdim=True) * self.centred
        for part in states.split(TOKENS_AT_ONCE):
            code = self.encode(part)
            peaks, active = torch.maximum(peaks, code.amax(0)), active + int(code.count_nonzero())
            error += float((torch.addmm(self.offset, code, self.decoder) - part).square().sum())
        explained = 1 - error / float((states - states.mean(0)).square().sum())
        quality = {"explained_variance": explained, "active": active / len(states), "dead": int((peaks == 0).sum())}
        return replace(self, peaks=peaks, quality=quality | {"tokens": len(states)})

    def headline(self) -> str:
        found = self.quality
        return f"{self.features} features at block {self.layer}." + (
            f" On {found['tokens']:,} unseen tokens it explains {found['explained_variance']:.0%} of the variance, "
            f"with {found['active']:.0f} active on each; {found['dead']} never fire."
            if found
            else ""
        )

    def table(self) -> pd.DataFrame:
        return pd.DataFrame()

    def to_dict(self) -> dict[str, Any]:
        return plain({"layer": self.layer, "features": self.features, "models": self.models} | self.quality)


def token_states(model: Model, texts: Sequence[Ids], layer: int) -> Iterator[Tensor]:
    """Every residual but a text's first, which is far larger than the rest."""
    with bar("Reading activations", len(texts)) as progress:
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            [rows] = activations([(model, Site(layer))], texts[start : start + _TEXTS_AT_ONCE])
            progress.update(len(rows))
            yield torch.cat([row[1:] for row in rows]).cpu()


def chat_texts(model: Model, conversations: Conversations) -> list[Ids]:
    return [text.whole for text in conversations.requests(model.tokenizer, model.context)]


def _layer(hook: str | None) -> int:
    match = re.fullmatch(r"blocks\.(\d+)\.hook_resid_(pre|post)|(?:model\.)?layers\.(\d+)", hook or "")
    layer = -1 if match is None else int(match[1] or match[3]) - (match[2] == "pre")
    if layer < 0:
        raise InputError(f"This autoencoder reads {hook}; isri takes those that read the output of a block.")
    return layer


@torch.no_grad()
def _converted(sae: Any) -> Autoencoder:
    """Any of SAELens' ReLU, JumpReLU, gated and top-k forms as plain tensors, checked against its own output."""
    weights = {name: value.detach().float().cpu().clone() for name, value in sae.state_dict().items()}
    settings, kind = sae.cfg, sae.cfg.architecture()
    refusal = f"A {kind} autoencoder with normalize_activations={settings.normalize_activations!r} is not supported."
    if kind not in ("standard", "jumprelu", "gated", "topk"):
        raise InputError(refusal)
    encoder, decoder, offset = weights["W_enc"], weights["W_dec"], weights["b_dec"]
    bias = weights["b_mag" if kind == "gated" else "b_enc"]
    threshold = weights.get("threshold", torch.zeros_like(bias))
    if kind == "gated":
        encoder, threshold = encoder * weights["r_mag"].exp(), bias - weights["r_mag"].exp() * weights["b_gate"]
    if getattr(settings, "rescale_acts_by_decoder_norm", False):
        norms = decoder.norm(dim=1)
        encoder, bias, decoder = encoder * norms, bias * norms, decoder / norms[:, None]
    bias = bias - offset @ encoder * settings.apply_b_dec_to_input
    found = Autoencoder(
        _layer(settings.metadata.hook_name), encoder, bias, threshold, getattr(settings, "k", None), decoder, offset
    )
    trial = offset + torch.randn(8, len(offset), generator=torch.Generator().manual_seed(0))
    expected = sae.encode(trial.to(sae.W_enc)).float().cpu()
    if (found.encode(trial) - expected).norm() > 0.2 * expected.norm():
        raise InputError(refusal)
    if (settings.metadata.model_from_pretrained_kwargs or {}).get("center_writing_weights"):
        return replace(found, encoder=encoder - encoder.mean(0), centred=True)
    return found


def _opened(source: Any) -> Any:
    require("sae_lens", "sae")
    from sae_lens import SAE
    from sae_lens.loading.pretrained_sae_loaders import get_conversion_loader_name

    release, _, name = str(source).partition(":")
    try:
        if Path(source).is_dir():
            return SAE.load_from_disk(source)
        if not name:
            raise InputError(f"{source} is neither an autoencoder's folder nor RELEASE:ID, as SAELens names them.")
        if get_conversion_loader_name(release) not in _WITHOUT_PICKLE:
            raise InputError(f"The release {release} may be stored as a pickle; load it yourself and pass the object.")
        return SAE.from_pretrained(release, name)
    except InputError:
        raise
    except (OSError, ValueError, KeyError, RuntimeError, SafetensorError) as error:
        raise InputError(f"Cannot load the autoencoder {source}: {error}") from error


def for_model(model: Model, sae: Any, chunks: Sequence[Tensor] | None = None) -> Autoencoder:
    found, note = _converted(sae), sae.cfg.metadata.isri
    check_layer(found.layer, model.layers)
    if len(found.offset) != model.width:
        raise InputError(f"The autoencoder has width {len(found.offset)}, and the model {model.width}.")
    if note:
        check_stamp(note["model"], model.weights, "autoencoder")
    chunks = chunks or list(
        token_states(model, chat_texts(model, Conversations.built_in().held_out(0, 24)), found.layer)
    )
    found = replace(found.measured(chunks), models={"steered": stamp(model.weights)}, seen=note["seen"] if note else [])
    if not note and not (explained := found.quality["explained_variance"]) >= _LEAST_EXPLAINED:
        raise InputError(f"This autoencoder was made for other weights: of {model.name} it explains {explained:.0%}.")
    return found


def load_sae(model: Model, source: Any) -> Autoencoder:
    """An SAELens autoencoder for this model: a folder, "RELEASE:ID", or the loaded object."""
    if isinstance(source, Autoencoder):
        for made in source.models.values():
            check_stamp(made, model.weights, "autoencoder")
        return source
    return for_model(model, _opened(source) if isinstance(source, str | Path) else source)
