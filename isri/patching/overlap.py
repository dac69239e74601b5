"""How far a patch's subspace overlaps the directions that benchmark answers depend on."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch

from isri.engine.model import Model
from isri.engine.packing import Request, single_pack
from isri.engine.plan import Plan
from isri.engine.scoring import Reads, answer_scores
from isri.evaluation.adapter import LM
from isri.evaluation.suite import Benchmark
from isri.patching.injection import Injection
from isri.patching.patch import Patch
from isri.probing import statistics
from isri.probing.statistics import Estimate

_ITEMS = 24


def gradient_share(model: Model, part: Injection, request: Request) -> float:
    """Of the gradient of the chosen answer's lead over the others, at the patched site, the share in the subspace."""
    assert part.basis is not None
    pack, site = single_pack([request]), (model, part.site)
    reads = Reads.of(pack, [request])
    with torch.enable_grad():
        state = Plan([site]).run(pack)[0].requires_grad_()
        [hidden] = Plan([model.output], given=[site]).run(pack, reads.rows, [state])
        scores = answer_scores(model, hidden, reads)[0]
        gradient = torch.autograd.grad(scores.max() - scores.mean(), state)[0].float().cpu()
    return float((gradient @ part.basis).square().sum() / gradient.square().sum())


def overlap(model: Model, patch: Patch, suite: Sequence[Benchmark], seed: int) -> dict[str, Estimate]:
    """The mean gradient share on a few items of each multiple-choice benchmark. Chance is rank / d_model."""
    found = {}
    for benchmark in suite if len(patch.parts) == 1 and patch.rank else ():
        chosen = [(benchmark.tasks[name], index) for name, indices in benchmark.items.items() for index in indices]
        chosen = [
            (task, index) for task, index in chosen if task.OUTPUT_TYPE == "multiple_choice" and not task.multiple_input
        ]
        shares = []
        for place in np.random.default_rng(seed).permutation(len(chosen))[:_ITEMS]:
            task, doc = chosen[place][0], chosen[place][0].eval_docs[chosen[place][1]]
            context = task.fewshot_context(doc, 0)
            pairs = LM(model).split([(context, task.config.target_delimiter + c) for c in task.doc_to_choice(doc)])
            given = model, patch.parts[0], Request(pairs[0][0], [ids for _, ids in pairs])
            compute = partial(model.weights.shrinking, partial(gradient_share, *given))
            shares.append(model.journal.data(partial(tuple, given), compute))
        if shares:
            found[benchmark.name] = statistics.mean(shares)
    return found
