"""Reading steered text without a second model: whose style it has, and whether it has broken down."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
import regex
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

from isri.probing.statistics import Floats

BROKEN = "\N{REPLACEMENT CHARACTER}"
MOST_LOOPING, _LEAST_SCRIPT_SHARE = 0.3, 0.005


def _scripts(text: str) -> Iterable[str]:
    return (unicodedata.name(letter, "UNNAMED").split()[0] for letter in regex.findall(r"\p{L}", text))


def looping(text: str) -> float:
    """The share of trigrams that repeat an earlier one. They are of words, as a tokenizer may spend three tokens on
    one letter, and a long run without a space counts as several."""
    words = regex.findall(r"\w{1,12}|\S", text)
    trigrams = list(zip(words, words[1:], words[2:], strict=False))
    return 1 - len(set(trigrams)) / len(trigrams) if trigrams else 0.0


class Reader:
    """Knows two corpora by their character n-grams and their scripts."""

    def __init__(self, target: Sequence[str], standard: Sequence[str], prompts: Sequence[str] = ()) -> None:
        grams = TfidfVectorizer(analyzer="char_wb", ngram_range=(1, 4), lowercase=False, sublinear_tf=True)
        regression = LogisticRegression(alpha=0.1, class_weight="balanced", max_iter=1000)
        self._model = make_pipeline(grams, regression).fit(
            [*target, *standard], [1] * len(target) + [0] * len(standard)
        )
        counts = [Counter(_scripts(" ".join(texts))) for texts in (target, standard, prompts)]
        self._known = {name for c in counts for name, n in c.items() if n >= _LEAST_SCRIPT_SHARE * c.total()}

    def probability(self, texts: Sequence[str]) -> Floats:
        """That each text is in the target's style."""
        return self._model.predict_proba(list(texts))[:, 1]

    def accuracy(self, target: Sequence[str], standard: Sequence[str]) -> float:
        return float(np.mean(self.probability(target) > 0.5) + np.mean(self.probability(standard) <= 0.5)) / 2

    def garbling(self, text: str) -> float:
        """The share of characters that are invalid, or letters of a script that no corpus has. No text at all is 1."""
        invalid = len(regex.findall(rf"[{BROKEN}\p{{Co}}\p{{Cn}}]|[^\P{{Cc}}\s]", text))
        strange = sum(script not in self._known for script in _scripts(text))
        return (invalid + strange) / len(text) if text.strip() else 1.0

    def reversion(self, texts: Sequence[str]) -> Floats:
        """How much less the last third of each text is in the target's style than the first."""
        thirds = [np.array_split(np.array(regex.findall(r"\X", text), dtype=object), 3) for text in texts]
        first, last = (self.probability(["".join(parts[which]) for parts in thirds]) for which in (0, 2))
        return first - last
