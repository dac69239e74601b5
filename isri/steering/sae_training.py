"""Training a sparse autoencoder with SAELens, on residuals from the engine."""

import tempfile
from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from isri.engine.artifacts import stamp
from isri.engine.model import Model, check_layer
from isri.engine.shelf import Shelf, Shelved
from isri.engine.sites import Site
from isri.errors import InputError, require
from isri.files import output_folder
from isri.probing.conversations import Conversations
from isri.steering.autoencoders import Autoencoder, chat_texts, for_model, token_states
from isri.steering.inputs import Source, Texts, load_task, read_texts

_CHUNKS_MIXED, _BATCH, _RATE = 32, 256, 1e-3


def _batches(chunks: Sequence[Shelved], seed: int, device: torch.device) -> Iterator[Tensor]:
    rng = np.random.default_rng(seed)
    for _ in count():
        for some in np.array_split(rng.permutation(len(chunks)), -(-len(chunks) // _CHUNKS_MIXED)):
            states = torch.cat([chunks[index].get() for index in some.tolist()]).to(device, torch.float32)
            order = torch.from_numpy(rng.permutation(len(states)))
            yield from states[order].tensor_split(max(1, len(states) // _BATCH))


def train_sae(
    model: Model,
    texts: Texts | None = None,
    *,
    layer: int,
    out: str | Path | None = None,
    pairs: Source | None = None,
    features: int | None = None,
    active: int = 32,
    l1: float | None = None,
    steps: int = 2000,
    seed: int = 0,
) -> Autoencoder:
    """Train on every token of some texts, the built-in conversations and a task's `pairs`, and save it in `out`.

    It keeps the `active` largest of `features` (by default 8 times the width) or, given `l1`, is a ReLU autoencoder
    with that penalty. Its figures come from a tenth of the texts that it did not see.
    """
    require("sae_lens", "sae")
    from sae_lens import SAE, StandardTrainingSAE, StandardTrainingSAEConfig, TopKTrainingSAE, TopKTrainingSAEConfig
    from sae_lens.config import SAETrainerConfig
    from sae_lens.training.sae_trainer import SAETrainer

    check_layer(layer, model.layers)
    features = 8 * model.width if features is None else features
    if not 1 <= active <= features or steps < 1:
        raise InputError(f"An autoencoder needs a step or more, and from 1 to {features} active features.")
    folder, task = out and output_folder(out, empty=True), None if pairs is None else load_task(pairs).for_fitting()
    rows = chat_texts(model, Conversations.built_in().fitting(seed))
    rows += model.encode([] if texts is None else read_texts(texts))
    rows += [ids for side in task.contrasts(model) for ids in side] if task else []
    rows = [rows[index] for index in np.random.default_rng(seed).permutation(len(rows))]
    shelf, cut = Shelf(), min(len(rows) // 10, 256)
    chunks = [shelf.put(states) for states in token_states(model, rows[cut:], layer)]
    shape = {"d_in": model.width, "d_sae": features, "normalize_activations": "expected_average_only_in"}
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.default_generator.manual_seed(seed)
        if l1 is None:
            sae = TopKTrainingSAE(TopKTrainingSAEConfig(**shape, k=active))
        else:
            sae = StandardTrainingSAE(
                StandardTrainingSAEConfig(**shape, l1_coefficient=l1, l1_warm_up_steps=steps // 10)
            )
        first = chunks[0].get().float()
        sae.b_dec.data = first.mean(0) * model.width**0.5 / first.norm(dim=1).mean()  # in the trainer's scale
        sae.cfg.metadata.hook_name, sae.cfg.metadata.model_name = str(Site(layer)), model.weights.shown
        sae.cfg.metadata.isri = {"model": stamp(model.weights), "seen": sorted(task.digests()) if task else []}
        rates = {"lr": _RATE, "lr_end": _RATE / 10, "lr_decay_steps": steps // 5, "dead_feature_window": 200}
        settings = SAETrainerConfig(
            steps * _BATCH, _BATCH, device=str(model.weights.device), n_batches_for_norm_estimate=16, **rates
        )
        trained = SAETrainer(settings, sae, _batches(chunks, seed, model.weights.device)).fit()
    with tempfile.TemporaryDirectory() as scratch:
        trained.save_inference_model(folder or scratch)
        return for_model(model, SAE.load_from_disk(folder or scratch), list(token_states(model, rows[:cut], layer)))
