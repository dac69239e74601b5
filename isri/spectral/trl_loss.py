"""DPO as trl computes it, forward pass included, on isri's batches."""

import copy
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

import datasets
import torch
from accelerate.utils import send_to_device
from torch import Tensor

from isri.engine.anatomy import structural_copy
from isri.engine.packing import Request
from isri.training.lora import Lora


def trl_loss(lora: Lora, beta: float) -> Callable[[Sequence[Request]], Tensor]:
    """The loss of some pairs. The reference is the same model with the adapter switched off."""
    from trl import DPOConfig, DPOTrainer

    class Trainer(DPOTrainer):
        def _prepare_dataset(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
            return dataset  # the ids are those that the other methods get

        def _send_telemetry(self) -> None:
            pass

    network, device = structural_copy(lora.wrapped, trainable=True), lora.model.weights.device
    plain = {"bf16": False, "max_length": None, "pad_to_multiple_of": None}
    with tempfile.TemporaryDirectory() as unused, torch.random.fork_rng(devices=[]):
        settings = DPOConfig(unused, beta=beta, use_cpu=device.type == "cpu", report_to=[], **plain)
        data, tokenizer = datasets.Dataset.from_list([{"prompt": ""}]), copy.deepcopy(lora.model.tokenizer)
        trainer = Trainer(network, args=settings, train_dataset=data, processing_class=tokenizer)

    def loss(pairs: Sequence[Request]) -> Tensor:
        names = "prompt_ids", "chosen_ids", "rejected_ids"
        rows = [dict(zip(names, map(list, (pair.prompt, *pair.answers)), strict=True)) for pair in pairs]
        return trainer.compute_loss(trainer.model, send_to_device(trainer.data_collator(rows), device))

    return loss
