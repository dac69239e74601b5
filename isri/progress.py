"""Progress and notices, on stderr so that stdout holds results alone."""

import sys

from tqdm import tqdm


def bar(label: str | None, total: int) -> tqdm:
    """A bar that appears once a step has taken two seconds; none without a label."""
    if label is None:
        return tqdm(disable=True)
    return tqdm(desc=label, total=total, delay=2, mininterval=0.5 if sys.stderr.isatty() else 10, leave=False)


def notice(message: str) -> None:
    tqdm.write(message, file=sys.stderr)
