"""The tutorial, followed from top to bottom: its files are written, and its commands print what it shows."""

import re
import shlex
import urllib.error
import urllib.request
from pathlib import Path

from tests.e2e.shell import PATIENCE_SECONDS, wait_until
from tests.manual import blocks
from tests.runtime.cli.conftest import command, shared_home

__all__ = ["command", "shared_home"]

ONLY_LOOKING = "runtime events", "runtime logs", "runtime tree"
ONLY_OUR_PLUGINS = {
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    "PYTEST_PLUGINS": "pytest_trio.plugin,actors.testing.fixtures",
}


def post(url, body):
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        reply = without_proxy.open(url, body.encode(), timeout=PATIENCE_SECONDS)
    except urllib.error.HTTPError as refusal:
        reply = refusal
    with reply:
        return reply.read().decode()


def test_following_it(shared_home, shell, command, monkeypatch):
    monkeypatch.chdir(shell.folder)

    def run(line):
        match shlex.split(line):
            case ["runtime", "start" | "stop"]:
                return ""  # The shared cluster stands in for the reader's.
            case ["runtime", *arguments]:
                code, output, errors = command(*arguments)
                assert code == 0, errors
                return output
            case ["curl", url, "-d", body]:
                ingress = re.search(r'"http_url": "(.*?)"', run("runtime status --json"))[1]
                return post(ingress + url.removeprefix("http://127.0.0.1:8000"), body)
            case ["pytest", *arguments]:
                return shell.python("-m", "pytest", *arguments, **ONLY_OUR_PLUGINS).succeeds()
            case ["python", script]:
                return shell.python(script, RUNTIME_HOME=str(shared_home)).succeeds()
        raise AssertionError(f"cannot run {line}")

    def check(line, shown):
        pattern = re.compile(".*".join(map(re.escape, shown.strip().split("..."))), re.DOTALL)
        if line.startswith(ONLY_LOOKING):
            # News of the kill, and the replicas' output, may still be on their way.
            wait_until(lambda: pattern.fullmatch(run(line).strip()))
        else:
            output = run(line).strip()
            assert pattern.fullmatch(output), f"$ {line}\n{output}"

    _installing, *steps = blocks("tutorial.md")
    try:
        for language, text in steps:
            if language != "console":
                Path(re.match(r"# (\S+)\n", text)[1]).write_text(text)
                continue
            for line, shown in re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", text, re.MULTILINE):
                check(line, shown)
    finally:
        command("undeploy", "speller")
