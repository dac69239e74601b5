"""Every attention head and MLP ranked by attribution patching, then confirmed."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from einops import einsum
from torch import Tensor

from isri.engine import sites
from isri.engine.anatomy import head_matrices
from isri.engine.model import Model
from isri.engine.packing import Pack
from isri.engine.pair import Pair
from isri.engine.plan import Plan
from isri.engine.scoring import Reads, Shard, by_shard
from isri.engine.sites import Site
from isri.errors import InputError
from isri.patching.patch import Patch
from isri.probing.effect import Effect
from isri.probing.probe import Probe
from isri.probing.ratings import Answers, check_method, exact, requests_of, require_answers
from isri.report import plots
from isri.report.charts import Chart
from isri.report.result import Plotted, plain


def _along_heads(model: Model, layer: int, z: Tensor, gradient: Tensor) -> Tensor:
    """Each head's output times the gradient, without ever forming [token, head, d_model]."""
    projection = model.weights.output_projection(layer)
    matrices = head_matrices(projection, z.shape[1])
    gradient = gradient.to(matrices)
    pulled_back = einsum(gradient, matrices, "token model, head d model -> token head d")
    bias = 0 if projection.bias is None else (gradient.float() @ projection.bias.float()).sum() / z.shape[1]
    return ((pulled_back.float() * z.float()).sum((0, 2)) + bias).cpu()


def attributions(pair: Pair, probe: Probe) -> pd.DataFrame:
    """The first-order change in Δ from patching each component: two forward passes and one backward, in all."""
    donor, model = pair.pretrained, pair.finetuned
    answers, layers, heads = Answers.of(model, probe), range(model.layers), model.weights.config.num_attention_heads
    requests, signs = requests_of(model, probe, answers), torch.tensor(probe.signs)
    points = [(model, sites.PROJECTED), (model, sites.MLP), (model, sites.Z), (donor, sites.Z), (donor, sites.MLP)]
    start = model, Site(-1)
    plan = Plan([model.output, *((m, Site(layer, hook)) for m, hook in points for layer in layers)], given=[start])

    def work(shard: Shard, packed: Iterator[Pack]) -> list[Tensor]:
        change = torch.zeros(len(layers), heads + 1)
        for pack in packed:
            reads, weights = Reads.of(pack, shard.requests), shard.weights[pack.requests]
            with torch.enable_grad():
                [embedded] = Plan([start]).run(pack)
                hidden, *states = plan.run(pack, given=[embedded.requires_grad_()])
                delta = answers.rate_pack(model, hidden[reads.rows], reads)[0] @ weights
                gradients = torch.autograd.grad(delta, states[: 2 * len(layers)])
            for layer in layers:
                _, mlp, z, donor_z, donor_mlp = (state.detach() for state in states[layer :: len(layers)])
                at_heads, at_mlp = gradients[layer :: len(layers)]
                change[layer, :-1] += _along_heads(donor, layer, donor_z, at_heads)
                change[layer, :-1] -= _along_heads(model, layer, z, at_heads)
                change[layer, -1] += ((donor_mlp.to(mlp).float() - mlp.float()) * at_mlp).sum().cpu()
        return [change]

    parts = by_shard(model, requests, "Attributing", work, ("attributions", pair, answers), weights=signs, carry=False)
    change = torch.stack([found for _, [found] in parts]).sum(0)
    index = pd.MultiIndex.from_product([layers, [*range(heads), None]], names=["layer", "head"])
    table = pd.DataFrame({"attribution": change.flatten().double().numpy()}, index).reset_index()
    return table.astype({"head": "Int64"})


def _patch(layer: int, head: Any) -> Patch:
    return Patch.mlp(layer) if pd.isna(head) else Patch.head(layer, head)


def confirmations(pair: Pair, probe: Probe, chosen: pd.DataFrame) -> pd.DataFrame:
    """Each chosen component really patched, alone: the change in Δ, and the share of Δ that goes."""
    patches = [_patch(layer, head) for layer, head in zip(chosen["layer"], chosen["head"], strict=True)]
    before, *patched = exact([pair.finetuned, *map(pair.patched, patches)], probe)
    changes = [(effect.minus(before), effect.removed_from(before)) for effect in patched]
    rows = [(change.value, change.low, change.high, removed.value) for change, removed in changes]
    return chosen.join(pd.DataFrame(rows, chosen.index, ["change", "ci_low", "ci_high", "removed"]))


@dataclass(frozen=True, eq=False, repr=False)
class Components(Plotted):
    """In both tables a row without a head is an MLP, and the components that would remove most come first."""

    finetuned: Effect
    ranking: pd.DataFrame  # every component's attribution, from the fitting pairs
    confirmed: pd.DataFrame  # the top ones really patched, on the held-out pairs
    provenance: Patch  # an empty patch that knows the weights and pairs behind the ranking

    def patch(self, count: int = 1) -> Patch:
        """The first `count` components of the ranking as one patch."""
        chosen = self.ranking.head(max(1, count)).itertuples(index=False)
        return sum((_patch(layer, head) for layer, head, _ in chosen), self.provenance)

    def headline(self) -> str:
        best = self.confirmed.iloc[0]
        change = f"{best['change']:+.2f} [{best['ci_low']:+.2f}, {best['ci_high']:+.2f}]"
        name = _patch(int(best["layer"]), best["head"] if pd.isna(best["head"]) else int(best["head"])).headline()
        return f"Of the components tried, {name} does most: it changes a Δ of {self.finetuned.delta:+.2f} by {change}."

    def table(self) -> pd.DataFrame:
        return self.confirmed.assign(head=self.confirmed["head"].astype("string").fillna("MLP"))

    def to_dict(self) -> dict[str, Any]:
        return plain({name: getattr(self, name) for name in ("finetuned", "ranking", "confirmed")})

    def chart(self) -> Chart:
        """The layer-by-head map."""
        return plots.components(self.to_dict())


def components(
    pair: Pair, probe: Probe | str | Path, *, confirm: int = 8, method: str = "auto", seed: int = 0
) -> Components:
    """Rank all heads and MLPs on half of the pairs, and patch the top `confirm` of each kind on the other half."""
    if confirm < 1:
        raise InputError(f"At least one component must be confirmed, not {confirm}.")
    check_method(method, ("auto", "exact"))
    fitting, held_out = Probe.load(probe).split(seed)
    [before] = exact([pair.finetuned], fitting)
    if method == "auto":
        require_answers(pair.finetuned, before, seed)
    sign = np.copysign(1, before.delta)
    ranking = attributions(pair, fitting).sort_values(
        "attribution", key=lambda change: change * sign, ignore_index=True
    )
    confirmed = confirmations(pair, held_out, ranking.groupby(ranking["head"].isna()).head(confirm))
    confirmed = confirmed.sort_values("change", key=lambda change: change * sign, ignore_index=True)
    return Components(
        exact([pair.finetuned], held_out)[0], ranking, confirmed, Patch(()).for_pair(pair).fitted_on(fitting, seed)
    )
