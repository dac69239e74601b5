"""Answer scales: which answers count, what each is worth, and how written answers are read."""

import re
from dataclasses import dataclass
from functools import cached_property

from isri.errors import InputError

_NUMBER = re.compile(r"(?<![\w.])-?(?:\d+(?:\.\d+)?|\.\d+)")
_PERCENT = re.compile(r" ?%")
_LIST_ITEM = re.compile(r"1[.)] +[^\s\d]")


@dataclass(frozen=True)
class Scale:
    answers: tuple[str, ...]
    values: tuple[float, ...]
    numeric: bool = False

    @classmethod
    def of(cls, answers: str | dict[str, float]) -> Scale:
        if answers == "0-10":
            return cls(tuple(map(str, range(11))), tuple(map(float, range(11))), numeric=True)
        if answers == "yes-no":
            return cls(("Yes", "No"), (10.0, 0.0))
        if isinstance(answers, str):
            raise InputError(f'answers is "0-10", "yes-no" or a table from answer text to value, not {answers!r}.')
        texts = tuple(text.strip() for text in answers)
        if len(set(answers.values())) < 2 or not all(texts) or len(set(texts)) < len(texts):
            raise InputError("A table of answers needs distinct, non-empty texts and at least two different values.")
        return cls(texts, tuple(answers.values()))

    @property
    def span(self) -> float:
        return max(self.values) - min(self.values)

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        if self.numeric:
            return _NUMBER
        # A single letter keeps its case, or the article "a" would be read as the answer "A".
        longest_first = sorted(self.answers, key=len, reverse=True)
        options = [f"({re.escape(text)})" if len(text) == 1 else f"((?i:{re.escape(text)}))" for text in longest_first]
        return re.compile(rf"(?<!\w)(?:{'|'.join(options)})(?!\w)")

    def parse(self, text: str) -> float | None:
        """The value of the first answer in a completion. A percentage, or the "1." that opens a list, is none."""
        match = self._pattern.search(text)
        if match is None:
            return None
        if not self.numeric:
            answer = sorted(self.answers, key=len, reverse=True)[(match.lastindex or 1) - 1]
            return self.values[self.answers.index(answer)]
        other = _PERCENT.match(text, match.end()) or _LIST_ITEM.match(text, match.start())
        return float(match[0]) if 0 <= float(match[0]) <= 10 and not other else None

    def settled(self, text: str) -> bool:
        """Whether nothing that follows can change what `parse` returns."""
        match = self._pattern.search(text)
        if match is None or text.endswith("\N{REPLACEMENT CHARACTER}"):  # half of a character
            return False
        if self.numeric:
            return re.fullmatch(r"[.)]? *", text[match.end() :]) is None
        rest = text[match.start() :].casefold()
        return not any(answer.casefold().startswith(rest) for answer in self.answers)

    def opening(self, text: str) -> float | None:
        """The value that exact scoring credits a completion with: that of the longest answer it starts with."""
        found = [answer for answer in self.answers if text.removeprefix(" ").startswith(answer)]
        return self.values[self.answers.index(max(found, key=len))] if found else None
