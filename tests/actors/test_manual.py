"""The examples in the manual's pages about actors run as they are written."""

import ast
import re
from pathlib import Path

import pytest
import trio

import actors

DOCS = Path(__file__).parents[2] / "docs"


def examples(page):
    return re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


async def test_examples(supervisor, network, clock):
    names = {"__name__": __name__, "actors": actors, "pytest": pytest, "trio": trio}
    await eval(compile(examples("actors.md")[0], "actors.md", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names)
    for example in examples("testing.md")[:2]:
        exec(example, names)
    await names["test_restart"](supervisor, clock)
    await names["test_partition"](network, clock)
