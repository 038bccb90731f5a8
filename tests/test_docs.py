"""The manual's links, anchors and paths lead somewhere."""

import re
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text(encoding="utf-8"))


def anchors(page):
    """As GitHub makes them from headings. One that repeats gets a number."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    slugs = Counter(re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings)
    return {*slugs, *(f"{slug}-{n}" for slug, count in slugs.items() for n in range(1, count))}


def links(page):
    targets = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose(page)))
    return [target for target in targets if "://" not in target]


def resolves(link, start):
    """`start` is the page that holds the link."""
    name, _, anchor = link.partition("#")
    target = start.parent / name if name else start
    return target.exists() and (not anchor or anchor in anchors(target))


def test_a_broken_link_or_anchor_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# The `cpu` backend, too\n```sh\n# Comment\n```\n"
        "[a](#the-cpu-backend-too) [`b`](page.md) [c](page.md#comment) [d](gone.md) `[e](code)`"
    )
    assert [link for link in links(page) if not resolves(link, page)] == [
        "page.md#comment",
        "gone.md",
    ]


@each_page
def test_links_and_anchors_resolve(page):
    assert [link for link in links(page) if not resolves(link, page)] == []


def test_the_readme_lists_every_page():
    listed = {ROOT / link.partition("#")[0] for link in links(PAGES[0])}
    assert set(PAGES[1:]) <= listed


def test_source_files_that_the_manual_names_exist():
    """A page may give only the end of a path."""
    tree = [f"/{path}" for top in ("mag", "tests", "bench") for path in (ROOT / top).rglob("*")]
    named = {
        (page.name, name)
        for page in PAGES
        for name in re.findall(r"[\w/]+\.(?:py|metal)\b", page.read_text(encoding="utf-8"))
        if "NAME" not in name
    }
    ends = {(page, "/" + name.lstrip("/")) for page, name in named}
    assert {(page, end) for page, end in ends if not any(p.endswith(end) for p in tree)} == set()


def test_pages_that_the_code_names_exist():
    sources = [ROOT / "Makefile", *(ROOT / "mag").rglob("*.py"), *(ROOT / "bench").rglob("*.py")]
    named = {
        link
        for source in sources
        for link in re.findall(r"\bdocs/\w+\.\w+(?:#[\w-]+)?", source.read_text(encoding="utf-8"))
    }
    assert named and [link for link in named if not resolves(link, PAGES[0])] == []
