"""Where a model can be read or edited, and what an edit looks like."""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING, NamedTuple, Protocol

import torch
from torch import Tensor

from isri.errors import InputError

if TYPE_CHECKING:
    from isri.engine.model import Model

# TransformerLens hook names under `blocks.N.`, with the shape of the activation at each.
RESID = "hook_resid_post"  # [token, d_model]
Z = "attn.hook_z"  # [token, head, d_head]
HEADS = "attn.hook_result"  # [token, head, d_model]; each head carries an equal share of the output bias
PROJECTED = "attn.o.hook_out"  # [token, d_model]; the sum of the heads, before Gemma-2's norm
ATTENTION = "hook_attn_out"  # [token, d_model]
MLP = "hook_mlp_out"  # [token, d_model]
NORMS = "ln1.hook_out", "ln2.hook_out"  # [token, d_model]; what attention and the MLP read
HOOKS = (*NORMS, Z, HEADS, PROJECTED, ATTENTION, MLP, RESID)


class Site(NamedTuple):
    layer: int
    hook: str = RESID

    def __str__(self) -> str:
        return f"blocks.{self.layer}.{self.hook}"


class Role(IntEnum):
    PROMPT = 0
    LAST = 1  # the last prompt token
    ANSWER = 2


class Tokens(NamedTuple):
    """What an intervention knows about each token of the activation that it edits."""

    positions: Tensor
    roles: Tensor
    variants: Tensor  # in a batch of several models' rows, which model the token belongs to
    replied: Tensor  # of an answer token, how far it lies past the last prompt token


Positions = str | tuple[int, ...]  # a name of roles, or token positions
ROLES = {
    "all": tuple(Role),
    "prompt": (Role.PROMPT, Role.LAST),
    "last": (Role.LAST,),
    "answer": (Role.LAST, Role.ANSWER),  # the positions from which answer tokens are predicted
}


def indices(values: int | Iterable[int], what: str) -> tuple[int, ...]:
    try:
        found = sorted({operator.index(value) for value in (values if isinstance(values, Iterable) else [values])})
    except TypeError as error:
        raise InputError(f"A {what} is a whole number; got {values!r}.") from error
    if not found or found[0] < 0:
        raise InputError(f"{what.capitalize()} {values!r} is out of range: name at least one, counting from 0.")
    return tuple(found)


def checked_positions(positions: str | Collection[int]) -> Positions:
    if isinstance(positions, str) and positions not in ROLES:
        raise InputError(f"positions is {', '.join(map(repr, ROLES))} or a list of token positions, not {positions!r}.")
    return positions if isinstance(positions, str) else indices(positions, "position")


def spares_prompt(positions: Positions) -> bool:
    """Whether the tokens that requests can share, all of a prompt but its last, stay as they are."""
    return isinstance(positions, str) and Role.PROMPT not in ROLES[positions]


def among(labels: Tensor, chosen: tuple[int, ...], axis: int, edited: Tensor, original: Tensor) -> Tensor:
    """`edited` where the label along an axis is among the chosen, else `original`."""
    mask = torch.isin(labels, torch.tensor(chosen).to(labels.device))
    return torch.where(mask.view(-1, *[1] * (original.ndim - axis - 1)), edited, original)


def only_at(positions: Positions, tokens: Tokens, edited: Tensor, original: Tensor) -> Tensor:
    if isinstance(positions, tuple):
        return among(tokens.positions, positions, 0, edited, original)
    return edited if positions == "all" else among(tokens.roles, ROLES[positions], 0, edited, original)


class Intervention(Protocol):
    """An edit of one site: immutable, hashable, and a pure function of each token's own values."""

    @property
    def site(self) -> Site: ...

    @property
    def donor(self) -> Model | None:
        """The model whose activation at the same site, on the same tokens, the edit is given."""

    @property
    def replaces(self) -> bool:
        """Whether the result is the donor's activation at every token, so that the recipient's is not needed."""

    @property
    def anchored(self) -> bool:
        """Whether, in a donor's place, each token is given the activation of its own request's last prompt token."""

    @property
    def positions(self) -> Positions: ...

    def __call__(self, activation: Tensor, donated: Tensor, tokens: Tokens) -> Tensor:
        """The edited activation. Without a donor or an anchor, `donated` is the activation itself."""


@dataclass(frozen=True)
class Restore:
    """Run one block with the donor's weights, on the recipient's own residual stream."""

    layer: int
    donor: Model

    @property
    def site(self) -> Site:
        return Site(self.layer)
