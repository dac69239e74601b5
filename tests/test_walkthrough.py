"""docs/walkthrough.md, run as it is written."""

import re
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[1] / "docs"


@pytest.mark.real
@pytest.mark.long
def test_the_walk_through(tmp_path, monkeypatch):
    (tmp_path / "docs").symlink_to(DOCS)
    monkeypatch.chdir(tmp_path)
    blocks, names = re.findall(r"```python\n(.*?)```", (DOCS / "walkthrough.md").read_text("utf-8"), re.DOTALL), {}
    exec("\n".join(blocks), names)
    assert names["week"].loss_after.value < names["week"].loss_before.value
    assert names["miles"].gate["checks"][0]["passed"], "it is rejected for its harm, although it helps on its own cases"
    assert names["replies"][0].text != names["replies"][1].text
