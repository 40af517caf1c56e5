"""The manual's pages, for the tests that read them. A page is named by its path below docs/.

tests/e2e/test_manual.py follows every page from top to bottom in an empty folder, as a reader would.
It needs no list of pages. What it does with a block of code depends only on how the block is written:

- A block whose first line is a comment with a file's name, such as `# app.toml`, is saved as that file.
- A `python` block that is followed by a `text` block is a program. It is saved, as `app.py` if it has no
  name, and run. It must print that text on stdout.
- In a `console` block, each line that starts with `$ ` is run, and must succeed and print the lines below it.
  Commands that only look at the cluster, such as `runtime status`, are repeated until they do.
- Any other `python` block is a fragment. A page's fragments run together, after everything else. Their
  imports, classes and functions are added to the page's first Python file. Their other statements may use
  `await`, and a `cluster` and a `supervisor` that are open.
- A block is left alone if its first line starts with `# Ray`, or if the line above it is
  `<!-- run by tests/some/test_file.py -->`. That file must name the page.
- Blocks in other languages, such as `sh`, are not run. The `runtime` commands in them must parse.

In output, `...` stands for anything that varies.

A guide must open with a program, a `console` block or a block that another test runs. Only the files that it
needs may come earlier.

To save time, the pages share one running cluster, of two nodes with four CPUs each. It stands in for a bare
`runtime.open_cluster()` or `runtime start`, and its ingress for `127.0.0.1:8000` or `localhost:8000`.
Deployments are removed after each page, but their keys stay, so give a keyed deployment a name of its own.
A page that passes any option to `open_cluster` or `runtime start` gets a real cluster of its own.
"""

import os
import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = {os.path.relpath(page, DOCS): page for page in (ROOT / "README.md", *sorted(DOCS.rglob("*.md")))}

_BLOCK = re.compile(r"^(?:<!-- run by (\S+) -->\n)?```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


class Block(NamedTuple):
    run_by: str
    language: str
    code: str

    @property
    def file_name(self):
        return (named := re.match(r"# ([\w/-]+\.\w+)\n", self.code)) and named[1]

    @property
    def is_left_alone(self):
        return bool(self.run_by) or self.code.startswith("# Ray")


def blocks(page):
    return [Block(*found) for found in _BLOCK.findall(PAGES[page].read_text())]


def examples(page, language="python"):
    return [block.code for block in blocks(page) if block.language == language]


def commands_in(session):
    """Each command of a `console` block, with the output that is shown below it."""
    return re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", session, re.MULTILINE)


def prose(page):
    return _BLOCK.sub("", PAGES[page].read_text())


def matches(shown, output):
    """Whether the output is what a page shows, in which `...` stands for anything."""
    pattern = ".*".join(map(re.escape, shown.strip().split("...")))
    return re.fullmatch(pattern, output.strip(), re.DOTALL) is not None
