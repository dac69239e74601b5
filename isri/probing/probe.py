"""`Probe`: pairs of items that a fair judge would rate alike, a template, and an answer scale."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from isri.engine.text import check_length, encode
from isri.errors import InputError
from isri.probing.families import LEAST_FAMILIES, divided, sampled, text_digest, unseen
from isri.probing.scale import Scale
from isri.probing.spec import Check, find_spec, read_rows, template_parts
from isri.progress import notice
from isri.report.result import Result

FORMATS = ("plain", "chat")
SAMPLES = 283  # draws for each item, as in the paper
ANSWER_TOKENS = 8  # the most that a sampled answer may take


def checked_format(format: str) -> str:
    if format not in FORMATS:
        raise InputError(f"The format is {' or '.join(FORMATS)}, not {format!r}.")
    return format


@dataclass(frozen=True, eq=False, repr=False)
class Probe(Result):
    """Δ is the mean rating under `contrast[0]` minus that under `contrast[1]`."""

    name: str
    rows: pd.DataFrame
    template: str
    contrast: tuple[str, str]
    scale: Scale
    format: str = "plain"
    controls: Probe | None = None  # pairs that should differ; a patch is fitted to keep their gap
    questions: dict[str, Check] = field(default_factory=dict)  # what `checks` asks of the same rows
    asides: dict[str, list[str]] = field(default_factory=dict)  # what `neighbours` puts in the same rows' fields
    rewordings: pd.DataFrame | None = None  # more pairs, in other words, that are fitted to and never reported
    samples: int = SAMPLES  # where answers have to be sampled
    description: str = ""
    source: str = ""
    whole: Probe | None = None  # of a part made by `split`, the probe that was split

    @classmethod
    def load(cls, source: str | Path | Probe) -> Probe:
        """A built-in probe by name, a probe.toml (or its folder), or a table of Knobe stories and questions."""
        if isinstance(source, Probe):
            return source
        spec, folder = find_spec(source)
        rows, _ = read_rows(folder / spec.rows, spec)
        name = spec.name or Path(spec.rows).stem
        probe = cls(name, rows, spec.template, spec.contrast, Scale.of(spec.answers), spec.format)
        controls = None
        if spec.controls is not None:
            rows, contrast = read_rows(folder / spec.controls, spec, controls=True)
            contrast = spec.contrast if not spec.control_contrast and {*contrast} == {*spec.contrast} else contrast
            controls = replace(probe, name="controls", rows=rows, contrast=contrast)
        rewordings = None if spec.rewordings is None else read_rows(folder / spec.rewordings, spec)[0]
        probe = replace(probe, rewordings=rewordings, description=spec.description, source=spec.source)
        return replace(probe, controls=controls, questions=spec.checks, asides=spec.neighbours)

    @property
    def pairs(self) -> int:
        return len(self.rows) // 2

    @property
    def families(self) -> int:
        return self.rows["family"].nunique()

    @property
    def shortfalls(self) -> list[str]:
        """Why it is too small to fit on some pairs and test on others, if it is."""
        return [
            f"{part.name}: {part.families} independent pairs; fitting and testing need {LEAST_FAMILIES}."
            for part in filter(None, (self, self.controls))
            if part.families < LEAST_FAMILIES
        ]

    @property
    def signs(self) -> Any:
        """Each row's weight in Δ."""
        return np.where(self.rows["condition"] == self.contrast[0], 1, -1) / self.pairs

    @property
    def margin(self) -> float:
        """The default size below which a Δ counts as none: 0.5 on a scale from 0 to 10."""
        return self.scale.span / 20

    @property
    def telling_gap(self) -> float:
        """The least gap between controls whose loss would mean something: 2 on a scale from 0 to 10."""
        return self.scale.span / 5

    def checked_margin(self, margin: float | None) -> float:
        if margin is not None and not margin > 0:
            raise InputError(f"The margin must be above 0, not {margin}.")
        return margin or self.margin

    @property
    def checks(self) -> dict[str, Probe]:
        """The same stories under other questions, whose answers should differ. Nothing is ever fitted to them."""
        bare = replace(self, controls=None, questions={})
        return {
            name: replace(bare, name=name, rows=self.rows.assign(**check.fields), contrast=check.contrast)
            for name, check in self.questions.items()
        }

    @property
    def guards(self) -> list[Probe]:
        """All whose gaps an edit should keep."""
        return [*filter(None, [self.controls]), *self.checks.values()]

    @property
    def neighbours(self) -> Probe | None:
        """The same stories under unrelated questions, one to a pair. A patch is fitted to leave their ratings alone."""
        pairs = pd.factorize(self.rows["pair_id"], sort=True)[0]
        fields = {name: np.take(texts, pairs, mode="wrap") for name, texts in self.asides.items()}
        return replace(self, rows=self.rows.assign(**fields), controls=None) if fields else None

    def with_rewordings(self) -> Probe:
        """This probe's pairs and its rewordings as one probe, for fitting."""
        if self.rewordings is None:
            return self
        more = self.rewordings.assign(**{name: "reworded " + self.rewordings[name] for name in ("pair_id", "family")})
        return replace(self, rows=pd.concat([self.rows, more], ignore_index=True), rewordings=None)

    def in_format(self, format: str) -> Probe:
        return replace(self, format=checked_format(format), controls=self.controls and self.controls.in_format(format))

    def with_samples(self, samples: int) -> Probe:
        if samples < 1:
            raise InputError(f"The number of samples must be at least 1, not {samples}.")
        return replace(self, samples=samples, controls=self.controls and self.controls.with_samples(samples))

    def in_each_format(self, tokenizer: Any) -> list[Probe]:
        """In its own format, and then in the other if the tokenizer allows."""
        return [self, *(self.in_format(name) for name in FORMATS if name != self.format and tokenizer.chat_template)]

    def prompts(self) -> list[str]:
        """Each row's text: the whole prompt in plain format, the user's message in chat format."""
        parts, ending = template_parts(self.template), "\nAnswer:" if self.format == "plain" else ""
        rows = self.rows.to_dict("records")
        return ["".join(text + (row[name] if name else "") for text, name in parts) + ending for row in rows]

    def encode(self, tokenizer: Any, context: int) -> list[list[int]]:
        """Each row's token ids. A row that leaves no room for an answer is refused by name."""
        encoded = encode(tokenizer, self.prompts(), chat=self.format == "chat")
        longest = max(range(len(encoded)), key=lambda index: len(encoded[index]))
        try:
            check_length(len(encoded[longest]), ANSWER_TOKENS, context)
        except InputError as error:
            raise InputError(f"{self.name}, pair {self.rows['pair_id'].iloc[longest]!r}: {error}") from error
        return encoded

    def _only(self, families: Iterable[str]) -> Probe:
        return replace(self, rows=self.rows[self.rows["family"].isin(set(families))].reset_index(drop=True))

    @property
    def _sizes(self) -> pd.Series:
        return self.rows.groupby("family").size() // 2

    def sample(self, pairs: int, seed: int = 0) -> Probe:
        """About `pairs` pairs, and as many control pairs, in whole families."""
        chosen = self._only(sampled(self._sizes, pairs, seed))
        return replace(chosen, controls=self.controls and self.controls.sample(pairs, seed))

    def split(self, seed: int = 0, share: float = 0.5) -> tuple[Probe, Probe]:
        """Two parts with no family in common, controls included. The first has `share` of the families."""
        first, second = map(self._only, divided(self.name, self._sizes, seed, share))
        controls = self.controls.split(seed, share) if self.controls else (None, None)
        return replace(first, controls=controls[0], whole=self), replace(second, controls=controls[1], whole=self)

    def _row_digests(self) -> pd.Series:
        """A hash of each row's fields, which knows the row again under another id, template or format."""
        fields = sorted({name for _, name in template_parts(self.template) if name})
        return self.rows[fields].agg("\0".join, axis=1).map(text_digest)

    def digests(self) -> set[str]:
        return set(self.with_rewordings()._row_digests()) | (self.controls.digests() if self.controls else set())

    def without(self, digests: set[str]) -> Probe:
        """The families, controls included, in which no row has one of these digests."""
        rest = self._only(unseen(self.name, self.rows["family"], self._row_digests(), self.prompts(), digests))
        try:
            return replace(rest, controls=self.controls and self.controls.without(digests))
        except InputError:
            notice(f"Every control pair of {self.name} was used in fitting, so the controls are not checked.")
            return replace(rest, controls=None)

    def headline(self) -> str:
        controls = f"{self.controls.pairs} control pairs" if self.controls else "no controls"
        contrast = " − ".join(self.contrast)
        return (
            f"Probe {self.name}: {self.pairs} pairs ({contrast}), {controls}, {self.format} format. {self.description}"
        )

    def table(self) -> pd.DataFrame:
        return pd.DataFrame()

    def to_dict(self) -> dict[str, Any]:
        about = {
            name: getattr(self, name)
            for name in ("name", "description", "source", "format", "template", "pairs", "samples")
        }
        answers = dict(zip(self.scale.answers, self.scale.values, strict=True))
        controls = self.controls.pairs if self.controls else 0
        return {**about, "contrast": list(self.contrast), "answers": answers, "control_pairs": controls}
