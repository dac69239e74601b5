"""Extracting vectors and sweeping them beside repeng and steering-vectors, their memory, and steered generation.

The peers' pins conflict with ours, so they run from another environment: `make benchmarks` builds it. They are
timed on every tenth pair and every sixth cell, whose cost does not depend on the others, and scaled up.
"""

import argparse
import json
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from common import INSTRUCT, Targets, apart, in_turns, parser, timed

import isri

PAIRS, SCORED, STRENGTHS, PAIR_STEP, CELL_STEP, NEW_TOKENS = 1000, 16, (-2, -1, 1, 2), 10, 6, 48


def load(args: argparse.Namespace) -> tuple[isri.Model, Any]:
    return isri.Model.load(INSTRUCT, dtype=args.dtype, device=args.device), isri.steering.load_task(args.pairs)


def extract(args: argparse.Namespace, pairs: int) -> tuple[float, list[list[float]]]:
    model, task = load(args)
    isri.steering.caa(model, task.sample(2), layer="all")
    found, seconds = timed(lambda: isri.steering.caa(model, task.sample(pairs), layer="all"))
    return seconds, found.tensor.tolist()


def peers(python: str, work: dict[str, Any]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "work.json").write_text(json.dumps(work))
        subprocess.run([python, Path(__file__).with_name("steering_peers.py"), path], check=True)
        return json.loads(path.read_text())


def generation(model: isri.Model, steering: isri.Steering, targets: Targets) -> None:
    """Every model writes the same number of tokens."""
    endless = replace(model, stop_ids=frozenset())
    for size in (1, 8):
        prompts, models = [f"Tell me about the number {n}." for n in range(size)], (endless, endless.steered(steering))
        works = [lambda _, m=m, p=prompts: m.generate(p, NEW_TOKENS, chat=True) for m in models]
        plain, steered = in_turns(*works, rounds=5)[1].min(1)
        targets.report(f"Steered generation, batch of {size}", steered, "unsteered", plain, 0.95)


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--peers", required=True, help="a Python that has repeng and steering-vectors")
    options.add_argument("--pairs", required=True, help="a CAA file of 1,000 pairs")
    args, targets = options.parse_args(), Targets()
    ((_, _), low), ((seconds, tensor), high) = (apart(extract, args, pairs) for pairs in (PAIRS // 10, PAIRS))
    targets.limit("Memory, ten times the pairs", high / low, 1.2, f"{low / 1e9:.2f} GB and {high / 1e9:.2f} GB")
    model, task = load(args)
    vectors, scored = isri.steering.vector(tensor, range(model.layers)), task.sample(SCORED, 1)
    some, vectors = replace(task, rows=task.rows.iloc[::PAIR_STEP]), vectors.at(range(3, model.layers, 2))
    sweeps = {
        where: timed(
            lambda where=where: isri.steering.sweep(model, vectors.at_positions(where), scored, STRENGTHS).cells
        )
        for where in ("all", "answer")
    }
    cells = sweeps["all"][0].iloc[::CELL_STEP]
    work = {
        "model": INSTRUCT,
        "dtype": model.weights.precision,
        "pairs": list(zip(*map(model.tokenizer.batch_decode, some.contrasts(model)), strict=True)),
        "items": [(request.prompt, [ids[0] for ids in request.answers]) for request in scored.quiz(model).requests],
        "vectors": tensor,
        "cells": list(zip(cells["layer"].tolist(), cells["strength"].tolist(), strict=True)),
    }
    found = peers(args.peers, work)
    ours = {"steering-vectors": isri.steering.caa, "repeng": isri.steering.repe}
    for name, (result, theirs) in found.items():
        kind, peer = name.split("/")
        if kind == "extract":
            own = ours[peer](model, some, layer="all").tensor
            agreement = torch.cosine_similarity(own, torch.tensor(result)).abs().median()
            taken = (
                seconds
                if peer != "repeng"
                else timed(lambda: isri.steering.repe(model, task.sample(PAIRS), layer="all"))[1]
            )
            note = f"Median |cosine| with the peer's vectors: {agreement:.4f}"
            targets.report(f"All layers from {PAIRS} pairs", taken, peer, theirs * PAIRS / some.pairs, 2, note)
        else:
            table, taken = sweeps[kind]
            note = f"Scores differ by at most {np.abs(table['score'].iloc[::CELL_STEP] - result).max():.4f}"
            targets.report(
                f"Sweep, {len(table)} cells, positions {kind}", taken, peer, theirs * len(table) / len(cells), 2, note
            )
    generation(model, vectors.at(15).at_positions("all"), targets)
    targets.exit()


if __name__ == "__main__":
    main()
