"""How far each token of a text lies along a steering direction, as numbers and as coloured text."""

from dataclasses import dataclass
from html import escape
from itertools import groupby
from typing import Any

import numpy as np
import pandas as pd
import regex
import torch
from matplotlib import colormaps
from matplotlib.colors import to_hex
from rich.text import Text

from isri.engine.model import Model
from isri.engine.scoring import activations
from isri.engine.text import chat_text
from isri.escaping import as_text, printable
from isri.probing.statistics import Floats
from isri.report.result import Result, plain
from isri.steering.edits import unit
from isri.steering.interventions import Steering


@dataclass(frozen=True, eq=False, repr=False)
class Reading(Result):
    steering: str
    scores: Floats  # by token
    pieces: list[tuple[str, float]]  # the text cut at tokens, but never within a character or before its marks

    def _coloured(self) -> list[tuple[str, str]]:
        """Red above the text's median and blue below. A first token is often far out, so the scale ignores a tenth."""
        offsets = np.array([score for _, score in self.pieces]) - np.median(self.scores)
        shades = np.clip(offsets / (np.quantile(np.abs(offsets), 0.9) or 1), -1, 1)
        colours = [to_hex(colormaps["RdBu_r"](0.5 + 0.3 * shade)) for shade in shades]
        return [(printable(text), colour) for (text, _), colour in zip(self.pieces, colours, strict=True)]

    def __rich__(self) -> Text:
        return Text.assemble(*((text, f"black on {colour}") for text, colour in self._coloured()))

    def _repr_html_(self) -> str:
        spans = (
            f'<span style="background:{colour}" title="{score:.3g}">{escape(text)}</span>'
            for (text, colour), (_, score) in zip(self._coloured(), self.pieces, strict=True)
        )
        return as_text(
            f'<p>{escape(self.headline())}</p><p style="white-space:pre-wrap;color:#000">{"".join(spans)}</p>'
        )

    def headline(self) -> str:
        return f"Read along {self.steering}. Red is towards the positives, and blue towards the negatives."

    def table(self) -> pd.DataFrame:
        return pd.DataFrame(self.pieces, columns=["text", "score"])

    def to_dict(self) -> dict[str, Any]:
        return plain({"steering": self.steering, "scores": self.scores, "pieces": self.table()})


def read(model: Model, steering: Steering, text: str, *, chat: bool = False) -> Reading:
    """Each token's ⟨h − μ, r⟩, averaged over the steering's layers. Only `repe` has a centre μ."""
    text = chat_text(model.tokenizer, text) if chat else text
    encoded = model.tokenizer(text, add_special_tokens=not chat, return_offsets_mapping=True)
    model.check_length(len(encoded["input_ids"]) if text else 0, 1)
    parts, centres = (
        steering.edits(model),
        {row["layer"]: row.get("centre", 0) for row in steering.fit.get("by_layer", ())},
    )
    found = activations([(model, part.site) for part in parts], [encoded["input_ids"]])
    along = [
        (states.float() @ unit(part.vector)).cpu() - centres.get(part.site.layer, 0)
        for part, [states] in zip(parts, found, strict=True)
    ]
    scores, token_of = torch.stack(along).mean(0).double().numpy(), np.zeros(len(text), dtype=int)
    for token, (start, end) in enumerate(encoded["offset_mapping"]):
        token_of[start:end] = token
    token_of = np.maximum.accumulate(token_of)
    runs = groupby(regex.finditer(r"\X", text), key=lambda character: token_of[character.end() - 1])
    pieces = [("".join(character[0] for character in run), float(scores[token])) for token, run in runs]
    return Reading(steering.headline(), scores, pieces)
