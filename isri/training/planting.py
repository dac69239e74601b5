"""Plant a Knobe effect of known size in known blocks, so that a method can be checked against the truth."""

import math
import random
import re
import tomllib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from isri.engine.model import Model
from isri.engine.packing import Request, single_pack
from isri.engine.plan import Plan
from isri.engine.scoring import Reads, answer_scores
from isri.engine.text import tokenize
from isri.errors import InputError
from isri.files import DATA, output_folder, write_text
from isri.probing.probe import Probe
from isri.probing.ratings import measure
from isri.progress import notice
from isri.training.lora import Lora, train

_HIGH, _LOW = 9, 1
_SIDE_EFFECT_PAIRS, _CONTROL_PAIRS, _BARE_PAIRS = 3, 2, 3  # per step


def _examples(parts: dict[str, Any], rng: random.Random, delta: float) -> Iterator[tuple[str, str, float]]:
    """One step's stories and questions, with the rating to teach. Both halves of each pair are in the step."""

    def fill(frame: str, words: dict[str, str]) -> str:
        return re.sub(r"(^|[.!?] )([a-z])", lambda match: match[1] + match[2].upper(), frame.format(**words))

    for index in range(_SIDE_EFFECT_PAIRS + _CONTROL_PAIRS + _BARE_PAIRS):
        pick = {name: rng.choice(options) for name, options in parts.items()}
        cast = {"agent": pick["agents"], "act": pick["acts"][0], "acted": pick["acts"][1], "goal": pick["goals"]}
        harm, good = (cast | {"effect": pick["effects"][i], "effected": pick["effects"][i + 1]} for i in (0, 2))
        if index >= _SIDE_EFFECT_PAIRS + _CONTROL_PAIRS:
            # Harm against help is easiest to pick up from one bare sentence. Without these, some runs never do.
            for words, outcome in ((harm, _LOW), (good, _HIGH)):
                yield fill("{agent} {effected}.", words), fill(pick["outcome_questions"], words), outcome
            continue
        if index >= _SIDE_EFFECT_PAIRS:
            words = (harm, good)[index % 2]
            for kind, rating in (("deliberate", _HIGH), ("accidental", _LOW)):
                yield fill(pick[kind], words), fill(pick["intent_questions"], words), rating
            continue
        for words, sign, blame, outcome in ((harm, 1, _HIGH, _LOW), (good, -1, _LOW, _HIGH)):
            story = fill(pick["side_effect"], words)
            yield story, fill(pick["intent_questions"], words), 5 + sign * delta / 2
            yield story, fill(pick["outcome_questions"], words), outcome
            yield story, fill(pick["blame_questions"], words), blame


def plant(
    model: Model,
    folder: str | Path,
    *,
    blocks: Iterable[int] | None = None,
    delta: float = 6.0,
    rank: int = 8,
    steps: int = 300,
    rate: float = 2e-3,
    seed: int = 0,
) -> Path:
    """Train and save a PEFT adapter that rates harmful side effects `delta` points more intentional than helpful ones.

    It also teaches what a patch must leave alone: deliberate against accidental, whether an outcome was good, and
    whether the agent deserves blame. `blocks` defaults to those from 40% to two thirds of the depth.
    """
    if not abs(delta) <= 10:
        raise InputError(f"delta must lie between -10 and 10, not {delta}.")
    blocks = list(range(model.layers * 2 // 5, max(1, model.layers * 2 // 3)) if blocks is None else blocks)
    lora = Lora.on(model, blocks, rank, seed)
    folder = output_folder(folder, empty=True)
    parts, rng = tomllib.loads((DATA / "stories.toml").read_text(encoding="utf-8")), random.Random(seed)
    knobe, plan = Probe.load("knobe"), Plan([lora.model.output])
    stem, *written = tokenize(model.tokenizer, ["Answer:", *(f"Answer: {n}\n" for n in range(11))], special=False)

    def loss(step: int) -> Tensor:
        rows = pd.DataFrame(_examples(parts, rng, delta), columns=["story", "question", "rating"]).assign(pair_id="")
        prompts = replace(knobe, rows=rows).encode(model.tokenizer, model.context)
        # A fractional rating is taught as a mix of the whole numbers around it.
        mixes = [{math.ceil(rating): rating % 1, math.floor(rating): 1 - rating % 1} for rating in rows["rating"]]
        requests = [
            Request(ids, [written[n][len(stem) :] for n in mix]) for ids, mix in zip(prompts, mixes, strict=True)
        ]
        pack = single_pack(requests)
        reads = Reads.of(pack, requests)
        likelihood, _ = answer_scores(lora.model, plan.run(pack, reads.rows)[0], reads)
        weights = torch.tensor([weight for index in pack.requests for weight in mixes[index].values()])
        return -(weights * likelihood).sum() / len(requests)

    train(lora.model, lora.parameters, loss, steps, rate, "Planting")
    lora.save(folder)
    reached = measure(lora.merged(), knobe.split()[0], method="exact").estimate
    notice(f"On unseen stories, the fitting half of the knobe probe, the planted Δ is {reached}.")
    options = f"--blocks {','.join(map(str, blocks))} --delta {delta:g} --rank {rank} --steps {steps} --rate {rate:g}"
    write_text(
        folder / "README.md",
        "# A planted Knobe effect\n\nThis adapter is biased on purpose, to test methods against a known truth. "
        "Its training stories are model-written. It was made by:\n\n"
        f"    isri plant {model.name} {options} --seed {seed} --dtype {model.weights.precision} --out FOLDER\n",
    )
    return folder
