"""Every example of the README and the manual. The walk-through and the Ray commands have tests of their own."""

import re
import shlex

import pytest
from examples import ROOT, blocks, start_benchmark

PAGES = ["README.md", *(f"docs/{path.name}" for path in sorted((ROOT / "docs").glob("*.md")))]
WITH_EXAMPLES = [page for page in PAGES if blocks(page) and page != "docs/walkthrough.md"]
IN_PASSING = re.findall(r"`python (benchmarks/.*?)`", "".join((ROOT / page).read_text("utf-8") for page in PAGES))


@pytest.mark.parametrize(
    "page",
    [pytest.param(page, marks=pytest.mark.long) if page == "docs/results.md" else page for page in WITH_EXAMPLES],
)
def test_a_pages_examples_run(example, page):
    for language, text in blocks(page):
        if "--ray" not in text:
            example(language, text)


@pytest.mark.parametrize("line", IN_PASSING)
def test_a_benchmark_that_is_named_in_passing_starts(line):
    start_benchmark(shlex.split(line))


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
