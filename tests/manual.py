"""The manual's pages, for the tests that read them."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}

_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def blocks(page):
    """Each block of code, after its language."""
    return _BLOCK.findall(PAGES[page].read_text())


def examples(page, language="python"):
    return [code for found, code in blocks(page) if found == language]


def prose(page):
    return _BLOCK.sub("", PAGES[page].read_text())
