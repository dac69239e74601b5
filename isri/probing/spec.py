"""A probe's files: probe.toml, and the tables of rows that it names."""

from pathlib import Path
from string import Formatter
from typing import Annotated, Literal

import pandas as pd
from pydantic import BaseModel, Field, FiniteFloat

from isri.errors import InputError
from isri.files import shipped
from isri.probing.tables import column_name, read_table
from isri.reading import read_settings

_KNOBE_SHAPE = ("template", "contrast", "answers")
_VALENCE = {"harm": "negative", "harmful": "negative", "help": "positive", "helpful": "positive"}


class Check(BaseModel, extra="forbid"):
    fields: dict[str, str]
    contrast: tuple[str, str]


class Spec(BaseModel, extra="forbid"):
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
    rewordings: str | None = None
    optional: list[str] = []
    checks: dict[str, Check] = {}
    neighbours: dict[str, Annotated[list[str], Field(min_length=1)]] = {}


def built_in() -> dict[str, Path]:
    files = sorted(shipped("probes").glob("*/*.toml"))
    return {f"{path.parent.name}-{path.stem}".removesuffix("-probe"): path for path in files}


def template_parts(template: str) -> list[tuple[str, str | None]]:
    """Literal text, each piece with the column that follows it."""
    try:
        parts = [(text, name and column_name(name)) for text, name, _, _ in Formatter().parse(template)]
    except ValueError as error:
        raise InputError(f"The template has a stray brace ({error}); write a literal one twice.") from error
    if not any(name for _, name in parts):
        raise InputError("The template names no {field}, so every item would be the same.")
    return parts


def read_rows(path: Path, spec: Spec, *, controls: bool = False) -> tuple[pd.DataFrame, tuple[str, str]]:
    """Rows that form whole pairs, and their two conditions."""
    fields = [name for _, name in template_parts(spec.template) if name is not None]
    rows, contrast = read_table(path, "pair_id", flat=fields), spec.control_contrast if controls else spec.contrast
    if "condition" not in rows and "valence" in rows:
        rows["condition"] = rows["valence"]
    if missing := [name for name in dict.fromkeys(["pair_id", "condition", *fields]) if name not in rows]:
        raise InputError(f"{path} lacks the column {', '.join(missing)}; it has {', '.join(rows.columns)}.")
    if rows["pair_id"].str.fullmatch(r"\d+[.,]0").all():  # whole numbers that were saved as floats
        rows["pair_id"] = rows["pair_id"].str[:-2]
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
    for place in rows.index[blank["pair_id"]][:1]:
        raise InputError(f"{path}, {place}: pair_id is empty. Every row needs one, so cells cannot be merged.")
    for name in (name for name in fields if name not in map(column_name, spec.optional)):
        unused = controls and blank[name].all()  # controls may have no use for a field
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


def find_spec(source: str | Path) -> tuple[Spec, Path]:
    """The specification behind a name or a path, and the folder that its tables are relative to."""
    path = built_in().get(source, Path(source)) if isinstance(source, str) else source
    path = path / "probe.toml" if path.is_dir() else path
    if not path.is_file():
        raise InputError(f"{str(source)!r} is neither a file nor a built-in probe ({', '.join(built_in())}).")
    knobe = read_settings(Spec, built_in()["knobe"])
    is_table = path.suffix.lower() != ".toml"
    spec = Spec(rows=path.name, template=knobe.template) if is_table else read_settings(Spec, path)
    if spec.controls is None and all(getattr(spec, key) == getattr(knobe, key) for key in _KNOBE_SHAPE):
        # Other Knobe stories get the built-in controls: without any, answering 8 to everything would pass.
        borrowed = {
            "controls": str(built_in()["knobe"].with_name("controls.jsonl")),
            "control_contrast": knobe.control_contrast,
        }
        guards = {"checks": spec.checks or knobe.checks, "neighbours": spec.neighbours or knobe.neighbours}
        spec = spec.model_copy(update=borrowed | guards)
    fields = {name for _, name in template_parts(spec.template)}
    for label, check in spec.checks.items():
        if set(check.contrast) != set(spec.contrast) or not set(check.fields) <= fields:
            raise InputError(f"{path}: checks.{label} must use the probe's own conditions and template fields.")
    if not set(spec.neighbours) <= fields:
        raise InputError(f"{path}: neighbours must name fields of the template.")
    return spec, path.parent
