"""Progress and notices, on stderr so that stdout holds results alone."""

import sys

from tqdm import tqdm

from isri.escaping import printable


def bar(label: str | None, total: int) -> tqdm:
    """A bar that appears once a step has taken two seconds; none without a label."""
    if label is None:
        return tqdm(disable=True)
    return tqdm(
        desc=printable(label), total=total, delay=2, mininterval=0.5 if sys.stderr.isatty() else 10, leave=False
    )


def notice(message: str) -> None:
    tqdm.write(printable(message), file=sys.stderr)
