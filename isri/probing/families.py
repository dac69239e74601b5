"""Seeded samples and splits that keep families whole. `sizes` is the number of pairs by family."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
import xxhash

from isri.errors import InputError

LEAST_FAMILIES = 4  # to fit on some and test on others


def _shuffled(sizes: pd.Series, seed: int) -> pd.Series:
    """In an order that does not depend on the order of the file."""
    return sizes.sort_index().iloc[np.random.default_rng(seed).permutation(len(sizes))]


def sampled(sizes: pd.Series, pairs: int, seed: int) -> pd.Index:
    if pairs < 1:
        raise InputError(f"The number of pairs must be at least 1, not {pairs}.")
    sizes = _shuffled(sizes, seed)
    return sizes.index[sizes.cumsum() - sizes < pairs]


def divided(name: str, sizes: pd.Series, seed: int, share: float) -> tuple[pd.Index, pd.Index]:
    families = _shuffled(sizes, seed).index
    if len(families) < 2:
        raise InputError(f"{name} has one pair or family, so there is none to hold out.")
    cut = min(max(1, round(share * len(families))), len(families) - 1)
    return families[:cut], families[cut:]


def text_digest(text: str) -> str:
    return xxhash.xxh3_64_hexdigest(text.encode())


def unseen(name: str, families: pd.Series, rows: pd.Series, prompts: Iterable[str], digests: set[str]) -> set[str]:
    """Given each row's family, digest and prompt, the families of which no row was seen, whole or as a prompt."""
    seen = rows.isin(digests).to_numpy() | [text_digest(prompt) in digests for prompt in prompts]
    if not (rest := set(families) - set(families[seen])):
        raise InputError(f"It was fitted on every pair of {name}, so none is left to judge it on.")
    return rest
