"""Rollouts from the command line, application files and scripts, with real processes."""

import json
import os
import re
import time
import urllib.error
from collections import Counter

import pytest

from tests.e2e.shell import output_of, post, wait_until

APP = """
import asyncio, threading, pydantic, actors, runtime

class Limits(pydantic.BaseModel):
    most: int

class Model(actors.Actor):
    version = "{version}"

    def __init__(self, broken: bool = False):
        assert not broken, "the weights are corrupt"
        self.most = None

    def reconfigure(self, config: Limits):
        self.most = config.most

    @runtime.endpoint
    async def ask(self, number: int = 0) -> str:
        assert self.version != "bad"
        return f"{{self.version}} {{self.most}}"

class OnAsyncio(Model, loop="asyncio"):
    async def reconfigure(self, config: Limits):
        await asyncio.sleep(0)
        self.most = config.most

class Blocking(Model):
    @actors.blocking
    def reconfigure(self, config: Limits):
        assert threading.current_thread() is not threading.main_thread()
        self.most = config.most
"""
FILE = """
[deployments.a]
target = "app.py:OnAsyncio"
user_config = {{ most = {most} }}

[deployments.b]
target = "app.py:Blocking"
user_config = {{ most = {most} }}
replicas = {replicas}
"""
FAILING_TAIL = """
[deployments.c]
target = "app.py:Model"

[deployments.d]
target = "app.py:Model"
args = [true]

[deployments.e]
target = "app.py:Model"
"""
SCRIPT = """
import dataclasses, os, actors, runtime.sync

WORDS = {}

@dataclasses.dataclass(frozen=True)
class Rule:
    names: frozenset[str]

def clean(text):
    return text.strip()

class Model(actors.Actor):
    def __init__(self, tags: set[str], rules: dict[str, list[Rule]]): ...

    async def reconfigure(self, config: set[str]):
        self.config = config

    async def describe(self) -> str:
        return f"{os.getpid()} {len(WORDS)} {len(self.config)} {CLEAN(' x ')!r}"

def main():
    global CLEAN
    CLEAN = clean
    letters = set("abcdefghij")
    WORDS.update({each: letters for each in letters})
    with runtime.sync.connect() as cluster:
        rules = {each: [Rule(frozenset(letters))] for each in letters}
        print(cluster.deploy(Model, letters, rules, user_config=set("abc")).describe())

if __name__ == "__main__":
    main()
"""


@pytest.fixture
def succeed(command, shared_home, tmp_path, monkeypatch):
    def succeed(*arguments):
        code, output, errors = command(*arguments)
        assert code == 0, errors
        return output

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    yield succeed
    for name in status(succeed):
        succeed("undeploy", name)


def status(succeed):
    return {each["name"]: each for each in json.loads(succeed("status", "--json"))["deployments"]}


def pids(succeed):
    return {name: {each["pid"] for each in found["replicas"]} for name, found in status(succeed).items()}


def answers(url, count, body=None):
    found = Counter()
    for _ in range(count):
        try:
            found[post(url, body or {})] += 1
        except urllib.error.HTTPError as error:
            found[error.code] += 1
            error.close()
    return found


def test_canaries_over_http(succeed, command, tmp_path):
    soon = time.time() + 3600

    def deploy(version, *options):
        (tmp_path / "app.py").write_text(APP.format(version=version))
        # Every version has one size and one whole second, which is all that Python's bytecode records.
        os.utime(tmp_path / "app.py", (soon, soon))
        return succeed("deploy", "app.py:Model", "--name", "m", *options)

    [url] = re.findall(r"http://\S+", deploy("one", "--route", "/x", "--user-config", '{"most": 1}'))
    assert "m is unchanged" in deploy("one", "--route", "/x")
    assert "as a canary, with 50% of the traffic" in deploy("bad", "--canary", "0.5")
    assert "has 50% of the traffic" in succeed("status")
    wait_until(lambda: answers(url, 20) and not status(succeed)["m"]["canary_version"])
    assert re.search(r"by itself, because version \w+ failed (\d+) of \1 requests", succeed("events"))
    assert "no canary" in command("promote", "m")[2]

    before = pids(succeed)
    assert deploy("two", "--canary", "0.5", "--dry-run").splitlines()[1:3] == [
        "  code",
        "  canary's traffic: none -> 50%",
    ]
    wait_until(lambda: pids(succeed)["m"] <= before["m"] and len(pids(succeed)["m"]) == 1)
    deploy("two", "--canary", "0.5")
    assert answers(url, 40).keys() == {"one 1", "two 1"}
    assert "Promoted m" in succeed("promote", "m")
    assert answers(url, 10) == {"two 1": 10}
    (tmp_path / "app.py").unlink()
    assert "Rolled back m" in succeed("rollback", "m")
    assert answers(url, 10) == {"one 1": 10}


def test_a_file_is_previewed_applied_and_rolled_back_whole(succeed, command, tmp_path):
    (tmp_path / "app.py").write_text(APP.format(version="one"))
    (file := tmp_path / "app.toml").write_text(FILE.format(most=1, replicas=1))
    assert succeed("deploy", file, "--dry-run").count("Would create") == 2
    assert not status(succeed)
    urls = re.findall(r"http://\S+", succeed("deploy", file))
    before = pids(succeed)
    file.write_text(FILE.format(most=2, replicas=1))
    succeed("deploy", file)
    assert succeed("deploy", file).count("is unchanged") == 2

    file.write_text(FILE.format(most=3, replicas=2) + FAILING_TAIL)
    preview = succeed("deploy", file, "--dry-run")
    assert "Would update b, with no restart:\n  replicas: 1 -> 2\n  user_config\n" in preview
    code, output, errors = command("deploy", file)
    assert (code, "the weights are corrupt" in errors) == (7, True)
    assert re.findall(r"(?:Did not get to|Rolled back) (\w)", output) == ["e", "c", "b", "a"]
    assert [post(url, {}) for url in urls] == ["one 2", "one 2"]
    wait_until(lambda: pids(succeed) == before)
    succeed("rollback", "a")
    assert post(urls[0], {}) == "one 1"


def test_running_a_script_again_restarts_replicas_only_if_it_changes_them(succeed, tmp_path, monkeypatch):
    def run(seed, script):
        monkeypatch.setenv("PYTHONHASHSEED", seed)
        (tmp_path / "script.py").write_text(script)
        return output_of(tmp_path / "script.py").split(maxsplit=1)

    pid, described = run("1", SCRIPT)
    assert described == "10 3 'x'\n"
    assert run("2", SCRIPT.replace('set("abc")', 'set("abcd")')) == [pid, "10 4 'x'\n"]
    assert run("3", SCRIPT.replace(".strip", ".lstrip"))[1] == "10 3 'x '\n"


@pytest.mark.parametrize(
    ("arguments", "code", "text"),
    [
        (["--canary", "10"], 2, "above 0 and below 1"),
        (["--canary", "nan"], 2, "above 0 and below 1"),
        (["--canary", "0.1"], 6, "for a canary to run beside"),
        (["--user-config", "{most: 1}"], 2, "it is not JSON"),
        (["--user-config", '{"most": []}'], 3, "user_config.most"),
    ],
)
def test_bad_options_are_explained(succeed, command, tmp_path, arguments, code, text):
    (tmp_path / "app.py").write_text(APP.format(version="one"))
    found, _, errors = command("deploy", "app.py:Model", *arguments)
    assert (found, text in errors) == (code, True), errors
    assert not status(succeed)
