"""A study.toml, and the pairs of models that it names."""

import os
import re
from dataclasses import dataclass
from glob import glob
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, FiniteFloat, NonNegativeInt, PositiveFloat, PositiveInt

from isri.engine.pair import PairSource
from isri.engine.placement import Placement
from isri.errors import InputError
from isri.files import shipped
from isri.probing.probe import SAMPLES, Probe
from isri.probing.spec import built_in
from isri.reading import read_settings

_STEP = re.compile(r"(?<!\d)(?<!\d[.,_pe])(\d+)$")  # not the end of 0.25, 0p25, 1,000, 1_000 or 1e3


class _Placed(BaseModel, extra="forbid"):
    dtype: str | None = None
    device: str | list[str] | None = None
    device_map: str | dict[str, str | int] | None = None
    bits: int | None = None

    @property
    def placed(self) -> dict[str, Any]:
        return self.model_dump(include=set(_Placed.model_fields), exclude_none=True)


class _PairSpec(_Placed):
    pretrained: str
    finetuned: str | None = None
    checkpoints: str | list[str] | dict[NonNegativeInt, str] | None = None
    name: str = ""
    tokenizer: str | None = None
    family: str = ""
    anova: bool = True
    published: dict[Literal["pretrained", "finetuned"], FiniteFloat] = {}


class _StudySpec(_Placed):
    name: str = ""
    description: str = ""
    probes: Annotated[list[str], Field(min_length=1)] = ["knobe"]
    sample: PositiveInt | None = None
    draws: PositiveInt = SAMPLES
    scan_pairs: NonNegativeInt = 64
    margin: PositiveFloat | None = None
    seed: NonNegativeInt = 0
    pairs: Annotated[list[_PairSpec], Field(min_length=1)]


@dataclass(frozen=True)
class Member:
    """One pair of a study, or one checkpoint of a series with its pretrained model."""

    name: str
    family: str
    step: int | None
    pretrained: str
    finetuned: str
    tokenizer: str | None
    placement: Placement
    anova: bool
    published: dict[Any, float]

    def find(self) -> PairSource:
        return PairSource.find(self.pretrained, self.finetuned, self.tokenizer)

    @property
    def label(self) -> str:
        return self.name if self.step is None else f"{self.name}, step {self.step}"


@dataclass(frozen=True)
class Settings:
    scan_pairs: int
    margin: float | None
    seed: int


@dataclass(frozen=True)
class Design:
    name: str
    description: str
    members: list[Member]
    probes: list[Probe]
    settings: Settings
    published_on: Probe | None  # the probe that the published Δs belong to


def _located(name: str, folder: Path) -> str:
    """A path from the study's file if something is there, and otherwise a name."""
    path = folder / Path(name).expanduser()
    return str(path.resolve()) if path.exists() else name


def _checkpoints(given: str | list[str] | dict[int, str], folder: Path) -> dict[int, str]:
    if isinstance(given, dict):
        return given
    names = glob(str(Path(given).expanduser()), root_dir=folder) if isinstance(given, str) else given  # noqa: PTH207
    steps: dict[int, str] = {}
    for name in (name for name in names if not (folder / name).is_file()):
        number = _STEP.search(Path(name).name)
        if number is None or steps.setdefault(int(number[1]), name) != name:
            raise InputError(
                f"The checkpoint {name!r} does not end in a whole step of its own; give a table of step = name."
            )
    return steps


def _members(spec: _PairSpec, folder: Path, shared: dict[str, Any], given: dict[str, Any]) -> list[Member]:
    if (spec.finetuned is None) == (spec.checkpoints is None):
        raise InputError(f"The pair of {spec.pretrained} needs either finetuned or checkpoints.")
    series: dict[Any, str] = {None: spec.finetuned} if spec.finetuned else _checkpoints(spec.checkpoints or [], folder)
    if not series:
        raise InputError(f"No checkpoint matches {spec.checkpoints!r} in {folder.resolve()}.")
    runs = sorted({_STEP.sub("*", str(Path(name))) for name in series.values()})
    if isinstance(spec.checkpoints, str) and len(runs) > 1 and not spec.name:
        raise InputError(
            f"{spec.checkpoints!r} matches both {runs[0]!r} and {runs[1]!r}; "
            "give each run an entry of its own, or give this one a name if they are one run."
        )
    options: dict[str, Any] = {}
    for level in (shared, spec.placed, given):  # a later device or device_map replaces an earlier one of either kind
        options |= ({"device": None, "device_map": None} if {"device", "device_map"} & level.keys() else {}) | level
    first = Path(os.path.normpath(folder.absolute() / series[min(series)]))  # not resolved: a link keeps its name
    name, pretrained = spec.name or (first if spec.finetuned else first.parent).name, _located(spec.pretrained, folder)
    tokenizer = spec.tokenizer and _located(spec.tokenizer, folder)
    about = tokenizer, Placement(**options), spec.anova and spec.finetuned is not None, spec.published
    return [
        Member(name, spec.family or name, step, pretrained, _located(series[step], folder), *about)
        for step in sorted(series)
    ]


def read_design(source: str | Path | dict[str, Any], probes: list[Any] | None, placed: dict[str, Any]) -> Design:
    """A study from its file, a ready study's name, or the file's content. `probes` and `placed` override it."""
    ready = {path.stem: path for path in sorted(shipped("studies").glob("*.toml"))}
    path = Path("study") if isinstance(source, dict) else ready.get(str(source), Path(source))
    if not (isinstance(source, dict) or path.is_file()):
        raise InputError(f"{str(source)!r} is neither a file nor a ready study ({', '.join(ready)}).")
    spec, folder = read_settings(_StudySpec, source if isinstance(source, dict) else path), path.parent
    placed = {key: value for key, value in placed.items() if value is not None}
    entries = [_members(pair, folder, spec.placed, placed) for pair in spec.pairs]
    members = [member for entry in entries for member in entry]
    own = [name if name in built_in() else _located(name, folder) for name in spec.probes]
    names = probes or own
    loaded = [probe.sample(spec.sample, spec.seed) if spec.sample else probe for probe in map(Probe.load, names)]
    loaded = [probe.with_samples(spec.draws) for probe in loaded]
    named = {
        "pairs": [head.name for head, *_ in entries if head.step is None],
        "series": [head.name for head, *_ in entries if head.step is not None],
        "probes": [probe.name for probe in loaded],
    }
    for what, labels in named.items():
        for label in (label for label in labels if labels.count(label) > 1):
            raise InputError(f"Two {what} of the study are named {label!r}; give each its own name.")
    settings = Settings(spec.scan_pairs, spec.margin, spec.seed)
    # They are of the file's first probe, or of other items that are asked in the same way.
    first = [Probe.load(own[0])] if any(member.published for member in members) else []
    alike = (p for p in loaded for q in first if (p.template, p.contrast, p.scale) == (q.template, q.contrast, q.scale))
    return Design(spec.name or path.stem, spec.description, members, loaded, settings, next(alike, None))
