"""The manual's Python runs as it is written."""

import ast
import subprocess
import sys

import pytest

from tests.manual import PAGES, ROOT, examples

WHOLE_PROGRAMS = "asgi.md", "asyncio.md", "from-ray.md", "models.md", "programs.md"
"""A block that begins with imports starts a program, and others add to it."""
SNIPPETS = (
    "cluster.md",
    "environments.md",
    "gangs.md",
    "ingress.md",
    "scaling.md",
    "serving.md",
    "sharing.md",
    "tasks.md",
    "values.md",
)
"""They take a `cluster` and the usual imports for granted."""
RUN_ELSEWHERE = {
    "README.md": 1,
    "actors.md": 2,  # tests/actors/test_manual.py
    "testing.md": 4,  # The same, and tests/runtime/testing/test_simulated_cluster.py
    "grpc.md": 1,  # tests/runtime/ingress/test_grpc_streams.py
    "guarantees.md": 1,  # tests/test_guarantees.py
    "jobs.md": 1,  # tests/runtime/cli/test_job.py
    "keyed.md": 1,  # tests/runtime/worker/keyed/test_deployments.py
    "observing.md": 1,  # tests/runtime/client/observe/test_request_ids.py
    "rollouts.md": 1,  # tests/runtime/cli/test_rollouts.py
    "store.md": 1,  # tests/runtime/store/test_commands.py
    "tutorial.md": 5,  # tests/e2e/test_tutorial.py
}

IMPORTS = """
import math, os, trio, actors, runtime
from tests.runtime.cast import Counter
"""
MAIN = """
async def main():
    async with runtime.connect() as cluster:
        try:
            for page in {pages}:
                await page(cluster)
        finally:
            for deployment in (await cluster.status()).deployments:
                await cluster.undeploy(deployment.name)
    print("done")

if __name__ == "__main__":
    trio.run(main)
"""


def output_of(*arguments):
    done = subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def run(shared_cluster, tmp_path, monkeypatch, no_leaks):
    """Runs a script beside the shared cluster, and gives its output."""
    monkeypatch.setenv("RUNTIME_HOME", str(shared_cluster.home.path))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))

    def run(program):
        (tmp_path / "app.py").write_text(program)
        return output_of(tmp_path / "app.py")

    return run


def test_no_page_has_python_that_no_test_runs():
    counts = {page: len(examples(page)) for page in PAGES if page not in (*WHOLE_PROGRAMS, *SNIPPETS)}
    assert {page: count for page, count in counts.items() if count} == RUN_ELSEWHERE


def test_the_first_application(tmp_path, no_leaks):
    (tmp_path / "app.py").write_text(*examples("README.md"))
    assert output_of(tmp_path / "app.py") == "Hello, world!\n"


@pytest.mark.parametrize("page", WHOLE_PROGRAMS)
def test_the_programs_run(page, run):
    programs = []
    for block in examples(page):
        if block.startswith("import "):
            programs.append(block)
        elif not block.startswith("# Ray"):
            programs[-1] += block
    assert programs
    for program in programs:
        run(program)


def test_the_snippets_run(run):
    script, functions = ast.parse(IMPORTS), []
    for page in SNIPPETS:
        functions.append(f"in_{page.removesuffix('.md')}")
        [function] = ast.parse(f"async def {functions[-1]}(cluster): pass").body
        for statement in ast.parse("".join(examples(page))).body:
            # Workers import a class from the top of its file.
            is_definition = isinstance(statement, ast.ClassDef | ast.Import | ast.ImportFrom)
            (script if is_definition else function).body.append(statement)
        script.body.append(function)
    assert run(ast.unparse(script) + MAIN.format(pages=", ".join(functions))).endswith("done\n")
