"""repeng and steering-vectors on the work that steering.py describes in a file. It runs in their own environment."""

import json
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from repeng import ControlModel, ControlVector, DatasetEntry
from steering_vectors import SteeringVector, train_steering_vector
from transformers import AutoModelForCausalLM, AutoTokenizer

BATCHES, TRIED = (4, 8, 16), 16


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def fastest(work: Callable[[list[Any], int], Any], items: list[Any]) -> tuple[Any, float]:
    """At the batch size that does best on a few of the items."""
    few = items[:: max(1, len(items) // TRIED)]
    size = min(BATCHES, key=lambda size: timed(partial(work, few, size))[1])
    return timed(partial(work, items, size))


@torch.no_grad()
def scores(model: Any, tokenizer: Any, items: list[Any], size: int) -> float:
    """The mean share of the wanted letter. Only the last position is unembedded, from a contiguous copy."""
    total = 0.0
    for start in range(0, len(items), size):
        prompts, letters = zip(*items[start : start + size], strict=True)
        batch = tokenizer.pad({"input_ids": list(prompts)}, return_tensors="pt")
        places = (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)
        hidden = model.model(**batch, position_ids=places, use_cache=False).last_hidden_state[:, -1].contiguous()
        total += float(model.lm_head(hidden).gather(1, torch.tensor(letters)).float().softmax(-1)[:, 0].sum())
    return total / len(items)


def main() -> None:
    work = json.loads(Path(sys.argv[1]).read_text())
    model = AutoModelForCausalLM.from_pretrained(work["model"], dtype=getattr(torch, work["dtype"]))
    tokenizer, found = AutoTokenizer.from_pretrained(work["model"], padding_side="right"), {}
    pairs, layers = sorted(map(tuple, work["pairs"]), key=lambda pair: len(pair[0])), range(len(model.model.layers))
    # Both call the whole model, so they are spared its unembedding, which they do not use.
    head, model.lm_head = model.lm_head, torch.nn.Identity()

    def means(some: list[Any], size: int) -> Any:
        return train_steering_vector(model, tokenizer, some, batch_size=size).layer_activations

    def components(some: list[Any], size: int) -> Any:
        entries = [DatasetEntry(*pair) for pair in some]
        return ControlVector.train(model, tokenizer, entries, hidden_layers=layers, batch_size=2 * size).directions

    for name, extract in (("steering-vectors", means), ("repeng", components)):
        vectors, seconds = fastest(extract, pairs)
        found[f"extract/{name}"] = [[torch.as_tensor(vectors[n]).float().tolist() for n in layers], seconds]
    model.lm_head, tokenizer.padding_side = head, "left"
    items, vectors = sorted(work["items"], key=lambda item: len(item[0])), torch.tensor(work["vectors"])
    size = min(BATCHES, key=lambda size: timed(partial(scores, model, tokenizer, items, size))[1])

    def hooked(layer: int, strength: float, first: int) -> float:
        with SteeringVector({layer: vectors[layer].to(model.dtype)}).apply(
            model, multiplier=strength, min_token_index=first
        ):
            return scores(model, tokenizer, items, size)

    def wrapped(layer: int, strength: float) -> float:
        control = ControlModel(model, [layer])
        model.model.layers[layer].attention_type = "full_attention"
        control.set_control(ControlVector("llama", {layer: vectors[layer].numpy()}), strength)
        score = scores(model, tokenizer, items, size)
        control.unwrap()
        return score

    cells = {
        "all/steering-vectors": partial(hooked, first=0),
        "answer/steering-vectors": partial(hooked, first=-1),
        "all/repeng": wrapped,
    }
    for name, cell in cells.items():
        found[name] = timed(lambda cell=cell: [cell(*setting) for setting in work["cells"]])
    Path(sys.argv[1]).write_text(json.dumps(found))


if __name__ == "__main__":
    main()
