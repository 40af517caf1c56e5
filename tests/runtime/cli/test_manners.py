"""What all commands have in common: help, completion, colour, progress and Ctrl-C."""

import shlex
import subprocess
import sys

import click
import pytest
import trio

from runtime.base._home import Home
from runtime.cli._main import commands
from runtime.cli._output import say, table
from runtime.cli._progress import progress
from tests.e2e.shell import RUNTIME

INTERRUPTED_IMPORT = """
import os, signal, sys
from runtime.cli import main

sys.addaudithook(lambda event, args: event == "import" and args[0] == {module!r} and os.kill(os.getpid(), 2))
sys.argv[1:] = ["status"]
main()
"""


def all_commands(command=commands, path=("runtime",)):
    yield path, command
    for name in getattr(command, "commands", ()):
        yield from all_commands(command.commands[name], (*path, name))


def check_parses(words):
    command, words = commands, words[1:]
    while isinstance(command, click.Group):
        command = command.commands[words.pop(0)]
    values, surplus, _ = command.make_parser(click.Context(command, **command.context_settings)).parse_args(
        words
    )
    assert not surplus
    assert all(isinstance(values.get(each.name), str | tuple) for each in command.params if each.required)


def test_every_command_has_examples_that_parse(command):
    for path, found in all_commands():
        assert "Examples:\n" in (found.epilog or ""), f"{' '.join(path)} needs epilog=examples(...)"
        help = command(*path[1:], "--help")[1]
        for line in found.epilog.splitlines()[2:]:
            assert line.strip() in help
            words = shlex.split(line.partition(" > ")[0].partition(" | ")[0], comments=True)
            assert tuple(words[: len(path)]) == path
            check_parses(words)


@pytest.mark.parametrize("dialect", ["zsh", "fish"])
def test_there_is_a_script_for_each_shell(command, dialect):
    assert f"_RUNTIME_COMPLETE={dialect}_complete" in command("completion", dialect)[1]


def test_bash_completes_a_jobs_id(shared_home, command):
    id = command("job", "submit", "--no-wait", "true")[1].strip()
    command("job", "logs", "--follow", id)
    script = command("completion", "bash")[1] + (
        f"PATH={shlex.quote(str(RUNTIME.parent))}:$PATH\n"
        f"COMP_WORDS=(runtime job logs {id[:8]}); COMP_CWORD=3\n"
        '_runtime_completion runtime; echo "${COMPREPLY[@]}"'
    )
    assert subprocess.run(["bash", "-c", script], capture_output=True, text=True).stdout == f"{id}\n"


def test_completion_is_silent_with_no_cluster(command, monkeypatch):
    for name, value in (
        ("_RUNTIME_COMPLETE", "bash_complete"),
        ("COMP_WORDS", "runtime undeploy"),
        ("COMP_CWORD", "2"),
    ):
        monkeypatch.setenv(name, value)
    assert command() == (0, "\n", "")


@pytest.mark.parametrize(
    ("is_terminal", "variables", "in_color"),
    [(True, {}, True), (True, {"NO_COLOR": "1"}, False), (True, {"TERM": "dumb"}, False), (False, {}, False)],
)
def test_colour_is_only_for_terminals_that_want_it(capsys, monkeypatch, is_terminal, variables, in_color):
    for name, value in {"NO_COLOR": "", "TERM": "xterm", **variables}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: is_terminal)
    say(*table(("STATE", "NOTE"), ("dead", "dead \x1b[2J")))
    state = "\x1b[31mdead\x1b[0m" if in_color else "dead"
    assert capsys.readouterr().out.splitlines()[1] == f"{state}   dead \\x1b[2J"


@pytest.mark.parametrize("is_terminal", [True, False])
async def test_progress_shows_only_when_slow(autojump_clock, capsys, monkeypatch, is_terminal):
    async def detail():
        return "1 of 2 ready"

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    async with progress("Quick"):
        await trio.sleep(0.5)
    async with progress("Slow", detail):
        await trio.sleep(20)
    output, errors = capsys.readouterr()
    assert (output, "Quick" in errors) == ("", False)
    if is_terminal:
        assert "\r\x1b[KSlow (15 s): 1 of 2 ready\r" in errors
        assert errors.endswith("\r\x1b[K")
    else:
        assert errors == "Slow (15 s): 1 of 2 ready\n"


@pytest.mark.parametrize("module", ["click", "trio"])
def test_ctrl_c_during_the_imports(shell, module):
    job = shell.python("-c", INTERRUPTED_IMPORT.format(module=module))
    assert (job.wait(), job.errors) == (130, "Interrupted.\n")


def test_a_head_that_is_down_is_not_no_cluster(command, shell, taken):
    (home := Home.default()).set_head_url(f"ws://127.0.0.1:{taken}")
    assert "no cluster is running" in command("status")[2]
    with home.register("node", beside_head="True"):
        for arguments in ["status"], ["serve", f"{shell.folder}/app.py:Echo"]:
            code, _, errors = command(*arguments)
            assert (code, "is down" in errors, "no cluster" in errors) == (4, True, False)


def test_a_name_that_makes_no_route_is_refused(command, shell):
    code, _, errors = command("deploy", f"{shell.folder}/app.py:Echo", "--name", "模型")
    assert (code, "no ASCII letters" in errors) == (3, True)
