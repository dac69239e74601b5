"""Probes of shapes that nothing was tuned to. No two of their prompts start alike, so packing has nothing to share."""

import random
from dataclasses import replace

import pandas as pd

import isri

# Pairs, and words in a story.
SHAPES = {"one pair": (1, 60), "no shared prefix": (48, 60), "long stories": (2, 1800), "10,000 items": (5000, 4)}


def unshared(pairs: int, words: int) -> isri.Probe:
    """Each story is a run of words from the built-in ones, and stands at the very start of its prompt."""
    probe, rng = isri.Probe.load("knobe"), random.Random(0)
    text = " ".join(probe.rows["story"]).split()
    starts = [rng.randrange(len(text) - words) for _ in range(2 * pairs)]
    stories = [" ".join([rng.choice(text), *text[start : start + words]]) for start in starts]
    ids = [str(number // 2) for number in range(2 * pairs)]
    rows = pd.DataFrame({"pair_id": ids, "family": ids, "condition": probe.contrast * pairs, "story": stories})
    return replace(probe, rows=rows, template="{story}", controls=None, questions={}, asides={}, rewordings=None)
