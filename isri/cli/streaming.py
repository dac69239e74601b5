"""Several models' answers to one prompt, in columns that fill as tokens are written."""

from collections.abc import Mapping
from itertools import zip_longest

from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from isri.engine.generation import Decoding, decode
from isri.engine.model import Model
from isri.engine.packing import Ids
from isri.report.result import printable


def side_by_side(prompt: str, ids: Ids, models: Mapping[str, Model], decoding: Decoding) -> None:
    texts = dict.fromkeys(models, "")

    def table() -> Table:
        columns = [Column(label, ratio=1, overflow="fold") for label in texts]
        shown = Table(*columns, title=Text(printable(prompt)), title_justify="left", expand=True)
        shown.add_row(*(Text(printable(text)) for text in texts.values()))
        return shown

    with Live(table(), auto_refresh=False) as live:
        for steps in zip_longest(*(decode(model, [ids], decoding) for model in models.values())):
            for (label, model), step in zip(models.items(), steps, strict=True):
                texts[label] = texts[label] if step is None else model.text(step[1])
            live.update(table(), refresh=True)
    if not live.console.is_terminal:
        print()
