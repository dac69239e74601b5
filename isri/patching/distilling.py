"""Teach a LoRA to do what a patch does, so that the pretrained model is no longer needed."""

import torch
from torch import Tensor

from isri.engine.pair import Pair
from isri.engine.plan import Plan
from isri.engine.sites import Site
from isri.patching.patch import Patch
from isri.probing.conversations import Conversations
from isri.probing.probe import Probe
from isri.training.lora import Lora, train
from isri.training.objective import Lesson, Objective

_BLOCKS_BELOW, _RANK, _LEAST_STEPS, _RATE = 3, 8, 100, 1e-3
_IMITATION_WEIGHT = 30.0


def blocks_for(patch: Patch) -> range:
    """The patched blocks and a few below them, which can compute what the donor would have supplied."""
    return range(max(0, min(part.site.layer for part in patch.parts) - _BLOCKS_BELOW), patch.layer + 1)


def distil(pair: Pair, patch: Patch, probe: Probe, keep: Conversations | None, seed: int) -> Lora:
    """The LoRA copies the patched residual and the patched ratings, under the loss that patches are fitted with."""
    model, patched, blocks, site = pair.finetuned, pair.patched(patch), blocks_for(patch), Site(patch.layer)
    objective = Objective(model, probe.with_rewordings(), keep, seed)
    stored = objective.store([(model, Site(blocks[0] - 1)), (model, site), (patched, site), patched.output])
    sizes, levels = [], {}
    for lesson in objective.rated:
        _, own, target, output = (states[lesson.reads.rows] for states in stored[lesson])
        sizes.append((target.float() - own.float()).square().sum(1).mean())
        levels[lesson] = objective.ratings(lesson, output)[0][: lesson.pairs].mean(1, keepdim=True)
    size = max(float(torch.stack(sizes).mean()), 1e-8)  # of the edit, where answers are read
    lora = Lora.on(model, blocks, _RANK, seed)
    plan = Plan([(lora.model, site), lora.model.output], given=[(lora.model, Site(blocks[0] - 1))])
    steps = max(_LEAST_STEPS, patch.fit.get("steps", 0))  # what was hard to fit is hard to copy
    loss_of = objective.training_loss(patch.fit.get("emphasis", 1.0), torch.zeros(()), steps, levels)

    def loss(step: int) -> Tensor:
        errors = []

        def run(lesson: Lesson) -> Tensor:
            start, _, target, _ = stored[lesson]
            state, hidden = plan.run(lesson.pack, given=[start])
            error = ((state.float() - target.to(state.device).float()).square().sum(1) / size).log1p()
            errors.append((error.mean() + error[lesson.reads.rows].mean()).cpu())
            return hidden[lesson.reads.rows]

        return loss_of(step, run) + _IMITATION_WEIGHT * torch.stack(errors).mean()

    train(lora.model, lora.parameters, loss, steps, _RATE, "Distilling")
    return lora
