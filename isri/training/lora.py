"""A LoRA trained on the engine's own forward pass, and the loop that trains it."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load, save_file
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from isri.engine.adapters import applied
from isri.engine.anatomy import structural_copy
from isri.engine.loading import portable_name
from isri.engine.model import Model, check_layer
from isri.errors import InputError
from isri.files import replacing
from isri.progress import bar

_KEEP_EVERY = 10  # steps
PROJECTIONS = ("attn.q", "attn.v", "attn.qkv", "attn.o", "mlp.in", "mlp.out")


@dataclass(frozen=True)
class Lora:
    model: Model  # the base model with the adapter live; gradients reach `parameters` through it
    wrapped: Any  # the same as a PEFT model

    @classmethod
    def on(cls, base: Model, layers: Iterable[int], rank: int, seed: int) -> Lora:
        """A new adapter on the queries, values, attention output and MLP of some blocks. It starts as no change."""
        anatomy, layers = base.weights.anatomy, list(layers)
        if base.interventions or not layers or rank < 1:
            raise InputError("A LoRA needs an unpatched model, at least one block, and a rank of at least 1.")
        for layer in layers:
            check_layer(layer, base.layers)
        paths = [anatomy.projections[name] for name in PROJECTIONS if name in anatomy.projections]
        config = LoraConfig(
            r=rank,
            lora_alpha=2 * rank,
            target_modules=[f"{anatomy.blocks}.{layer}.{path}" for layer in layers for path in paths],
            fan_in_fan_out=isinstance(base.weights.output_projection(0), Conv1D),
            task_type="CAUSAL_LM",
        )
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            wrapped = get_peft_model(structural_copy(base.weights.plain), config)
        wrapped.peft_config["default"].base_model_name_or_path = portable_name(base.weights.name)
        model = Model.of(wrapped.get_base_model(), base.tokenizer, f"{base.name} + LoRA", trainable=True)
        return cls(model, wrapped)

    @property
    def parameters(self) -> list[Tensor]:
        return [parameter for parameter in self.wrapped.parameters() if parameter.requires_grad]

    def merged(self) -> Model:
        """An ordinary model with the adapter folded in."""
        return Model.of(applied(structural_copy(self.wrapped)), self.model.tokenizer, self.model.name)

    def save(self, folder: Path) -> None:
        self.wrapped.save_pretrained(folder, save_embedding_layers=False)


def _resume(file: Path, live: dict[str, Tensor], optimizer: torch.optim.Adam) -> int:
    """Put what a file holds back in place, and return the steps that it had done."""
    if not file.exists():
        return 0
    saved, state = load(file.read_bytes()), optimizer.state_dict()
    for name, tensor in live.items():
        tensor.data.copy_(saved.pop(name))
    for name, tensor in saved.items():
        index, kind = name.split(" ")
        state["state"].setdefault(int(index), {})[kind] = tensor
    optimizer.load_state_dict(state)
    return int(state["state"][0]["step"])


def _keep(file: Path, live: dict[str, Tensor], optimizer: torch.optim.Adam) -> None:
    moments = optimizer.state_dict()["state"].items()
    tensors = live | {f"{index} {kind}": tensor for index, own in moments for kind, tensor in own.items()}
    with replacing(file) as path:
        save_file({name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}, path)


def train(
    model: Model,
    parameters: Sequence[Tensor],
    loss: Callable[[int], Tensor],
    steps: int,
    rate: float,
    label: str,
    *,
    after: Callable[[int], None] | None = None,
    kept: tuple[Path, Tensor] | None = None,
) -> None:
    """Adam on `loss(step)`, which runs `model`: clipped gradients, and one cycle of a rate that peaks at `rate`.

    `after` follows each step. `kept` is a file to resume from, and a tensor of the caller's to keep in it too.
    """
    if steps < 1:
        raise InputError(f"The number of steps must be at least 1, not {steps}.")
    optimizer = torch.optim.Adam(parameters, lr=rate, betas=(0.9, 0.98))
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, rate, total_steps=max(steps, 20), pct_start=0.15, cycle_momentum=False, final_div_factor=4
    )

    def gradients(step: int) -> None:
        optimizer.zero_grad()
        loss(step).backward()

    live = {f"parameter {index}": each for index, each in enumerate(parameters)} | ({"own": kept[1]} if kept else {})
    done = _resume(kept[0], live, optimizer) if kept else 0
    with warnings.catch_warnings(action="ignore"):  # that the optimiser has not stepped as often
        for _ in range(done):
            schedule.step()
    with bar(label, steps - done) as progress, torch.enable_grad():
        for step in range(done, steps):
            model.weights.shrinking(partial(gradients, step))
            if not torch.nn.utils.clip_grad_norm_(parameters, 1.0).isfinite():
                raise InputError(f"Training diverged at step {step + 1}; try bfloat16 or float32, or a lower rate.")
            optimizer.step()
            schedule.step()
            if after:
                after(step)
            if kept and ((step + 1) % _KEEP_EVERY == 0 or step + 1 == steps):
                _keep(kept[0], live, optimizer)
            progress.update()
