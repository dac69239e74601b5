"""Iso-Semantic Residual Injection (Raimondi, Dalbagno and Gabbrielli 2025), and its narrower forms."""

from dataclasses import dataclass

import torch
from torch import Tensor

from isri.engine.model import Model
from isri.engine.sites import Positions, Site, Tokens, among, only_at


@dataclass(frozen=True, eq=False)
class Injection:
    """h ← h + strength · (h_donor − h) U Uᵀ at one site. Without a basis U, the whole difference is injected."""

    site: Site
    strength: float = 1.0
    positions: Positions = "all"
    heads: tuple[int, ...] | None = None
    basis: Tensor | None = None  # [d_model, rank], orthonormal, float32
    donor: Model | None = None
    constant: Tensor | None = None  # [d_model]: stands in for a donor's activation at every token
    anchored = False

    @property
    def replaces(self) -> bool:
        return self.strength == 1 and self.positions == "all" and self.heads is None and self.basis is None

    def __call__(self, activation: Tensor, donated: Tensor, tokens: Tokens) -> Tensor:
        donated = donated if self.constant is None else self.constant.to(activation)
        if self.basis is None:
            edited = torch.lerp(activation, donated, self.strength)
        else:
            basis, own = self.basis.to(activation.device), activation.float()
            edited = torch.addmm(own, (donated - own) @ basis, basis.T, alpha=self.strength).to(activation.dtype)
        if self.heads is not None:
            heads = torch.arange(activation.shape[1], device=activation.device)
            edited = among(heads, self.heads, 1, edited, activation)
        return only_at(self.positions, tokens, edited, activation)
