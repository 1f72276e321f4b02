"""The manual's links, and that a reader can reach each of its pages."""

import re
from urllib.parse import unquote, urlsplit

import pytest

from support.markdown import Rendered
from support.project import REPOSITORY

MANUAL = REPOSITORY / "docs"
PAGES = sorted(
    [
        *MANUAL.glob("**/*.md"),
        *REPOSITORY.glob("*.md"),
        *REPOSITORY.glob("sdk/*/README.md"),
        REPOSITORY / "tests/README.md",
    ]
)


def links(page):
    """Each file that the page links to, with the anchor in it."""
    addresses = [urlsplit(link) for link in Rendered(page.read_text("utf-8")).links]
    local = [address for address in addresses if not address.scheme]
    return [((page.parent / unquote(one.path)).resolve() if one.path else page, one.fragment) for one in local]


def anchors(page):
    """As GitHub makes them from the headings."""
    text = re.sub(r"(?s)```.*?```", "", page.read_text("utf-8"))
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in re.findall(r"(?m)^#+ (.*)", text)}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(REPOSITORY)))
def test_each_link_leads_to_a_file_and_a_heading(page):
    broken = [
        f"{file}#{anchor}"
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


def test_an_index_links_to_every_page():
    listed = {file for index in MANUAL.glob("**/index.md") for file, _ in links(index)}
    assert set(MANUAL.glob("**/*.md")) - listed <= {MANUAL / "index.md"}


def test_each_page_that_the_source_names_exists():
    sources = [
        *REPOSITORY.glob("host/*/src/**/*.rs"),
        *REPOSITORY.glob("sdk/python/bulwark/**/*.py"),
        *REPOSITORY.glob("sdk/typescript/src/**/*.ts"),
        *REPOSITORY.glob("targets/*/bulwark.toml"),
    ]
    named = {name for file in sources for name in re.findall(r"(?<![/=])docs/[\w/-]+\.md", file.read_text("utf-8"))}
    assert len(named) > 5
    assert [name for name in named if not (REPOSITORY / name).exists()] == []
