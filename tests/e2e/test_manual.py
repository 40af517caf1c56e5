"""The code in the README, and the first example of each page about the cluster, runs as it is written."""

import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

AROUND = """
import math, os, trio, runtime
from tests.runtime.cast import Counter

async def main():
    async with runtime.connect() as cluster:
{example}
    print("done")

trio.run(main)
"""


def first_example(page):
    return re.search(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[1]


def output_of(*arguments):
    done = subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_first_application(tmp_path, no_leaks):
    (tmp_path / "app.py").write_text(first_example("README.md"))
    assert output_of(tmp_path / "app.py") == "Hello, world!\n"


@pytest.mark.parametrize("page", ["cluster.md", "environments.md", "serving.md", "tasks.md"])
def test_pages(page, shared_cluster, monkeypatch, no_leaks):
    monkeypatch.setenv("RUNTIME_HOME", str(shared_cluster.home.path))
    example = textwrap.indent(first_example(f"docs/{page}"), " " * 8)
    assert output_of("-c", AROUND.format(example=example)) == "done\n"
