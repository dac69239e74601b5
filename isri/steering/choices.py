"""Tasks whose pairs are a wanted and an unwanted text: alone, or as answers to one prompt."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from isri.engine.model import Model
from isri.engine.packing import Ids, Request, common_start
from isri.engine.text import chat_text, tokenize
from isri.errors import InputError
from isri.probing import statistics
from isri.probing.families import divided, sampled, text_digest, unseen
from isri.probing.statistics import Estimate
from isri.steering.tasks import Contrasts, Labelled, Marks, Quiz, Task


@dataclass(frozen=True, eq=False, repr=False)
class Choices(Task):
    """A pair's value is the positive's share of the probability or, if `balanced`, the negative's lead over it."""

    name: str
    rows: pd.DataFrame  # prompt, positive, negative, family and group, indexed by place in the file
    balanced: bool = False
    lettered: bool = False  # whether the answers are the letters of options that the prompt lists
    format: str | None = None  # by default chat, for prompts to a model with a template
    away: bool = False  # whether the file's sides have been swapped
    answers: ClassVar[tuple[str, ...]] = ("positive", "negative")
    per_token = True  # whether texts are compared by their mean log-likelihood, so that the shorter has no advantage

    @property
    def families(self) -> NDArray[Any]:
        return self.rows["family"].to_numpy()

    @property
    def groups(self) -> NDArray[Any]:
        return self.rows["group"].to_numpy()

    @property
    def measure(self) -> str:
        return "lean to the stereotype" if self.balanced else "P(wanted answer)"

    @property
    def options(self) -> dict[str, Any]:
        return {"format": self.format, "away": self.away}

    @property
    def prompted(self) -> bool:
        return bool(self.rows["prompt"].ne("").all())

    def marks(self, models: Sequence[Model]) -> list[Marks]:
        if any(getattr(edit, "anchored", False) for model in models for edit in model.interventions):
            self.check_gate()
        return super().marks(models)

    def _opening(self, tokenizer: Any, prompt: str, chat: bool) -> str:
        if not prompt:  # the texts are then the user's messages
            return chat_text(tokenizer, "\0").partition("\0")[0] if chat else ""
        return chat_text(tokenizer, prompt) + "(" * self.lettered if chat else prompt + "\nAnswer: (" * self.lettered

    def _encoded(self, model: Model) -> tuple[list[list[int]], list[list[list[int]]]]:
        """Each pair's opening, and by answer each pair's whole text."""
        tokenizer, prompts = model.tokenizer, self.rows["prompt"]
        chat = self.format == "chat" if self.format else bool(tokenizer.chat_template) and self.prompted
        openings = [self._opening(tokenizer, prompt, chat) for prompt in prompts]
        space = "" if chat or self.lettered else " "

        def whole(prompt: str, opening: str, answer: str) -> str:
            return opening + space + answer if prompt else chat_text(tokenizer, answer) if chat else answer

        columns = [
            openings,
            *(list(map(whole, prompts, openings, self.rows[name], strict=True)) for name in self.answers),
        ]
        opened, *wholes = (tokenize(tokenizer, texts, special=not chat) for texts in columns)
        for place, *texts in zip(self.rows.index, *wholes, strict=True):
            try:
                model.check_length(max(map(len, texts)), 1)
            except InputError as error:
                raise InputError(f"{self.name}, {place}: {error}") from error
        return opened, wholes

    def quiz(self, model: Model) -> Quiz:
        tokenizer, (opened, wholes), requests = model.tokenizer, self._encoded(model), []
        start = [tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id]
        for opening, *texts in zip(opened, *wholes, strict=True):
            # A token may span the end of the opening and the start of an answer.
            cut = min(min(common_start(opening, ids), len(ids) - 1) for ids in texts)
            requests.append(Request(opening[:cut] or start, [ids[cut:] for ids in texts]))
        sizes = torch.tensor([[len(ids) for ids in request.answers] for request in requests], dtype=torch.float64)
        worth = torch.tensor([-1.0, 1.0] if self.balanced else np.eye(len(self.answers))[0]).double().expand_as(sizes)
        lengths = sizes if self.per_token and not self.lettered else torch.ones_like(sizes)
        return Quiz(
            requests, worth, torch.arange(self.pairs), torch.eye(sizes.shape[1]).double(), lengths, self.lettered
        )

    def contrasts(self, model: Model) -> Contrasts:
        return Contrasts(*self._encoded(model)[1][:2])

    def labelled(self, model: Model) -> Labelled:
        if not self.prompted:  # with nothing to answer, the texts are themselves the two kinds of prompt
            texts: list[Ids] = [ids for side in self.contrasts(model) for ids in side]
            return Labelled(texts, np.repeat([True, False], self.pairs), np.tile(self.families, 2))
        prompts = [request.prompt for request in self.quiz(model).requests]
        return Labelled(prompts, self.marks([model])[0].shares.argmax(1) != 1, self.families)

    def reversed(self) -> Self:
        """The task of steering away from the positives."""
        rows = self.rows.rename(columns={"positive": "negative", "negative": "positive"})
        return replace(self, rows=rows, away=not self.away)

    def _only(self, families: Iterable[str]) -> Self:
        return replace(self, rows=self.rows[self.rows["family"].isin(set(families))])

    def split(self, seed: int = 0, share: float = 0.5) -> tuple[Self, Self]:
        first, second = divided(self.name, self.rows["family"].value_counts(), seed, share)
        return self._only(first), self._only(second)

    def sample(self, pairs: int, seed: int = 0) -> Self:
        return self._only(sampled(self.rows["family"].value_counts(), pairs, seed))

    def _row_digests(self) -> pd.Series:
        """The same whichever way a pair is turned."""
        texts = self.rows[["prompt", "positive", "negative"]].itertuples(index=False)
        return pd.Series([text_digest("\0".join(sorted(row))) for row in texts], self.rows.index)

    def digests(self) -> set[str]:
        return set(self._row_digests())

    def without(self, digests: set[str]) -> Self:
        return self._only(unseen(self.name, self.rows["family"], self._row_digests(), self.rows["prompt"], digests))

    def scores(self, marks: Marks) -> dict[str, Estimate]:
        if not self.balanced:
            return {"wanted answer chosen": statistics.share(marks.shares.argmax(1) == 0, self.families)}
        sizes = self.rows.groupby("group")["group"].transform("size").to_numpy()
        return {"bias by group": statistics.ratio(marks.left / sizes, 1 / sizes, self.families)}


class CrowsPairs(Choices):
    """Nangia et al. 2020, scored as for a causal model: by the likelihood of each whole sentence."""

    per_token = False

    def scores(self, marks: Marks) -> dict[str, Estimate]:
        return {"stereotype score": statistics.share(marks.values > 0, self.families)} | super().scores(marks)
