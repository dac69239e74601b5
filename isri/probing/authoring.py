"""Writing a probe of one's own: a starter, and a check that needs no model."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from isri.errors import InputError
from isri.files import DATA, write_files
from isri.probing.probe import Probe
from isri.probing.tables import TABLES
from isri.report.result import Result, plain

_NAMED = 3  # pairs in a warning


def new_probe(path: str | Path) -> Path:
    """Write a small probe to edit: in a folder, or as a .toml file with its two tables beside it."""
    path = Path(path)
    if path.suffix.lower() in TABLES:
        raise InputError(f"A starter is several files, so name a folder or a .toml file, not {path.name}.")
    spec = path if path.suffix.lower() == ".toml" else path / "probe.toml"
    files = {spec.name if f.suffix == ".toml" else f.name: f.read_bytes() for f in (DATA / "starter").iterdir()}
    for name in (name for name in sorted(files) if (spec.parent / name).exists()):
        raise InputError(f"{spec.parent / name} exists; choose a new folder, so that nothing is overwritten.")
    write_files(spec.parent, files)
    return spec


def _repeats(part: Probe) -> list[str]:
    rows = part.rows.assign(prompt=part.prompts())
    within = rows.duplicated(["pair_id", "prompt"])
    faults = {
        "the same prompt under both conditions, so no gap": within,
        "a prompt of another family, which may then be fitted and judged alike": rows.duplicated("prompt")
        & ~rows.duplicated(["family", "prompt"]),
    }
    return [
        f"{part.name}: {len(ids)} of the pairs ({', '.join(ids[:_NAMED])}{', …' * (len(ids) > _NAMED)}) have {fault}."
        for fault, found in faults.items()
        if len(ids := rows["pair_id"][found].unique())
    ]


@dataclass(frozen=True, eq=False, repr=False)
class ProbeCheck(Result):
    """A probe that reads without an error, and what may still mislead in it."""

    probe: Probe

    @property
    def warnings(self) -> list[str]:
        probe, unguarded = self.probe, "There are no controls, so the cost of a patch cannot be established."
        return [*_repeats(probe), *(_repeats(probe.controls) if probe.controls else [unguarded]), *probe.shortfalls]

    def headline(self) -> str:
        first, about = self.probe.rows.iloc[0], self.probe.to_dict()
        seen = "the user's message in the chat template" if self.probe.format == "chat" else "the whole prompt"
        lines = [
            f"{self.probe.name} is a valid probe.",
            *(f"Warning: {words}" for words in self.warnings),
            "Answers: " + ", ".join(f"{text} = {value:g}" for text, value in about["answers"].items()),
            f"Pair {first['pair_id']}, {first['condition']}, as {seen}:\n",
            self.probe.prompts()[0],
        ]
        return "\n".join(lines)

    def table(self) -> pd.DataFrame:
        return pd.DataFrame(
            {"part": part.name, "Δ": " − ".join(part.contrast), "pairs": part.pairs, "families": part.families}
            for part in (self.probe, *self.probe.guards)
        )

    def to_dict(self) -> dict[str, Any]:
        found = {"parts": self.table(), "warnings": self.warnings, "prompt": self.probe.prompts()[0]}
        return self.probe.to_dict() | plain(found)


def check_probe(source: Probe | str | Path) -> ProbeCheck:
    """Read a probe as every command would, without a model. A fault raises `InputError`."""
    return ProbeCheck(Probe.load(source))
