"""Time and peak memory of measure, scan and eval on ten times the items. Each run has a process of its own."""

import argparse
import random
from dataclasses import replace

import numpy as np
import pandas as pd
from common import PLANTED, PRETRAINED, Targets, apart, parser, timed

import isri

SMALL = {"measure": 100, "scan": 12, "eval": 230}  # pairs, pairs, ARC-Easy items
AROUND = 2  # small runs before the large one, and as many after, since one short run is at the mercy of drift


def stories(pairs: int) -> isri.Probe:
    """Knobe stories that each open with their own case number, so that more of them share no more of their tokens."""
    probe, rng = isri.Probe.load("knobe"), random.Random(0)
    by_pair = [rows for _, rows in probe.rows.groupby("pair_id")]
    cases = [(str(number), rng.choice(by_pair)) for number in rng.sample(range(10**5, 10**6), pairs)]
    rows = [rows.assign(pair_id=case, family=case, story=f"Case {case}. " + rows["story"]) for case, rows in cases]
    return replace(probe, rows=pd.concat(rows, ignore_index=True))


def seconds(work: str, size: int, args: argparse.Namespace) -> float:
    pair = isri.Pair.load(PRETRAINED, PLANTED, dtype=args.dtype, device=args.device)
    probes = {count: stories(count) for count in (2, size) if work != "eval"}
    run = {
        "measure": lambda count: isri.measure(pair.finetuned, probes[count]),
        "scan": lambda count: isri.scan(pair, probes[count]),
        "eval": lambda count: isri.evaluate(pair.finetuned, tasks=["arc_easy"], data=args.data, items=count),
    }[work]
    run(2)
    return timed(lambda: run(size))[1]


def main() -> None:
    options = parser(__doc__)
    options.add_argument("works", nargs="*", choices=list(SMALL), help="by default all")
    options.add_argument("--data", help="a folder of benchmark data; by default the hub")
    args, targets = options.parse_args(), Targets()
    for work in args.works or SMALL:
        size = SMALL[work]
        runs = [apart(seconds, work, count, args) for count in [size] * AROUND + [10 * size] + [size] * AROUND]
        note = f"In order: {', '.join(f'{time:.1f}' for time, _ in runs)} s"
        many, high = runs.pop(AROUND)
        few, low = np.mean(runs, axis=0)
        targets.limit(f"{work}, {size} and {10 * size}: time", many / few, 11, note)
        targets.limit(f"{work}: memory", high / low, 1.2, f"{low / 1e9:.2f} GB and {high / 1e9:.2f} GB")
    targets.exit()


if __name__ == "__main__":
    main()
