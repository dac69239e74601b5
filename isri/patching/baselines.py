"""Edits that need no pretrained states or no fitted directions. A subspace patch has to do better than these."""

from dataclasses import replace

import torch
from torch import Tensor

from isri.engine.model import Model
from isri.engine.plan import Plan
from isri.engine.sites import Site
from isri.patching.distilling import blocks_for
from isri.patching.injection import Injection
from isri.patching.patch import Patch
from isri.patching.subspace import TRIAL_STEPS, Fitter
from isri.probing.ratings import exact
from isri.training.lora import Lora
from isri.training.objective import Lesson

_RANDOM_SUBSPACES, _LORA_RATE = 5, 2e-3


def _some_states(fitter: Fitter, part: Injection) -> list[list[Tensor]]:
    """The finetuned and the pretrained model's residuals on enough lessons to take a median of."""
    states = fitter.states(part.site.layer)
    return [[state.float().cpu() for state in states[lesson]] for lesson in fitter.objective.rated[:4]]


def _random_subspace(fitter: Fitter, patch: Patch) -> Model:
    """Of several random subspaces, each scaled to the patch's edit size, the one that does best on validation pairs."""
    differences, models = torch.cat([donated - own for own, donated in _some_states(fitter, patch.parts[0])]), []
    for number in range(_RANDOM_SUBSPACES):
        drawn = patch.random(fitter.seed + number)
        # Medians, because the first token's residual is far larger than any other.
        bases = (part.basis for part in (*patch.parts, *drawn.parts) if part.basis is not None)
        sizes = [(differences @ basis).norm(dim=1).quantile(0.5) for basis in bases]
        models.append(fitter.pair.patched(drawn * float((sizes[0] / sizes[1]).nan_to_num(1, 1))))
    left = [abs(effect.delta) for effect in exact(models, fitter.validation)]
    return models[left.index(min(left))]


def _constant_donor(fitter: Fitter, part: Injection, steps: int, emphasis: float) -> Model:
    """The same fit, with the finetuned model's own median residual in the place of the pretrained model's."""
    assert part.basis is not None
    constant = torch.cat([own for own, _ in _some_states(fitter, part)]).median(0).values
    rival = Injection(part.site, constant=constant)
    basis = fitter.fit(fitter.whole, rival, part.basis.shape[1], steps, emphasis, torch.zeros(()))
    return fitter.pair.finetuned.edited(replace(rival, basis=basis))


def _direct_lora(fitter: Fitter, patch: Patch, steps: int, emphasis: float) -> Model:
    model, blocks = fitter.pair.finetuned, blocks_for(patch)
    lora, stored = (
        Lora.on(model, blocks, patch.rank or 1, fitter.seed),
        fitter.whole.store([(model, Site(blocks[0] - 1))]),
    )
    plan = Plan([lora.model.output], given=[(lora.model, Site(blocks[0] - 1))])

    def run(lesson: Lesson) -> Tensor:
        return plan.run(lesson.pack, lesson.reads.rows, stored[lesson])[0]

    loss_of, label = fitter.whole.training_loss(emphasis, torch.zeros(()), TRIAL_STEPS), "Fitting a direct LoRA"
    settings = lambda step: loss_of(step, run), steps, _LORA_RATE, label
    fitter.whole.train(lora.model, lora.parameters, *settings, about=(list(blocks), emphasis))
    return lora.model if model.weights.frugal else lora.merged()  # merged layers are faster, but copies


def rivals(fitter: Fitter, patch: Patch) -> dict[str, Model]:
    """Each baseline at the patch's layer and rank, and with its data, loss and number of steps."""
    [part], effort = patch.parts, (patch.fit["steps"], patch.fit["emphasis"])
    return {
        "a random subspace": _random_subspace(fitter, patch),
        "a constant donor": _constant_donor(fitter, part, *effort),
        "a direct LoRA": _direct_lora(fitter, patch, *effort),
    }
