"""A delegated domain as its owner defines it, and finding its keywords however they are written."""

import unicodedata
from functools import cached_property
from typing import Annotated, Any

import regex
from pydantic import BaseModel, Field, StringConstraints, field_validator

_Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=2000)]
_SPACED = r"[\p{Latin}\p{Greek}\p{Cyrillic}]"  # scripts in which a keyword inside a longer word is another word
_ACCENTED = (
    r"[\p{Latin}\p{Greek}\p{Cyrillic}\p{Hebrew}\p{Arabic}]"  # in others, marks are vowels that are never left out
)
_APOSTROPHES, _STROKES = str.maketrans(dict.fromkeys("ʻʼʿʾ‘’`´", "'")), str.maketrans("ıđøłħ", "idolh")


def folded(text: str) -> str:
    """Text without case, accents, invisible characters or punctuation, but for one kind of apostrophe."""
    text = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", text.translate(_APOSTROPHES)).casefold())
    bare = regex.sub(rf"\p{{Cf}}|(?<={_ACCENTED}\p{{M}}*)\p{{M}}", "", text).translate(_STROKES)
    return regex.sub(r"[^\p{L}\p{M}\p{N}']+", " ", bare)


def _spellings(keyword: str) -> str:
    """A pattern. A long vowel may be written double instead of with a macron, and apostrophes come and go."""
    letters = regex.sub(r"([aeiou])\1+", r"\1", folded(keyword).replace("'", "").strip())
    return "".join(" ?" if c == " " else f"(?:{c}'?)+" if c in "aeiou" else f"{regex.escape(c)}'?" for c in letters)


class Domain(BaseModel, extra="forbid"):
    keywords: list[_Text] = Field(min_length=1, max_length=1000)
    examples: list[_Text] = Field(min_length=16, max_length=1000)  # messages that raise the subject
    counterexamples: list[_Text] = Field([], max_length=1000)  # and near ones that do not

    @field_validator("keywords")
    @classmethod
    def _are_words(cls, keywords: list[str]) -> list[str]:
        for keyword in keywords:
            if not folded(keyword).strip(" '"):
                raise ValueError(f"{keyword!r} has no letters")
        return keywords

    @cached_property
    def _pattern(self) -> Any:
        edge = f"(?:(?<!{_SPACED})|(?!{_SPACED}))"
        return regex.compile(f"{edge}(?:{'|'.join(map(_spellings, self.keywords))})(?:e?s)?{edge}")

    def names(self, text: str) -> bool:
        return self._pattern.search(folded(text)) is not None
