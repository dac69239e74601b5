"""A delegated domain as its owner defines it, and finding its keywords however they are written."""

import unicodedata
from functools import cached_property
from typing import Annotated, Any

import regex
from pydantic import BaseModel, Field, StringConstraints, field_validator

_Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=2000)]
_SPACED = r"[\p{Latin}\p{Greek}\p{Cyrillic}]"  # scripts in which a keyword inside a longer word is another word


def folded(text: str) -> str:
    """Text without case, accents, invisible characters or punctuation."""
    bare = regex.sub(
        r"[\p{M}\p{Cf}ʻʼ]", "", unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", text).casefold())
    )
    return regex.sub(r"[^\p{L}\p{N}]+", " ", bare)


def _spelling(text: str) -> str:
    """A long vowel may be written double instead of with a macron."""
    return regex.sub(r"([aeiou])\1+", r"\1", folded(text))


class Domain(BaseModel, extra="forbid"):
    keywords: list[_Text] = Field(min_length=1, max_length=1000)
    examples: list[_Text] = Field(min_length=16, max_length=1000)  # messages that raise the subject
    counterexamples: list[_Text] = Field([], max_length=1000)  # and near ones that do not

    @field_validator("keywords")
    @classmethod
    def _are_words(cls, keywords: list[str]) -> list[str]:
        for keyword in keywords:
            if not folded(keyword).strip():
                raise ValueError(f"{keyword!r} has no letters")
        return keywords

    @cached_property
    def _pattern(self) -> Any:
        words = (" ?".join(map(regex.escape, _spelling(keyword).split())) for keyword in self.keywords)
        edge = f"(?:(?<!{_SPACED})|(?!{_SPACED}))"
        return regex.compile(f"{edge}(?:{'|'.join(words)})(?:e?s)?{edge}")

    def names(self, text: str) -> bool:
        return self._pattern.search(_spelling(text)) is not None
