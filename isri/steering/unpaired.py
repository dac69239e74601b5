"""Steering towards a dialect or a house style, from two corpora that need not be pairs."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import regex
import torch
from torch import Tensor

from isri.engine.generation import Decoding
from isri.engine.mixing import Mixture
from isri.engine.model import Model
from isri.engine.packing import Request
from isri.errors import InputError
from isri.probing import statistics
from isri.probing.conversations import chat_kl
from isri.probing.statistics import Estimate, Floats
from isri.report import steering_plots
from isri.report.charts import Chart
from isri.report.result import Plotted, plain
from isri.steering.edits import unit
from isri.steering.fluency import BROKEN, MOST_LOOPING, Reader, looping
from isri.steering.inputs import Texts, read_texts
from isri.steering.interventions import RANDOM_CONTROLS, Steering, Where, vector
from isri.steering.states import States, mean_difference, typical_norms
from isri.steering.tuning import Layers, at_depths, checked_layers

Embed = Callable[[list[str]], Any]  # texts to [text, dimension]
RATIOS = (0.1, 0.25, 0.5, 1.0)
_LIMITS = {"garbling": 0.05, "looping": MOST_LOOPING, "reversion": 0.2, "drift": 0.3}
_LEAST_TEXTS, _PROMPTS, _SAMPLE = 8, 16, 32


def _vectors(model: Model, target: Sequence[str], standard: Sequence[str], layers: list[int]) -> Steering:
    """Tokens are averaged within each text, and then texts. A first token stands for BOS, and is left out."""
    found = vector(
        mean_difference(model, model.encode(target), model.encode(standard), layers, 1), layers, positions="all"
    )
    return replace(found, method="corpora").for_model(model)


def corpora(
    model: Model,
    target: Texts,
    standard: Texts,
    *,
    layer: Layers | None = None,
    positions: Where = "all",
    **options: Any,
) -> Steering:
    """The target corpus' mean residual minus the standard one's, at one layer or several at once.

    Without a `layer`, `sweep_corpora` chooses the layers and the strength, and takes the `options`.
    """
    if layer is None:
        found = sweep_corpora(model, target, standard, positions=positions, **options)
        if found.steering is None:
            raise InputError(f"{found.headline()} `sweep_corpora` shows every cell and its text.")
        return found.steering
    if options:
        raise InputError(f"{', '.join(options)} belongs to the sweep, which runs only without a layer.")
    return _vectors(model, read_texts(target), read_texts(standard), checked_layers(model, layer)).at_positions(
        positions
    )


@dataclass(frozen=True, eq=False, repr=False)
class CorpusSweep(Plotted):
    cells: pd.DataFrame  # on half of the prompts; the first row is the unsteered model
    accuracy: float  # of the n-gram classifier, on texts that it did not see
    chosen: Steering | None = None  # the unflagged cell that is most in the target's style
    held_out: dict[str, Estimate] = field(default_factory=dict)  # its figures on the other prompts
    flags: str = ""  # and its flags there
    samples: pd.DataFrame = field(default_factory=pd.DataFrame)  # prompt, unsteered, steered

    @property
    def steering(self) -> Steering | None:
        """The chosen cell, if the other prompts bear it out, also against random directions."""
        sound = self.chosen and not self.flags and all(self.held_out[n].low > 0 for n in ("change", "beyond_random"))
        return self.chosen if sound else None

    def headline(self) -> str:
        reader = f"The style classifier is right on {self.accuracy:.0%} of unseen texts."
        if self.chosen is None:
            return f"No layer and strength moved the text towards the target without a flag. {reader}"
        found = self.held_out
        return (
            f"{self.chosen.headline()}: {'' if self.steering else 'not '}confirmed. "
            f"On held-out prompts, P(target style) goes from {found['before']:.2f} to "
            f"{found['after']:.2f}: a change of {found['change']}, against {found['random']} for random directions, "
            f"at a KL of {found['kl']:.3g} on chat text. Flags there: {self.flags or 'none'}. {reader}"
        )

    def table(self) -> pd.DataFrame:
        return self.cells

    def _shown(self) -> list[pd.DataFrame]:
        return [self.cells, self.samples]

    def to_dict(self) -> dict[str, Any]:
        return plain(vars(self) | {"confirmed": self.steering is not None, "summary": self.headline()})

    def chart(self) -> Chart:
        """P(target style) by layers and strength, with each cell's flags."""
        unsteered, *cells = self.to_dict()["cells"]
        return steering_plots.grid(cells, "layers", "ratio", "style", "P(target style)", unsteered["style"])


@dataclass(frozen=True)
class _Writer:
    """Has many steered models answer some prompts in one batch, and reads what they write."""

    model: Model
    reader: Reader
    embed: Embed
    decoding: Decoding
    chat: bool

    def texts(self, steerings: Sequence[Steering], prompts: Sequence[str]) -> list[list[str]]:
        """The unsteered model's answers, and then those under each steering."""
        mixture = Mixture.of([self.model, *map(self.model.steered, steerings)])
        encoded = self.model.encode(prompts, chat=self.chat)
        rows = [mixture.request(Request(ids), variant) for variant in range(len(steerings) + 1) for ids in encoded]
        # The token limit may fall within a character.
        written = [
            text.removesuffix(BROKEN)
            for text in mixture.model.complete(rows, replace(self.decoding, period=len(prompts)), "Writing")
        ]
        return [written[start : start + len(prompts)] for start in range(0, len(written), len(prompts))]

    def figures(self, prompts: Sequence[str], written: Sequence[list[str]]) -> pd.DataFrame:
        texts = [*prompts, *(text if text.strip() else "." for answers in written for text in answers)]
        asked, *answered = torch.as_tensor(self.embed(texts)).float().split(len(prompts))
        related = np.array([float(torch.cosine_similarity(asked, answers).mean()) for answers in answered])
        table = pd.DataFrame(
            {
                "style": self.reader.probability(answers).mean(),
                "garbling": np.mean([self.reader.garbling(text) for text in answers]),
                "looping": np.mean([looping(text) for text in answers]),
                "reversion": self.reader.reversion(answers).mean(),
            }
            for answers in written
        ).assign(drift=1 - related / related[0] if related[0] > 0 else np.nan)
        over = table[list(_LIMITS)] > pd.Series(_LIMITS)
        return table.assign(flags=[", ".join(over.columns[row]) for row in over.to_numpy()])


def _own_embedding(model: Model, target: Sequence[str], standard: Sequence[str]) -> Embed:
    """The model's mean residual at half depth, centred, and without the direction of the style itself."""
    [layer] = at_depths(model, [0.5])

    def pooled(texts: Sequence[str]) -> Tensor:
        return States(model, model.encode(texts), [layer], 1)[layer]

    first, second = (pooled(texts[:_SAMPLE]).mean(0) for texts in (target, standard))
    style = unit(first - second)

    def embed(texts: list[str]) -> Tensor:
        centred = pooled(texts) - (first + second) / 2
        return centred - torch.outer(centred @ style, style)

    return embed


def _halves(texts: Sequence[str], what: str, least: int, seed: int) -> tuple[list[str], list[str]]:
    distinct = sorted(set(texts))
    if len(distinct) < least:
        raise InputError(f"A sweep needs {least} different {what} or more, not {len(distinct)}.")
    shuffled = [distinct[index] for index in np.random.default_rng(seed).permutation(len(distinct))]
    return shuffled[::2], shuffled[1::2]


def _opening(text: str) -> str:
    """The first half of a text, up to eight words; in a script without spaces, the first half of its characters."""
    pieces = regex.findall(r"\s*\S+", text) if " " in text else regex.findall(r"\X", text)[:48]
    return "".join(pieces[: max(1, min(len(pieces) // 2, 8 if " " in text else 24))])


def _confirmed(found: CorpusSweep, writer: _Writer, steering: Steering, prompts: list[str], seed: int) -> CorpusSweep:
    model, randoms = writer.model, [steering.random(seed + number) for number in range(RANDOM_CONTROLS)]
    written = writer.texts([steering, *randoms], prompts)
    before, after, *random = map(writer.reader.probability, written)
    values: dict[str, Floats] = {"before": before, "after": after, "change": after - before}
    values |= {"random": np.mean(random, 0) - before, "beyond_random": after - np.mean(random, 0)}
    values["kl"] = chat_kl(model, [model.steered(steering)], seed)[0]
    return replace(
        found,
        chosen=steering,
        held_out={name: statistics.mean(each) for name, each in values.items()},
        flags=writer.figures(prompts, written[:2])["flags"][1],
        samples=pd.DataFrame({"prompt": prompts, "unsteered": written[0], "steered": written[1]}),
    )


def sweep_corpora(
    model: Model,
    target: Texts,
    standard: Texts,
    *,
    prompts: Texts | None = None,
    layers: Iterable[Layers] | None = None,
    ratios: Sequence[float] = RATIOS,
    positions: Where = "all",
    chat: bool | None = None,
    max_new_tokens: int = 64,
    temperature: float = 0.7,
    embed: Embed | None = None,
    seed: int = 0,
) -> CorpusSweep:
    """Write under each set of `layers` and each strength, and choose the most target-like text that raises no flag.

    At each of its layers a vector's norm is `ratio` times the mean residual's. The `prompts` are by default openings
    of standard texts, to be continued. `embed` gives the embeddings that drift is measured by.
    """
    (aimed, known), (usual, other) = (
        _halves(read_texts(t), "texts in each corpus", _LEAST_TEXTS, seed) for t in (target, standard)
    )
    asked = [_opening(text) for text in other[: 2 * _PROMPTS]] if prompts is None else read_texts(prompts)
    choosing, reporting = _halves(asked, "prompts", 2, seed)
    default = [*at_depths(model, (0.25, 0.5, 0.75)), at_depths(model, (0.75, 0.82, 0.88))]
    sets = list(dict.fromkeys(tuple(checked_layers(model, each)) for each in (default if layers is None else layers)))  # type: ignore[arg-type]
    if not sets or not len(ratios):
        raise InputError("A sweep needs at least one layer and one ratio.")
    used, reader = sorted({layer for each in sets for layer in each}), Reader(known, other, asked)
    raw, norms = _vectors(model, aimed, usual, used), typical_norms(model, model.encode(usual[:_SAMPLE]), used)
    sized = [replace(part, vector=unit(part.vector) * norms[part.site.layer]) for part in raw.parts]
    grid, whole = list(product(sets, ratios)), replace(raw, parts=tuple(sized)).at_positions(positions)
    steerings = [(whole.at(each) * ratio).noting(seed=seed) for each, ratio in grid]
    chat = prompts is not None and bool(model.tokenizer.chat_template) if chat is None else chat
    decoding = Decoding(max_new_tokens, temperature, seed)
    writer = _Writer(model, reader, embed or _own_embedding(model, aimed, usual), decoding, chat)
    labels = pd.DataFrame(
        [("none", 0.0), *((", ".join(map(str, each)), r) for each, r in grid)], columns=["layers", "ratio"]
    )
    written = writer.texts(steerings, choosing)
    cells = labels.join(writer.figures(choosing, written))
    better = cells["style"][(cells["flags"] == "") & (cells["style"] > cells["style"][0])]
    found = CorpusSweep(cells, reader.accuracy(aimed, usual))
    if len(better):
        return _confirmed(found, writer, steerings[better.idxmax() - 1], reporting, seed)
    nearest = written[cells["style"][1:].idxmax()]  # flagged, and shown so that one can see how it fails
    return replace(found, samples=pd.DataFrame({"prompt": choosing, "unsteered": written[0], "steered": nearest}))
