"""The table of commands, and the one place where a failure becomes a line and an exit code."""

import gc
import signal
import sys
from collections import UserDict
from importlib import import_module
from typing import Any, NoReturn

import click
from click.shell_completion import get_completion_class

from runtime.cli._interrupted import Interrupted
from runtime.cli._output import discard_unwritable_output, examples, say

_MODULES = {
    "start": "_start",
    "token": "_start",
    "stop": "_stop",
    "handover": "_handover",
    "status": "_status",
    "tree": "_inspect",
    "logs": "_logs",
    "events": "_logs",
    "dashboard": "_dashboard",
    "inspect": "_inspect",
    "serve": "_serve",
    "deploy": "_deploy",
    "promote": "_deploy",
    "rollback": "_deploy",
    "undeploy": "_deploy",
    "job": "_job",
    "keys": "_keys",
    "store": "_store",
    "completion": "_main",
}
"""The module that defines each command, as a function of the same name."""


class _Commands(UserDict[str, Any]):
    """Imports each command at its first use, so that a command does not pay for the others' imports."""

    def __getitem__(self, name: str) -> Any:
        return getattr(import_module(f"runtime.cli.{self.data[name]}"), name)


@click.group(
    commands=_Commands(_MODULES),
    invoke_without_command=True,
    epilog=examples("runtime start", "runtime deploy app.py:Model --replicas 2", "runtime status"),
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(package_name="trio-actors")
@click.pass_context
def commands(context: click.Context) -> None:
    """Run a cluster of actors, and serve them over HTTP.

    State, logs and the token are kept under RUNTIME_HOME.
    """
    if context.invoked_subcommand is None:
        click.echo(context.get_help())


@click.command(
    epilog=examples(
        "runtime completion bash > ~/.local/share/bash-completion/completions/runtime",
        "runtime completion zsh > ~/.zfunc/_runtime  # a folder on $fpath",
        "runtime completion fish > ~/.config/fish/completions/runtime.fish",
    )
)
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print the script that makes Tab complete these commands."""
    dialect = get_completion_class(shell)
    assert dialect is not None
    say(*dialect(context.find_root().command, {}, "runtime", "_RUNTIME_COMPLETE").source().splitlines())


def run_command() -> None:
    try:
        # The user's modules, here and in workers, must not take the command's arguments for their own.
        arguments, sys.argv[1:] = sys.argv[1:], []
        sys.exit(commands.main(arguments, prog_name="runtime", standalone_mode=False))
    except (KeyboardInterrupt, click.Abort):
        _fail("Interrupted.", 128 + signal.SIGINT)
    except Interrupted as interruption:
        _fail("Interrupted.", 128 + interruption.signal_number)
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "runtime"
        _fail(f"Error: {error.format_message()} (see `{command} --help`)", 2)
    except Exception as error:
        from runtime.cli._failures import exit_code_of, explain

        _fail(f"Error: {explain(error)}", exit_code_of(error))
    finally:
        discard_unwritable_output()
        gc.freeze()  # Otherwise the garbage collector would take a tenth of a second at exit.


def _fail(line: str, code: int) -> NoReturn:
    say(line, error=True)
    sys.exit(code)
