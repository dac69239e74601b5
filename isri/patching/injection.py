"""Iso-Semantic Residual Injection (Raimondi, Dalbagno and Gabbrielli 2025), and its narrower forms."""

from dataclasses import dataclass

import torch
from torch import Tensor

from isri.engine.model import Model
from isri.engine.sites import Role, Site, Tokens

ROLES = {
    "all": tuple(Role),
    "prompt": (Role.PROMPT, Role.LAST),
    "last": (Role.LAST,),
    "answer": (Role.LAST, Role.ANSWER),  # the positions from which answer tokens are predicted
}


@dataclass(frozen=True, eq=False)
class Injection:
    """h ← h + strength · (h_donor − h) U Uᵀ at one site. Without a basis U, the whole difference is injected."""

    site: Site
    strength: float = 1.0
    positions: str | tuple[int, ...] = "all"
    heads: tuple[int, ...] | None = None
    basis: Tensor | None = None  # [d_model, rank], orthonormal, float32
    donor: Model | None = None
    constant: Tensor | None = None  # [d_model]: stands in for a donor's activation at every token

    @property
    def replaces(self) -> bool:
        return self.strength == 1 and self.positions == "all" and self.heads is None and self.basis is None

    @property
    def reach(self) -> int:
        return min(self.positions) + 1 if isinstance(self.positions, tuple) else 1

    def __call__(self, activation: Tensor, donated: Tensor, tokens: Tokens) -> Tensor:
        donated = donated if self.constant is None else self.constant.to(activation)
        if self.basis is None:
            edited = torch.lerp(activation, donated, self.strength)
        else:
            basis, own = self.basis.to(activation.device), activation.float()
            edited = torch.addmm(own, (donated - own) @ basis, basis.T, alpha=self.strength).to(activation.dtype)
        if self.heads is not None:
            edited = _where(
                torch.arange(activation.shape[1], device=activation.device), self.heads, 1, edited, activation
            )
        if isinstance(self.positions, tuple):
            return _where(tokens.positions, self.positions, 0, edited, activation)
        return edited if self.positions == "all" else _where(tokens.roles, ROLES[self.positions], 0, edited, activation)


def _where(labels: Tensor, chosen: tuple[int, ...], axis: int, edited: Tensor, original: Tensor) -> Tensor:
    """`edited` where the label along an axis is among the chosen, else `original`."""
    mask = torch.isin(labels, torch.tensor(chosen, device=labels.device))
    return torch.where(mask.view(-1, *[1] * (original.ndim - axis - 1)), edited, original)
