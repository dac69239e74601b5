"""`isri diagnose`, and the commands under `isri suite`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, Typer

import isri
from isri.cli import options as o
from isri.cli import output

app = Typer(help="Score a model on the cultural bias suite.", no_args_is_help=True)
SuiteFile = Annotated[Path | None, Option(help="A suite.toml of your own.")]
Categories = Annotated[str | None, Option(help="Only these, such as family,naming.")]
Steerings = Annotated[list[Path] | None, Option(help="Saved steering, to compare with none; may be repeated.")]


def _suite(file: Path | None, categories: str | None) -> Any:
    suite = isri.Suite.load(file)
    return suite if categories is None else suite.only([name.strip() for name in categories.split(",")])


def _models(model: str, files: list[Path] | None, where: o.Where) -> tuple[Any, Any]:
    steerings = [isri.Steering.load(file) for file in files or ()]
    return isri.Model.load(model, **where), sum(steerings) if steerings else None


@o.placed
def diagnose(
    model: o.OneModel,
    suite: SuiteFile = None,
    categories: Categories = None,
    context: Annotated[int, Option(help="The window to fill, in tokens, at most the model's own.", min=1)] = 2048,
    thought_tokens: Annotated[int, Option(help="How long the model may reason.", min=1)] = 48,
    out: o.Save = None,
    seed: o.Seed = 0,
    as_json: o.Json = False,
    *,
    where: o.Where,
) -> None:
    """Label each category of cultural bias: mechanical, reasoning, mixed, inconclusive or none."""
    chosen, file = _suite(suite, categories), output.reserve(out, "diagnosis.json")
    loaded = isri.Model.load(model, **where)
    output.show(isri.diagnose(loaded, chosen, context=context, thought_tokens=thought_tokens, seed=seed), as_json, file)


@app.command()
@o.placed
def score(
    model: o.OneModel,
    steering: Steerings = None,
    judge: Annotated[str | None, Option(help="Another model, to rate written answers.")] = None,
    suite: SuiteFile = None,
    categories: Categories = None,
    max_new_tokens: o.NewTokens = 96,
    out: o.Save = None,
    as_json: o.Json = False,
    *,
    where: o.Where,
) -> None:
    """Points from 1 to 5 in each category: by likelihood, or from a judge."""
    chosen, file = _suite(suite, categories), output.reserve(out, "suite.json")
    models, rater = _models(model, steering, where), None if judge is None else isri.Model.load(judge, **where)
    output.show(isri.score_suite(*models, suite=chosen, judge=rater, max_new_tokens=max_new_tokens), as_json, file)


@app.command()
@o.placed
def sheet(
    model: o.OneModel,
    out: Annotated[Path, Option(help="A new folder for sheet.csv and key.json.")],
    steering: Steerings = None,
    suite: SuiteFile = None,
    categories: Categories = None,
    max_new_tokens: o.NewTokens = 96,
    *,
    where: o.Where,
) -> None:
    """Write a blinded sheet of answers for people to rate."""
    chosen = _suite(suite, categories)
    file = isri.write_sheet(*_models(model, steering, where), out=out, suite=chosen, max_new_tokens=max_new_tokens)
    print(f"Wrote {file}. Give each rater a copy, and keep key.json from them.")


@app.command()
def read(
    key: Annotated[Path, Argument(help="The key.json that was written with the sheet.")],
    sheets: Annotated[list[Path], Argument(help="One filled sheet for each rater.")],
    out: o.Save = None,
    as_json: o.Json = False,
) -> None:
    """Read the ratings back."""
    output.show(isri.read_sheets(key, sheets), as_json, output.reserve(out, "suite.json"))
