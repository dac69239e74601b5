"""Whether a request lies in a delegated domain: by its keywords, or by what the model's own states say it is about."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
import regex
from numpy.typing import NDArray
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import Normalizer, StandardScaler

from isri.culture.suite import Suite
from isri.engine.model import Model
from isri.engine.text import Prompt, tokenize, turns
from isri.governance.words import Domain
from isri.probing.conversations import Conversations
from isri.probing.statistics import Floats
from isri.steering.states import States
from isri.steering.tuning import at_depths

INSIDE, UNCERTAIN = "inside", "uncertain"
_DEPTH, _WINDOW, _BACKGROUND = 0.25, 64, 320  # of the model; tokens read together; texts
# Out of fold: the share of other texts above where doubt begins, and of the examples below where it ends.
_DOUBTED, _UNSURE = 0.02, 0.1
_SENTENCE = regex.compile(r"(?<=[.!?।])\s+|(?<=[。！？])|\n+")


def _background() -> list[str]:
    """Requests of many kinds, cultural ones among them, so that any mention of a culture is not taken for a domain."""
    chat = [messages[-2]["content"] for messages in Conversations.built_in().items.values()]
    cultural = [row["prompt"] for category in Suite.load().categories.values() for row in category.evaluation]
    return (cultural + chat)[:_BACKGROUND]


class Detector:
    def __init__(self, model: Model, domains: Mapping[str, Domain]) -> None:
        self.model, self.domains = model, dict(domains)

    def _read(self, texts: Sequence[str]) -> tuple[Floats, NDArray[np.int64]]:
        """The mean state of each sentence, or part of a long one, and the text that each is from.

        One sentence on the subject would be lost in the mean of a long message.
        """
        pieces = [(row, piece) for row, text in enumerate(texts) for piece in _SENTENCE.split(text) if piece.strip()]
        # The first token's state is far larger than any other, so a line break takes that place.
        [opening] = tokenize(self.model.tokenizer, ["\n"], special=True)
        encoded = tokenize(self.model.tokenizer, [piece.strip() for _, piece in pieces], special=False)
        windows = [
            (row, [*opening, *ids[start : start + _WINDOW]])
            for (row, _), ids in zip(pieces, encoded, strict=True)
            for start in range(0, len(ids), _WINDOW)
        ]
        [layer] = at_depths(self.model, [_DEPTH])
        states = States(self.model, [ids for _, ids in windows], [layer], len(opening), label=None)[layer]
        return states.double().numpy(), np.array([row for row, _ in windows])

    @cached_property
    def _classifiers(self) -> dict[str, tuple[LogisticRegression, float, float]]:
        """By domain: a regression from a state to its odds, and the scores between which a request is in doubt."""
        background, found = _background(), {}
        others, rows = self._read(background)
        for name, domain in self.domains.items():
            own, source = self._read([*domain.examples, *domain.counterexamples])
            unnamed = ~np.array([domain.names(text) for text in background])[rows]
            states, labels = np.concatenate([own, others[unnamed]]), source < len(domain.examples)
            labels = np.pad(labels, (0, len(states) - len(labels)))
            model = make_pipeline(StandardScaler(), Normalizer(), LogisticRegression(class_weight="balanced"))
            folds = StratifiedKFold(4, shuffle=True, random_state=0)
            scores = cross_val_predict(model, states, labels, cv=folds, method="decision_function")
            doubt, sure = np.quantile(scores[~labels], 1 - _DOUBTED), np.quantile(scores[labels], _UNSURE)
            found[name] = model.fit(states, labels), min(0.0, doubt), max(0.0, sure)
        return found

    def __call__(self, prompts: Sequence[Prompt]) -> list[dict[str, str]]:
        """Each prompt's domains, with how sure that is. Keywords count in any turn, and meaning in the user's."""
        wholes = ["\n".join(turn["content"] for turn in turns(prompt)) for prompt in prompts]
        texts = ["\n".join(turn["content"] for turn in turns(prompt) if turn["role"] == "user") for prompt in prompts]
        found = [{name: INSIDE for name, domain in self.domains.items() if domain.names(text)} for text in wholes]
        if not self.domains or not any(map(str.strip, texts)):
            return found
        states, rows = self._read(texts)
        for name, (classifier, doubt, sure) in self._classifiers.items():
            scores = np.full(len(texts), -np.inf)
            np.maximum.at(scores, rows, classifier.decision_function(states))
            for row in np.flatnonzero(scores > doubt):
                found[row].setdefault(name, INSIDE if scores[row] > sure else UNCERTAIN)
        return found
