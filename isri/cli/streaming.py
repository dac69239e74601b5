"""Several models' answers to one prompt, in columns that fill as tokens are written."""

import json
from collections.abc import Mapping
from itertools import zip_longest

import pandas as pd
from rich.console import Console
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from isri.engine.generation import Decoding, decode
from isri.engine.model import Model
from isri.engine.packing import Ids
from isri.escaping import printable


def _table(prompt: str, texts: Mapping[str, str]) -> Table:
    columns = [Column(label, ratio=1, overflow="fold") for label in texts]
    shown = Table(*columns, title=Text(printable(prompt)), title_justify="left", expand=True)
    shown.add_row(*(Text(printable(text)) for text in texts.values()))
    return shown


def show_samples(samples: pd.DataFrame) -> None:
    for row in samples.to_dict("records"):
        Console().print(_table(row.pop("prompt"), row))


def side_by_side(prompt: str, ids: Ids, models: Mapping[str, Model], decoding: Decoding) -> None:
    texts = dict.fromkeys(models, "")
    with Live(_table(prompt, texts), auto_refresh=False) as live:
        for steps in zip_longest(*(decode(model, [ids], decoding) for model in models.values())):
            for (label, model), step in zip(models.items(), steps, strict=True):
                texts[label] = texts[label] if step is None else model.text(step[1])
            live.update(_table(prompt, texts), refresh=True)
    if not live.console.is_terminal:
        print()


def answer(
    prompts: list[str], models: Mapping[str, Model], decoding: Decoding, chat: bool | None, as_json: bool
) -> None:
    *_, model = models.values()
    encoded = model.encode(prompts, chat=chat, today=True)
    if as_json:
        written = {label: each.complete(encoded, decoding) for label, each in models.items()}
        print(json.dumps({"prompts": prompts} | written, indent=2))
        return
    for prompt, ids in zip(prompts, encoded, strict=True):
        side_by_side(prompt, ids, models, decoding)
