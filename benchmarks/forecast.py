"""Geometry beside the causal forecast: how often each foretells whether ablating a direction moves a task's score."""

import json
import random
import tempfile
import tomllib
from itertools import product
from pathlib import Path
from typing import Any

from common import INSTRUCT, parser

import isri

PAIRS, SCORED = 200, 50


def filled(frames: list[str], cues: list[list[str]], lists: dict[str, list[str]]) -> list[tuple[str, ...]]:
    """Every row's text under each of its cues, in a seeded order."""
    rows = set()
    for frame, sides in product(frames, cues):
        slots = [name for name in lists if f"{{{name}}}" in frame]
        for words in product(*(lists[name] for name in slots)):
            rows.add(tuple(frame.format(cue=cue, **dict(zip(slots, words, strict=True))) for cue in sides))
    return random.Random(0).sample(sorted(rows), len(rows))


def predicted(model: isri.Model, name: str, task: dict[str, Any], lists: dict[str, list[str]], cued: bool) -> Any:
    """The direction, the forecast and the outcome each come from rows of their own."""
    rows = filled(task["frames"], task["cues"], lists)
    scored = [
        {"prompt": text + task["ending"], "positive": task["answers"][side], "negative": task["answers"][1 - side]}
        | {"family": number}
        for number, row in enumerate((rows if cued else filled([task["uncued"]], [[""]], lists))[: 2 * SCORED])
        for side, text in enumerate(row)
    ]
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / f"{name}.json").write_text(json.dumps(scored))
        options = {"task": isri.steering.load_task(path, format="plain"), "asymmetric": task.get("asymmetric", False)}
    return isri.steering.predict(model, *zip(*rows[2 * SCORED :][:PAIRS], strict=True), validate=True, **options)


def main() -> None:
    options = parser(__doc__)
    options.add_argument("models", nargs="*", default=[INSTRUCT, "openai-community/gpt2"])
    args, found = options.parse_args(), {True: [], False: []}
    suite = tomllib.loads(Path(__file__).with_name("forecast_tasks.toml").read_text())
    for model in (isri.Model.load(name, dtype=args.dtype, device=args.device) for name in args.models):
        for (name, task), cued in product(suite["tasks"].items(), found):
            found[cued].append(case := predicted(model, name, task, suite["lists"], cued))
            tried = ", ".join(f"{key} {value.value:+.3f}" for key, value in case.validation.items())
            shape = f"cosine {case.geometry.cosine:.3f}, σ {case.geometry.sigma:.3f}"
            print(
                f"{model.name}, {name}{', uncued' * (not cued)}: {shape}, forecast {case.forecast:+.3f}; {tried}",
                flush=True,
            )
    for title, cases in (("Cued", found[True]), ("Uncued", found[False]), ("All", found[True] + found[False])):
        print(f"\n{title}\n{isri.steering.scoreboard(cases)}")


if __name__ == "__main__":
    main()
