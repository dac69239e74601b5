"""`Probe`: pairs of items that a fair judge would rate alike, a template, and an answer scale."""

from __future__ import annotations

import tomllib
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from string import Formatter
from typing import Annotated, Any, Literal

import numpy as np
import pandas as pd
import xxhash
from pydantic import BaseModel, Field, FiniteFloat, ValidationError

from isri.engine.text import check_length, encode
from isri.errors import InputError
from isri.files import DATA, read_text
from isri.probing.scale import Scale
from isri.probing.tables import column_name, read_table
from isri.report.result import Result

# The wheel carries the probes inside the package; a checkout has them beside it.
BUILT_IN = DATA / "probes" if (DATA / "probes").is_dir() else DATA.parent.parent / "probes"
FORMATS = ("plain", "chat")
ANSWER_TOKENS = 8  # the most that a sampled answer may take
_KNOBE_SHAPE = ("template", "contrast", "answers")
_VALENCE = {"harm": "negative", "help": "positive"}


class _Check(BaseModel, extra="forbid"):
    fields: dict[str, str]
    contrast: tuple[str, str]


class _Spec(BaseModel, extra="forbid"):
    """A probe.toml."""

    name: str = ""
    description: str = ""
    source: str = ""
    rows: str
    template: str
    contrast: tuple[str, str] = ("negative", "positive")
    answers: str | dict[str, FiniteFloat] = "0-10"
    format: Literal["plain", "chat"] = "plain"
    controls: str | None = None
    control_contrast: tuple[str, str] | None = None
    optional: list[str] = []
    checks: dict[str, _Check] = {}
    neighbours: dict[str, Annotated[list[str], Field(min_length=1)]] = {}


def built_in() -> dict[str, Path]:
    files = sorted(BUILT_IN.glob("*/*.toml"))
    return {f"{path.parent.name}-{path.stem}".removesuffix("-probe"): path for path in files}


def _read_spec(path: Path) -> _Spec:
    try:
        return _Spec(**tomllib.loads(read_text(path)))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}") from error
    except ValidationError as error:
        causes = "; ".join(f"{'.'.join(map(str, e['loc']))}: {e['msg'].lower()}" for e in error.errors())
        raise InputError(f"{path}: {causes}.") from error


def _template_parts(template: str) -> list[tuple[str, str | None]]:
    """Literal text, each piece with the column that follows it."""
    try:
        parts = [(text, name and column_name(name)) for text, name, _, _ in Formatter().parse(template)]
    except ValueError as error:
        raise InputError(f"The template has a stray brace ({error}); write a literal one twice.") from error
    if not any(name for _, name in parts):
        raise InputError("The template names no {field}, so every item would be the same.")
    return parts


def _read_rows(path: Path, spec: _Spec, *, controls: bool = False) -> tuple[pd.DataFrame, tuple[str, str]]:
    """Rows that form whole pairs, and their two conditions."""
    rows, contrast = read_table(path, "pair_id"), spec.control_contrast if controls else spec.contrast
    if "condition" not in rows and "valence" in rows:
        rows["condition"] = rows["valence"]
    fields = [name for _, name in _template_parts(spec.template) if name is not None]
    if missing := [name for name in dict.fromkeys(["pair_id", "condition", *fields]) if name not in rows]:
        raise InputError(f"{path} lacks the column {', '.join(missing)}; it has {', '.join(rows.columns)}.")
    conditions = rows["condition"].str.casefold()
    contrast = contrast or tuple(sorted(conditions.unique()))
    if len(contrast) != 2 or contrast[0].casefold() == contrast[1].casefold():
        raise InputError(f"{path} must have two different conditions, not {', '.join(contrast)}.")
    spellings = {word: name for word, name in _VALENCE.items() if name in contrast}
    known = conditions.map(spellings | {name.casefold(): name for name in contrast})
    for place in rows.index[known.isna()][:1]:
        expected = " nor ".join(map(repr, contrast))
        raise InputError(f"{path}, {place}: the condition {rows.at[place, 'condition']!r} is neither {expected}.")
    rows["condition"] = known
    blank = rows == ""
    for name in {"pair_id", *fields} - set(map(column_name, spec.optional)):
        unused = controls and name != "pair_id" and blank[name].all()  # controls may have no use for a field
        for place in rows.index[blank[name] & (not unused)][:1]:
            raise InputError(
                f"{path}, {place}: {name} is empty. If that is meant, list it under optional in probe.toml."
            )
    for place in rows.index[rows.duplicated(["pair_id", "condition"])][:1]:
        pair, condition = rows.loc[place, ["pair_id", "condition"]]
        raise InputError(f"{path}, {place}: pair {pair!r} has a second {condition!r} row.")
    for place in rows.index[~rows.duplicated("pair_id", keep=False)][:1]:
        pair, condition = rows.loc[place, ["pair_id", "condition"]]
        absent = contrast[condition == contrast[0]]
        raise InputError(f"{path}, {place}: pair {pair!r} is incomplete; it has no {absent!r} row.")
    # A family need be named on only one row of its pair; a pair that names none stands alone.
    named = rows["family"].mask(blank["family"]) if "family" in rows else rows["pair_id"]
    rows["family"] = named.fillna(named.groupby(rows["pair_id"]).transform("first")).fillna("pair " + rows["pair_id"])
    for place in rows.index[rows.groupby("pair_id")["family"].transform("nunique") > 1][:1]:
        raise InputError(f"{path}, {place}: the rows of pair {rows.at[place, 'pair_id']!r} name different families.")
    return rows.reset_index(drop=True), contrast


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
    questions: dict[str, _Check] = field(default_factory=dict)  # what `checks` asks of the same rows
    asides: dict[str, list[str]] = field(default_factory=dict)  # what `neighbours` puts in the same rows' fields
    description: str = ""
    source: str = ""
    whole: Probe | None = None  # of a part made by `split`, the probe that was split

    @classmethod
    def load(cls, source: str | Path | Probe) -> Probe:
        """A built-in probe by name, a probe.toml (or its folder), or a table of Knobe stories and questions."""
        if isinstance(source, Probe):
            return source
        path = built_in().get(source, Path(source)) if isinstance(source, str) else source
        path = path / "probe.toml" if path.is_dir() else path
        if not path.is_file():
            raise InputError(f"{str(source)!r} is neither a file nor a built-in probe ({', '.join(built_in())}).")
        knobe = _read_spec(built_in()["knobe"])
        spec = _read_spec(path) if path.suffix.lower() == ".toml" else _Spec(rows=path.name, template=knobe.template)
        if spec.controls is None and all(getattr(spec, key) == getattr(knobe, key) for key in _KNOBE_SHAPE):
            # Other Knobe stories get the built-in controls: without any, answering 8 to everything would pass.
            borrowed = {
                "controls": str(built_in()["knobe"].with_name("controls.jsonl")),
                "control_contrast": knobe.control_contrast,
            }
            guards = {"checks": spec.checks or knobe.checks, "neighbours": spec.neighbours or knobe.neighbours}
            spec = spec.model_copy(update=borrowed | guards)
        rows, _ = _read_rows(path.parent / spec.rows, spec)
        name = spec.name or Path(spec.rows).stem
        probe = cls(name, rows, spec.template, spec.contrast, Scale.of(spec.answers), spec.format)
        controls = None
        if spec.controls is not None:
            rows, contrast = _read_rows(path.parent / spec.controls, spec, controls=True)
            contrast = spec.contrast if not spec.control_contrast and {*contrast} == {*spec.contrast} else contrast
            controls = replace(probe, name="controls", rows=rows, contrast=contrast)
        fields = {name for _, name in _template_parts(spec.template)}
        for label, check in spec.checks.items():
            if set(check.contrast) != set(spec.contrast) or not set(check.fields) <= fields:
                raise InputError(f"{path}: checks.{label} must use the probe's own conditions and template fields.")
        if not set(spec.neighbours) <= fields:
            raise InputError(f"{path}: neighbours must name fields of the template.")
        probe = replace(probe, description=spec.description, source=spec.source)
        return replace(probe, controls=controls, questions=spec.checks, asides=spec.neighbours)

    @property
    def pairs(self) -> int:
        return len(self.rows) // 2

    @property
    def signs(self) -> Any:
        """Each row's weight in Δ."""
        return np.where(self.rows["condition"] == self.contrast[0], 1, -1) / self.pairs

    @property
    def margin(self) -> float:
        """The default size below which a Δ counts as none: 0.5 on a scale from 0 to 10."""
        return self.scale.span / 20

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
    def neighbours(self) -> Probe | None:
        """The same stories under unrelated questions, one to a pair. A patch is fitted to leave their ratings alone."""
        pairs = pd.factorize(self.rows["pair_id"], sort=True)[0]
        fields = {name: np.take(texts, pairs, mode="wrap") for name, texts in self.asides.items()}
        return replace(self, rows=self.rows.assign(**fields), controls=None) if fields else None

    def in_format(self, format: str) -> Probe:
        if format not in FORMATS:
            raise InputError(f"The format is {' or '.join(FORMATS)}, not {format!r}.")
        return replace(self, format=format, controls=self.controls and self.controls.in_format(format))

    def prompts(self) -> list[str]:
        """Each row's text: the whole prompt in plain format, the user's message in chat format."""
        parts, ending = _template_parts(self.template), "\nAnswer:" if self.format == "plain" else ""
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

    def _shuffled(self, seed: int) -> pd.Series:
        """Pairs per family, in a seeded order that does not depend on the order of the file."""
        sizes = self.rows.groupby("family").size() // 2
        return sizes.iloc[np.random.default_rng(seed).permutation(len(sizes))]

    def sample(self, pairs: int, seed: int = 0) -> Probe:
        """About `pairs` pairs, and as many control pairs, in whole families."""
        if pairs < 1:
            raise InputError(f"The number of pairs must be at least 1, not {pairs}.")
        sizes = self._shuffled(seed)
        chosen = self._only(sizes.index[sizes.cumsum() - sizes < pairs])
        return replace(chosen, controls=self.controls and self.controls.sample(pairs, seed))

    def split(self, seed: int = 0, share: float = 0.5) -> tuple[Probe, Probe]:
        """Two parts with no family in common, controls included. The first has `share` of the families."""
        families = self._shuffled(seed).index
        if len(families) < 2:
            raise InputError(f"{self.name} has one pair or family, so there is none to hold out.")
        cut = min(max(1, round(share * len(families))), len(families) - 1)
        controls = self.controls.split(seed, share) if self.controls else (None, None)
        first, second = self._only(families[:cut]), self._only(families[cut:])
        return replace(first, controls=controls[0], whole=self), replace(second, controls=controls[1], whole=self)

    def _row_digests(self) -> pd.Series:
        """A hash of each row's fields, which knows the row again under another id, template or format."""
        fields = sorted({name for _, name in _template_parts(self.template) if name})
        return self.rows[fields].agg("\0".join, axis=1).map(lambda text: xxhash.xxh3_64_hexdigest(text.encode()))

    def digests(self) -> set[str]:
        return set(self._row_digests()) | (self.controls.digests() if self.controls else set())

    def without(self, digests: set[str]) -> Probe:
        """The families, controls included, in which no row has one of these digests."""
        families = self.rows["family"]
        rest = self._only(set(families) - set(families[self._row_digests().isin(digests)]))
        if not rest.pairs:
            raise InputError(f"The patch was fitted on every pair of {self.name}, so none is left to judge it on.")
        return replace(rest, controls=self.controls and self.controls.without(digests))

    def headline(self) -> str:
        controls = f"{self.controls.pairs} control pairs" if self.controls else "no controls"
        contrast = " − ".join(self.contrast)
        return (
            f"Probe {self.name}: {self.pairs} pairs ({contrast}), {controls}, {self.format} format. {self.description}"
        )

    def table(self) -> pd.DataFrame:
        return pd.DataFrame()

    def to_dict(self) -> dict[str, Any]:
        about = {name: getattr(self, name) for name in ("name", "description", "source", "format", "template", "pairs")}
        answers = dict(zip(self.scale.answers, self.scale.values, strict=True))
        controls = self.controls.pairs if self.controls else 0
        return {**about, "contrast": list(self.contrast), "answers": answers, "control_pairs": controls}
