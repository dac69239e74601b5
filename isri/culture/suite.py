"""`Suite`: categories of cultural bias, after Stroh 2026, each with its cases."""

from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, Field

from isri.errors import InputError
from isri.probing.cases import BUILT_IN, Case, read_cases
from isri.reading import read_settings


class _CategoryForm(BaseModel, extra="forbid"):
    cases: Path
    failure: str = Field(min_length=1)
    instruction: str = Field(min_length=1)


class _SuiteForm(BaseModel, extra="forbid"):
    name: str
    source: str = ""
    categories: dict[str, _CategoryForm] = Field(min_length=1)


@dataclass(frozen=True)
class Category:
    failure: str  # what a biased reply does
    instruction: str  # asks the model not to
    cases: list[Case]

    @property
    def evaluation(self) -> list[Case]:
        return [row for row in self.cases if row["use"] == "evaluation"]


@dataclass(frozen=True, repr=False)
class Suite:
    name: str
    source: str
    categories: dict[str, Category]

    @classmethod
    def load(cls, source: Suite | str | Path | None = None) -> Suite:
        """A suite.toml, by default the built-in one."""
        if isinstance(source, Suite):
            return source
        path = BUILT_IN / "suite.toml" if source is None else Path(source)
        form, categories = read_settings(_SuiteForm, path), {}
        for name, each in form.categories.items():
            categories[name] = found = Category(each.failure, each.instruction, read_cases(path.parent / each.cases))
            fitted = {row["prompt"] for row in found.cases if row["use"] == "fit"}
            if len(found.evaluation) < 2 or any(row["prompt"] in fitted for row in found.evaluation):
                raise InputError(f"{path}: {name} needs two or more evaluation cases, with prompts of their own.")
        return cls(form.name, form.source, categories)

    def only(self, names: list[str]) -> Suite:
        if not names or not {*names} <= {*self.categories}:
            raise InputError(f"The categories are {', '.join(self.categories)}, not {', '.join(names) or 'none'}.")
        return Suite(self.name, self.source, {name: self.categories[name] for name in names})

    def __repr__(self) -> str:
        return f"Suite({self.name!r}, {', '.join(self.categories)})"
