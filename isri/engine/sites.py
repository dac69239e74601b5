"""Where a model can be read or edited, and what an edit looks like."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING, NamedTuple, Protocol

from torch import Tensor

if TYPE_CHECKING:
    from isri.engine.model import Model

# TransformerLens hook names under `blocks.N.`, with the shape of the activation at each.
RESID = "hook_resid_post"  # [token, d_model]
Z = "attn.hook_z"  # [token, head, d_head]
HEADS = "attn.hook_result"  # [token, head, d_model]; each head carries an equal share of the output bias
PROJECTED = "attn.o.hook_out"  # [token, d_model]; the sum of the heads, before Gemma-2's norm
ATTENTION = "hook_attn_out"  # [token, d_model]
MLP = "hook_mlp_out"  # [token, d_model]
HOOKS = (Z, HEADS, PROJECTED, ATTENTION, MLP, RESID)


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
    def reach(self) -> int:
        """The fewest tokens in which the edit applies to any."""

    def __call__(self, activation: Tensor, donated: Tensor, tokens: Tokens) -> Tensor:
        """The edited activation. Without a donor, `donated` is the activation itself."""


@dataclass(frozen=True)
class Restore:
    """Run one block with the donor's weights, on the recipient's own residual stream."""

    layer: int
    donor: Model

    @property
    def site(self) -> Site:
        return Site(self.layer)
