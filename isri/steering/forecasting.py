"""Will ablating a direction change a task's score? By its geometry, by a gradient, and by trying it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from isri.engine.generation import Decoding
from isri.engine.model import Model, check_layer
from isri.engine.packing import Pack
from isri.engine.plan import Plan
from isri.engine.scoring import Reads, Shard, answer_scores, by_shard
from isri.engine.sites import Site
from isri.errors import InputError
from isri.probing import statistics
from isri.probing.statistics import Estimate, Floats
from isri.report.result import Result, plain
from isri.steering.contrastive import ablating
from isri.steering.geometry import LEAST_CHANGE, SEED, THRESHOLDS, Geometry, geometry_of, steers
from isri.steering.inputs import Source, Texts, load_task, read_texts
from isri.steering.interventions import RANDOM_CONTROLS, Steering, vector
from isri.steering.states import LinearProbe, States
from isri.steering.tasks import Task
from isri.steering.tuning import at_depths

Scorer = Callable[[str, str], float]  # of a prompt and a greedy answer, from 0 to 1
_PAIRS, _FORECAST_PAIRS, _VALIDATION_PAIRS, _SEEDS, _TOKENS = 200, 16, 100, 5, 64


def ablation_forecast(model: Model, task: Task, layer: int, directions: Tensor) -> Floats:
    """The change in the score from ablating each of [direction, d_model] unit vectors, from one backward pass.

    Each prompt's log-odds are taken to first order, and not its score, whose gradient vanishes where a model is sure.
    """
    quiz, site = task.quiz(model), (model, Site(layer))
    low, width = quiz.worth.amin(1, keepdim=True), quiz.worth.amax(1) - quiz.worth.amin(1)
    alone = [request._replace(variant=index, apart=True) for index, request in enumerate(quiz.requests)]

    def work(shard: Shard, packed: Iterator[Pack]) -> list[Tensor]:
        total = torch.zeros(len(directions), dtype=torch.float64)
        for pack in packed:
            reads, rows = Reads.of(pack, shard.requests), pack.variants[pack.last]
            with torch.enable_grad():
                states = Plan([site]).run(pack)[0].requires_grad_()
                [hidden] = Plan([model.output], given=[site]).run(pack, reads.rows, [states])
                shares = quiz.shares(answer_scores(model, hidden, reads)[0], rows)[0]
                odds = ((shares * (quiz.worth - low)[rows]).sum(1) / width[rows]).logit(1e-12)
                [gradient] = torch.autograd.grad(odds.sum(), states)
            along = (states.detach().float().cpu() @ directions.T) * (gradient.float().cpu() @ directions.T)
            moved = odds.detach()[:, None].repeat(1, len(directions)).index_add(0, pack.owners, -along.double())
            total += width[rows] @ (moved.sigmoid() - odds.detach().sigmoid()[:, None])
        return [total]

    totals = [found for _, [found] in by_shard(model, alone, None, work, carry=False)]
    return (torch.stack(totals).sum(0) / task.pairs / task.span).numpy()


def _smaller(first: float, second: float) -> float:
    return min(first, second, key=abs)


@dataclass(frozen=True, eq=False, repr=False)
class Prediction(Result):
    model: str
    task: str
    steering: Steering  # the ablation that it is about
    geometry: Geometry
    asymmetric: bool
    layers: pd.DataFrame  # the geometry at other layers
    seeds: pd.DataFrame  # and on resampled pairs
    probe_accuracy: float
    forecast: float  # the smaller of the forecast changes: against no ablation, and against random ones
    validation: dict[str, Estimate] = field(default_factory=dict)

    @property
    def geometry_steers(self) -> bool:
        return bool(steers(self.geometry.cosine, self.geometry.sigma, self.asymmetric))

    @property
    def forecast_steers(self) -> bool:
        return abs(self.forecast) >= LEAST_CHANGE

    @property
    def steers(self) -> bool | None:
        """What happened, if it was tried. A change for the worse counts."""
        changes = [self.validation[name].value for name in ("against_baseline", "against_random") if self.validation]
        return abs(_smaller(*changes)) >= LEAST_CHANGE if changes else None

    @property
    def stability(self) -> dict[str, float]:
        """The share of other layers, of resamples and of thresholds under which geometry gives the same answer."""
        tables = {"layers": self.layers, "seeds": self.seeds}
        found = {name: steers(table["cosine"], table["sigma"], self.asymmetric) for name, table in tables.items()}
        found["thresholds"] = steers(self.geometry.cosine, self.geometry.sigma, self.asymmetric, THRESHOLDS.T)
        return {name: float(np.mean(answers == self.geometry_steers)) for name, answers in found.items()}

    @property
    def case(self) -> dict[str, Any]:
        """Its row in a `scoreboard`."""
        named = {name: getattr(self, name) for name in ("task", "model", "asymmetric", "probe_accuracy", "forecast")}
        return named | self.geometry._asdict() | ({"steers": self.steers} if self.validation else {})

    def table(self) -> pd.DataFrame:
        return self.layers

    def headline(self) -> str:
        word, found = {True: "steers", False: "does not steer"}, self.geometry
        same = ", ".join(f"{share:.0%} of {name}" for name, share in self.stability.items())
        lines = [
            f"{self.model} on {self.task}, {self.steering.headline()}.",
            f"Causal forecast: {word[self.forecast_steers]}, by {self.forecast:+.3f} of the scale.",
            f"Geometry: {word[self.geometry_steers]}; split-half cosine {found.cosine:.3f} ± {found.cosine_sd:.3f}, "
            f"σ = {found.sigma:.3f}{', asymmetric' * self.asymmetric}. The same answer at {same}.",
            f"A linear probe tells the sides apart on {self.probe_accuracy:.0%} of unseen texts.",
        ]
        if self.steers is not None:
            base, random = (self.validation[name] for name in ("against_baseline", "against_random"))
            lines.append(
                f"Tried: {word[self.steers]}; {base:+.3f} against none, {random:+.3f} against random directions."
            )
        return "\n".join(lines)

    def to_dict(self) -> dict[str, Any]:
        names = "geometry_steers", "forecast_steers", "steers", "stability", "layers", "seeds", "validation"
        return plain(self.case | {"layer": self.steering.layer} | {name: getattr(self, name) for name in names})


def _validation(
    model: Model, task: Task, steerings: list[Steering], scorer: Scorer | None, prompts: list[str] | None
) -> dict[str, Estimate]:
    models, units = [model, *map(model.steered, steerings)], task.families
    if scorer is None:
        before, after, *random = (marks.values / task.span for marks in task.marks(models))
    else:
        if prompts is None:
            quiz = task.quiz(model)
            encoded, units = [request.prompt for request in quiz.requests], units[quiz.pair]
            prompts = list(map(model.text, encoded))
        else:
            encoded, units = [*model.encode(prompts, chat=None)], np.array(prompts)
        written = (each.complete(encoded, Decoding(_TOKENS)) for each in models)
        before, after, *random = (
            np.array(list(map(scorer, prompts, texts, strict=True)), dtype=float) for texts in written
        )
    values = {"baseline": before, "against_baseline": after - before, "against_random": after - np.mean(random, 0)}
    return {name: statistics.mean(each, units) for name, each in values.items()}


def predict(
    model: Model,
    positives: Source,
    negatives: Texts | None = None,
    *,
    task: Source | None = None,
    layer: int | None = None,
    asymmetric: bool = False,
    validate: bool = False,
    scorer: Scorer | None = None,
    prompts: Texts | None = None,
    seed: int = 0,
) -> Prediction:
    """Whether ablating the pairs' mean-pooled difference, by default at a quarter of the depth, will move a score.

    The score is that of `task`, by default the pairs' own. `asymmetric` declares that each positive has a prefix which
    its negative lacks. `validate` also tries it on held-out pairs, beside five random directions: by likelihood, or by
    `scorer(prompt, answer)` on greedy answers to the task's prompts, or to `prompts`.
    """
    pairs = load_task(positives, negatives)
    fitting, held_out = (pairs if task is None else load_task(task)).split(seed)
    contrast, asked = (
        pairs.without(held_out.digests()).sample(_PAIRS, seed),
        None if prompts is None else read_texts(prompts),
    )
    if (asked and scorer is None) or (scorer and not (asked or held_out.prompted)):
        raise InputError("A scorer needs prompts, in the task or as `prompts`, and `prompts` needs a scorer.")
    layer = at_depths(model, [0.25])[0] if layer is None else layer
    check_layer(layer, model.layers)
    fitting.check(model, seed)
    layers, (first, second) = sorted({layer, *at_depths(model, (0.125, 0.375, 0.5))}), contrast.contrasts(model)
    states = States(model, [*first, *second], layers, 0)
    shapes = pd.DataFrame(geometry_of(torch.sub(*states[at].chunk(2))) for at in layers).assign(layer=layers)
    differences, rng = torch.sub(*states[layer].chunk(2)), np.random.default_rng(seed)
    subsets = (rng.permutation(contrast.pairs)[: max(2, contrast.pairs * 4 // 5)].tolist() for _ in range(_SEEDS))
    seeds = pd.DataFrame(geometry_of(differences[rows], SEED + 1 + number) for number, rows in enumerate(subsets))
    probe = LinearProbe.fit(
        states[layer], np.repeat([True, False], contrast.pairs), np.tile(contrast.families, 2), seed
    )
    steering = ablating(vector(differences.mean(0), layer)).for_model(model).noting(seen=sorted(contrast.digests()))
    steerings = [steering, *(steering.random(seed + number) for number in range(RANDOM_CONTROLS))]
    directions = torch.stack([each.tensor for each in steerings])
    own, *random = ablation_forecast(model, fitting.sample(_FORECAST_PAIRS, seed), layer, directions)
    tried = _validation(model, held_out.sample(_VALIDATION_PAIRS, seed), steerings, scorer, asked) if validate else {}
    figures = probe.accuracy, float(_smaller(own, own - np.mean(random))), tried
    shown = shapes[["layer", *Geometry._fields]]
    return Prediction(model.name, held_out.name, steering, geometry_of(differences), asymmetric, shown, seeds, *figures)
