"""Each link in the docs, and each page that the product names, leads to a file and a heading that exist."""

import re

from tests.support.cache import CHECKOUT

DOCS = CHECKOUT / "docs"


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)


def anchors(page):
    """The page's headings, as GitHub names them in an address."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(link, page):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    return target.exists() and (not anchor or anchor in anchors(target))


def test_each_relative_link_resolves():
    pages = [CHECKOUT / "README.md", CHECKOUT / "CHANGELOG.md", *DOCS.rglob("*.md")]
    links = [(link, page) for page in pages for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page))]
    assert links
    assert [found for found in links if not resolves(*found)] == []


def test_each_page_that_the_product_names_exists():
    files = [*(CHECKOUT / "config.d").glob("*.conf"), *(CHECKOUT / "condor_gpu_monitor").rglob("*.py")]
    named = {link for file in files for link in re.findall(r"\bdocs/[\w/-]+\.md[#\w-]*", file.read_text())}
    assert named
    assert [link for link in named if not resolves(link, CHECKOUT / "README.md")] == []
