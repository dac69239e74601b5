"""Rating a 0-10 probe with an ordinary padded forward pass, as a careful user of a hook library would."""

from typing import Any

import torch
from torch import Tensor

import isri

BATCH = {"cpu": 16, "cuda": 128}


class PaddedProbe:
    """Prompts followed by " 1", sorted by length and padded on the left.

    The last three positions give every answer's probability in one row per item, except that of "10" without a
    space, which is left with "1". Only those positions are unembedded.
    """

    def __init__(self, model: isri.Model, probe: isri.Probe) -> None:
        tokenizer = model.tokenizer
        self.digits = tokenizer.convert_tokens_to_ids(list("0123456789"))
        [self.space] = tokenizer.encode(" ", add_special_tokens=False)
        rows = [[*ids, self.space, self.digits[1]] for ids in model.encode(probe.prompts())]
        order = sorted(range(len(rows)), key=lambda index: len(rows[index]))
        self.signs = torch.tensor([1.0 if probe.rows["condition"][i] == probe.contrast[0] else -1.0 for i in order])
        self.batches: list[dict[str, Any]] = []
        size = BATCH[model.weights.device.type]
        for start in range(0, len(order), size):
            chosen = [torch.tensor(rows[index]) for index in order[start : start + size]]
            ids = torch.nn.utils.rnn.pad_sequence(chosen, True, -1, "left").to(model.weights.device)
            last = torch.arange(ids.shape[1] - 3, ids.shape[1], device=ids.device)  # an index, so the rows are copied
            mask = (ids >= 0).long()
            self.batches.append({"input": ids.clamp(min=0), "attention_mask": mask, "logits_to_keep": last})

    def ratings(self, logits: Tensor) -> Tensor:
        first, second, third = logits.float().softmax(-1).unbind(1)
        digits = first[:, self.digits] + first[:, self.space, None] * second[:, self.digits]
        ten = first[:, self.space] * second[:, self.digits[1]] * third[:, self.digits[0]]
        return ((digits @ torch.arange(10.0, device=digits.device) + 9 * ten) / digits.sum(-1)).cpu()

    def delta(self, ratings: list[Tensor]) -> float:
        """Δ from each batch's ratings."""
        return float(2 * (torch.cat(ratings) * self.signs).mean())
