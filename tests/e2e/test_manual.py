"""Each page of the manual is followed from top to bottom, and prints what it shows. See tests/manual.py."""

import ast
import itertools
import json
import os
import re
import shlex
import shutil
from pathlib import Path

import pytest

from tests.e2e.shell import FREE_PORTS, RUNTIME, wait_until
from tests.manual import PAGES, ROOT, blocks, commands_in, matches
from tests.runtime.cli.conftest import command, shared_home

__all__ = ["command", "shared_home"]

ONLY_LOOKING = tuple(f"runtime {each}" for each in ("events", "inspect", "keys", "logs", "status", "tree"))
ONLY_OUR_PLUGINS = {
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    "PYTEST_PLUGINS": "pytest_trio.plugin,actors.testing.fixtures,runtime.testing.fixtures",
}
USUAL_INGRESS = re.compile(r"(http://)?(127\.0\.0\.1|localhost):8000")
AROUND_FRAGMENTS = """
import trio, actors, runtime

async def run_fragments(cluster, supervisor):
    pass

async def open_for_fragments():
    async with runtime.connect() as cluster, actors.open_supervisor() as supervisor:
        await run_fragments(cluster, supervisor)
    print("done")

if __name__ == "__main__":
    trio.run(open_for_fragments)
"""


def steps_of(page):
    """Each block that is acted on, as (kind, block, the output that is shown after it)."""
    for block, after in itertools.pairwise([*blocks(page), None]):
        if block.is_left_alone:
            continue
        if block.language == "python" and after and after.language == "text":
            yield "program", block, after.code
        elif block.language == "console":
            yield "commands", block, None
        elif block.file_name:
            yield "file", block, None
        elif block.language == "python":
            yield "fragment", block, None


def join_fragments(first_file, fragments):
    """A script with the definitions of the page's first Python file, which runs the fragments."""
    definition = ast.Import | ast.ImportFrom | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef
    top = [each for each in ast.parse(first_file).body if isinstance(each, definition | ast.Assign)]
    imports, function, *main = ast.parse(AROUND_FRAGMENTS).body
    for statement in ast.parse("".join(fragments)).body:
        # Workers import a class or a function from the top level of its file.
        (top if isinstance(statement, definition) else function.body).append(statement)
    return ast.unparse(ast.Module([imports, *top, function, *main], []))


class Reader:
    """Types what a page says into a shell."""

    def __init__(self, shell, command, monkeypatch):
        self._shell, self._command, self._monkeypatch = shell, command, monkeypatch

    def save(self, name, code):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(re.sub(r"(runtime\.(?:\w+\.)?)open_cluster\(\)", r"\1connect()", code))

    def check(self, line, shown):
        if line.startswith(ONLY_LOOKING):
            # The news that the page shows may still be on its way.
            wait_until(lambda: matches(shown, self.run(line)))
        else:
            output = self.run(line)
            assert matches(shown, output), f"$ {line}\n{output}"

    def run(self, line):
        match shlex.split(line, comments=True):
            case ["runtime", "start" | "stop"]:
                return ""  # The shared cluster stands in for the reader's, and `shell` stops any other.
            case ["runtime", "start", *options]:
                self._monkeypatch.setenv("RUNTIME_HOME", str(self._shell.home))
                return self._shell.runtime("start", *FREE_PORTS, *options).succeeds()
            case ["runtime", *arguments] if not re.search(r"[|$>]", line):
                code, output, errors = self._command(*arguments)
                assert code == 0, errors
                return output
            case [("curl" | "grpcurl") as tool, *_] if not shutil.which(tool):
                pytest.skip(f"{tool} is not installed")
        if USUAL_INGRESS.search(line):
            line = USUAL_INGRESS.sub(self._status()["http_url"], line)
        variables = {"RUNTIME_HOME": os.environ["RUNTIME_HOME"], "no_proxy": "*", **ONLY_OUR_PLUGINS}
        variables["PATH"] = f"{RUNTIME.parent}:{os.environ['PATH']}"
        return self._shell.launch("bash", "-c", line, **variables).succeeds()

    def undeploy_all(self):
        for deployment in self._status()["deployments"]:
            self.run(f"runtime undeploy {deployment['name']}")

    def _status(self):
        return json.loads(self.run("runtime status --json"))


@pytest.fixture
def reader(running_store, shared_home, shell, command, monkeypatch):
    monkeypatch.chdir(shell.folder)
    reader = Reader(shell, command, monkeypatch)
    yield reader
    reader.undeploy_all()


@pytest.mark.parametrize("page", [page for page in PAGES if any(steps_of(page))])
def test_following_a_page(page, reader):
    python_files, fragments = [], []
    for kind, block, shown in steps_of(page):
        if kind == "fragment":
            fragments.append(block.code)
        elif kind == "commands":
            for line, lines in commands_in(block.code):
                reader.check(line, lines)
        else:
            name = block.file_name or "app.py"
            reader.save(name, block.code)
            if block.language == "python":
                python_files.append(block.code)
            if kind == "program":
                reader.check(f"python {name}", shown)
    if fragments:
        reader.undeploy_all()
        reader.save("fragments.py", join_fragments("".join(python_files[:1]), fragments))
        reader.check("python fragments.py", "...done")


@pytest.mark.parametrize("page", [page for page in PAGES if page.startswith("guides/")])
def test_a_guide_opens_with_a_program_and_its_output(page):
    kinds = {block: kind for kind, block, _ in steps_of(page)}
    steps = ("run elsewhere" if block.run_by else kinds.get(block) for block in blocks(page))
    first = next((kind for kind in steps if kind not in (None, "file")), None)
    assert first in ("program", "commands", "run elsewhere")


def test_a_block_that_is_run_elsewhere_names_a_test_that_reads_its_page():
    for page in PAGES:
        for test in {block.run_by for block in blocks(page)} - {""}:
            assert page in (ROOT / test).read_text(), (page, test)
