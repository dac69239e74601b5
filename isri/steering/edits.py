"""The edits that steering is made of. Each adds `strength` times its own change to an activation."""

from dataclasses import dataclass, fields, replace
from typing import ClassVar, Self

import torch
from torch import Tensor

from isri.engine.sites import Positions, Role, Site, Tokens, only_at
from isri.errors import InputError


def unit(vector: Tensor) -> Tensor:
    if not (norm := vector.norm()) > 0:
        raise InputError("There is no direction to steer along: the two sides have the same mean activation.")
    return vector / norm


def random_like(vector: Tensor, generator: torch.Generator) -> Tensor:
    return unit(torch.randn(vector.shape, generator=generator)) * vector.norm()


@dataclass(frozen=True, eq=False)
class Edit:
    site: Site
    vector: Tensor  # [d_model], float32: the direction that is written
    strength: float = 1.0
    positions: Positions = "answer"
    keep_norm: bool = False
    donor, replaces, anchored = None, False, False
    bounded: ClassVar[bool] = False  # whether its strength only makes sense from 0 to 1

    def change(self, states: Tensor, anchors: Tensor, tokens: Tokens) -> Tensor:
        raise NotImplementedError

    def __call__(self, activation: Tensor, donated: Tensor, tokens: Tokens) -> Tensor:
        states = activation.float()
        edited = states.add(self.change(states, donated, tokens), alpha=self.strength)
        if self.keep_norm:
            edited = edited * (states.norm(dim=1) / edited.norm(dim=1).clamp(min=1e-12))[:, None]
        return only_at(self.positions, tokens, edited.to(activation.dtype), activation)

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {field.name: value for field in fields(self) if isinstance(value := getattr(self, field.name), Tensor)}

    def to(self, device: torch.device) -> Self:
        return replace(self, **{name: tensor.to(device) for name, tensor in self.tensors.items()})  # type: ignore[arg-type]

    def random(self, generator: torch.Generator) -> Self:
        """The same edit along a random direction of equal norm."""
        return replace(self, vector=random_like(self.vector, generator))


class Add(Edit):
    def change(self, states: Tensor, anchors: Tensor, tokens: Tokens) -> Tensor:
        return self.vector.to(states)


class Ablate(Edit):
    """Removes the part along a unit vector."""

    bounded = True

    def change(self, states: Tensor, anchors: Tensor, tokens: Tokens) -> Tensor:
        vector = self.vector.to(states)
        return torch.outer(-states @ vector, vector)


class Amplify(Edit):
    """Pushes each token further along the vector, to whichever side it is on."""

    def change(self, states: Tensor, anchors: Tensor, tokens: Tokens) -> Tensor:
        vector = self.vector.to(states)
        return torch.outer((states @ vector).sign(), vector)


@dataclass(frozen=True, eq=False, kw_only=True)
class Gated(Edit):
    """Adds the vector to the rows that a linear probe finds biased, judging each once, at its last prompt token."""

    weight: Tensor
    bias: float
    proportional: bool = False
    anchored = True

    def __post_init__(self) -> None:
        if self.positions not in ("last", "answer"):
            raise InputError("A gate decides at the last prompt token, so its positions are 'last' or 'answer'.")

    def change(self, states: Tensor, anchors: Tensor, tokens: Tokens) -> Tensor:
        unbiased = torch.sigmoid(anchors.float() @ self.weight.to(states) + self.bias)
        share = (1 - 2 * unbiased).clamp(min=0) if self.proportional else (unbiased < 0.5).float()
        return torch.outer(share, self.vector.to(states))


@dataclass(frozen=True, eq=False, kw_only=True)
class Affine(Edit):
    scale: Tensor
    bounded = True

    def change(self, states: Tensor, anchors: Tensor, tokens: Tokens) -> Tensor:
        return torch.addcmul(self.vector.to(states), self.scale.to(states), states)

    def random(self, generator: torch.Generator) -> Self:
        return replace(self, vector=random_like(self.vector, generator), scale=random_like(self.scale, generator))


@dataclass(frozen=True, eq=False, kw_only=True)
class Periodic(Edit):
    """Adds the vector, and to an answer's tokens also the rows of a pattern, in turn."""

    pattern: Tensor  # [step, d_model]

    def change(self, states: Tensor, anchors: Tensor, tokens: Tokens) -> Tensor:
        rows = self.pattern[(tokens.replied - 1) % len(self.pattern)]
        return self.vector + rows * (tokens.roles == Role.ANSWER)[:, None]

    def random(self, generator: torch.Generator) -> Self:
        return replace(self, vector=random_like(self.vector, generator), pattern=random_like(self.pattern, generator))


def sparse_code(states: Tensor, encoder: Tensor, bias: Tensor, threshold: Tensor, top_k: int | None) -> Tensor:
    """[token, feature] activations of a ReLU, JumpReLU or top-k autoencoder."""
    drive = torch.addmm(bias.to(states), states, encoder.to(states))
    least = threshold.to(states).clamp(min=0)
    if top_k is not None and top_k < drive.shape[1]:
        least = torch.maximum(least, drive.topk(top_k + 1).values[:, -1:])
    return drive * (drive > least)


@dataclass(frozen=True, eq=False, kw_only=True)
class Clamp(Edit):
    """Moves one feature to a value along its decoder row, and leaves the reconstruction error as it was."""

    encoder: Tensor  # [d_model, feature]: that feature alone, or all where they compete for the top k
    bias: Tensor
    threshold: Tensor
    top_k: int | None
    column: int
    value: float
    bounded = True

    def change(self, states: Tensor, anchors: Tensor, tokens: Tokens) -> Tensor:
        feature = sparse_code(states, self.encoder, self.bias, self.threshold, self.top_k)[:, self.column]
        return torch.outer(self.value - feature, self.vector.to(states))


KINDS = {kind.__name__.lower(): kind for kind in (Add, Ablate, Amplify, Gated, Affine, Periodic, Clamp)}
