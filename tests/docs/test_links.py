"""Every link in the docs leads somewhere, and so does every page that the code names."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
CODE = ("csrc", "examples", "launcher", "plugin", "scripts", "tests")


def prose(page):
    return re.sub(r"(?ms)^ *```.*?^ *```$", "", page.read_text())


def links_in(page):
    """The file and the anchor, which may be empty, of each link within the repository."""
    for link in re.findall(r"\]\(([^)]+)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        if "://" not in link:
            path, _, anchor = link.partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


def anchors_in(page):
    """The anchors that GitHub gives to the page's headings."""
    headings = re.findall(r"(?m)^#+ (.+)$", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    broken = [
        f"{path.relative_to(ROOT)}#{anchor}"
        for path, anchor in links_in(page)
        if not path.exists() or (anchor and anchor not in anchors_in(path))
    ]
    assert not broken


def test_the_pages_that_the_code_names_exist():
    files = (path for folder in CODE for path in (ROOT / folder).rglob("*"))
    named = {
        (str(path.relative_to(ROOT)), page)
        for path in files
        if path.is_file() and path.suffix not in (".pyc", ".so")
        for page in re.findall(r"\bdocs/[\w/-]+\.md\b", path.read_text(errors="ignore"))
    }
    assert named
    assert not [(path, page) for path, page in named if not (ROOT / page).exists()]


def test_the_index_lists_every_page():
    index = ROOT / "docs/README.md"
    listed = {index, *(path for path, _ in links_in(index))}
    assert not set(ROOT.glob("docs/**/*.md")) - listed
