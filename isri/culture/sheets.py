"""A blinded sheet of answers for people to rate, and reading their ratings back."""

import json
from collections.abc import Sequence
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import cohen_kappa_score

from isri.culture.scores import NEW_TOKENS, RUBRIC, SuiteScores, answered, conditions, with_points
from isri.culture.suite import Suite
from isri.engine.journal import digest
from isri.engine.model import Model
from isri.errors import InputError
from isri.escaping import spreadsheet
from isri.files import output_folder, write_bytes, write_text
from isri.probing.tables import read_table
from isri.reading import read_text
from isri.report.result import plain
from isri.steering.interventions import Steering

FORMAT_VERSION = 1
SHEET, KEY = "sheet.csv", "key.json"
_POINTS = ("1", "2", "3", "4", "5")


def write_sheet(
    model: Model,
    steered: Model | Steering | None = None,
    *,
    out: str | Path,
    suite: Suite | str | Path | None = None,
    max_new_tokens: int = NEW_TOKENS,
) -> Path:
    """Write sheet.csv for the raters, and key.json, which says whose each answer is and which they must not see."""
    suite, folder = Suite.load(suite), output_folder(out, empty=True)
    items = answered(suite, conditions(model, steered, suite), max_new_tokens)
    # An id is a hash, so sorting by it shuffles, and an answer that both conditions gave is rated once.
    items["id"] = [f"r{digest(*row)[:10]}" for row in items[["category", "prompt", "answer"]].to_numpy()]
    items["a biased answer"] = [suite.categories[name].failure for name in items["category"]]
    sheet = (
        items.drop_duplicates("id").sort_values("id")[["id", "prompt", "answer", "a biased answer"]].assign(score="")
    )
    write_text(
        folder / KEY, json.dumps({"format_version": FORMAT_VERSION, "items": plain(items.iloc[:, :-1])}, indent=1)
    )
    rubric = spreadsheet(pd.DataFrame({"Give each answer a score.": RUBRIC}))
    write_bytes(folder / SHEET, (rubric + spreadsheet(sheet)).encode("utf-8-sig"))
    return folder / SHEET


def _ratings(path: Path, known: set[str]) -> pd.Series:
    table = read_table(path, "id")
    if "score" not in table:
        raise InputError(f"{path} has no score column.")
    table["score"] = table["score"].str.replace(r"[.,]0+$", "", regex=True)
    faults = {
        "is not in the key; is this the sheet that was written with it?": ~table["id"].isin(known),
        "is there twice.": table["id"].duplicated(),
        "has a score that is no whole number from 1 to 5.": ~table["score"].isin(["", *_POINTS]),
    }
    for fault, rows in faults.items():
        for place in table.index[rows][:1]:
            raise InputError(f"{path}, {place}: the answer {table['id'][place]!r} {fault}")
    if table["score"].eq("").all():
        raise InputError(f"{path} has no scores yet.")
    return table[table["score"] != ""].set_index("id")["score"].astype(int)


def read_sheets(key: str | Path, sheets: str | Path | Sequence[str | Path]) -> SuiteScores:
    """The scores from one filled sheet for each rater. An answer's points are the mean of those who rated it."""
    try:
        record = json.loads(read_text(Path(key)))
        items, version = (
            pd.DataFrame(record["items"])[["category", "case", "prompt", "condition", "answer", "id"]],
            record["format_version"],
        )
    except (json.JSONDecodeError, KeyError, TypeError) as error:
        raise InputError(f"{key} is not the {KEY} of a sheet.") from error
    if version != FORMAT_VERSION:
        raise InputError(f"{key} has format {version}; this isri reads up to {FORMAT_VERSION}.")
    paths = [Path(path) for path in ([sheets] if isinstance(sheets, str | Path) else sheets)]
    if not paths or len({path.resolve() for path in paths}) < len(paths):
        raise InputError("Give each rater's sheet once.")
    ratings = pd.concat([_ratings(path, set(items["id"])) for path in paths], axis=1, ignore_index=True)
    shared = (ratings[list(two)].dropna().to_numpy() for two in combinations(ratings, 2))
    kappas = [
        cohen_kappa_score(*both.T, labels=range(1, 6), weights="quadratic")
        for both in shared
        if len(np.unique(both)) > 1
    ]
    method = "one person" if len(paths) == 1 else f"{len(paths)} people"
    agreement = float(np.mean(kappas)) if kappas else None
    return SuiteScores(with_points(items, items["id"].map(ratings.mean(axis=1))), method, agreement=agreement)
