"""Every example of the README and the manual. The walk-through and the Ray commands have tests of their own."""

import re

import pytest
import typer
from examples import ROOT, blocks, commands

from isri.cli import app
from isri.evaluation.flags import Flags

PAGES = ["README.md", *(f"docs/{path.name}" for path in sorted((ROOT / "docs").glob("*.md")))]
RECORDS = ["docs/results.md", "docs/benchmarks.md"]  # their commands take hours, and say how each figure was made
WITH_EXAMPLES = [page for page in PAGES if blocks(page) and page not in (*RECORDS, "docs/walkthrough.md")]


@pytest.mark.parametrize("page", WITH_EXAMPLES)
def test_a_pages_examples_run(example, page):
    for language, text in blocks(page):
        if "--ray" not in text:
            example(language, text)


@pytest.mark.parametrize("page", RECORDS)
def test_the_commands_behind_the_figures_are_those_of_todays_programs(page):
    lines = [words for _, text in blocks(page) for words in commands(text.replace("$PAIR", "a b")) if words[1:]]
    assert len(lines) > 5
    for program, *words in lines:
        if program == "python":
            script = (ROOT / words[0]).read_text(encoding="utf-8")
            assert all(f'"{word}"' in script for word in words if word.startswith("--"))
            continue
        command = typer.main.get_command(app)
        while hasattr(command, "commands"):
            command = command.get_command(None, words.pop(0))
        given = command.make_context("isri", words).params
        assert "words" not in given or Flags(given["words"]).models


@pytest.mark.parametrize("page", [*PAGES, "CHANGELOG.md"])
def test_every_block_says_its_language_and_every_link_leads_somewhere(page):
    text = (ROOT / page).read_text(encoding="utf-8")
    assert 2 * len(blocks(page)) == text.count("```") and {kind for kind, _ in blocks(page)} <= {
        "python",
        "sh",
        "toml",
        "text",
    }
    for path, anchor in re.findall(r"\]\(([^):#]*)(?:#([^)]*))?\)", text):
        target = (ROOT / page).parent / path if path else ROOT / page
        headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE) if anchor else []
        assert target.exists() and anchor in [
            "",
            *(re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings),
        ]


def test_the_readme_lists_every_page():
    assert all(f"({page})" in (ROOT / "README.md").read_text(encoding="utf-8") for page in PAGES[1:])
