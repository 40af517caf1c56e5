"""The table of commands, and the one place where a failure becomes a line and an exit code."""

import gc
import signal
import sys
from collections import UserDict
from importlib import import_module
from typing import Any, NoReturn

import click

from runtime.cli._help import examples
from runtime.cli._interrupted import Interrupted
from runtime.cli._output import discard_unwritable_output, say

_MODULES = {
    "start": "_start",
    "token": "_start",
    "stop": "_stop",
    "status": "_status",
    "tree": "_tree",
    "logs": "_logs",
    "events": "_events",
    "dashboard": "_dashboard",
    "inspect": "_inspect",
    "serve": "_serve",
    "deploy": "_deploy",
    "undeploy": "_deploy",
    "job": "_job",
    "completion": "_completion",
}
"""For each command, the module that holds it under the same name."""


class _Commands(UserDict[str, Any]):
    """Imports a command only when it is wanted."""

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


def run_command() -> None:
    try:
        sys.exit(commands.main(prog_name="runtime", standalone_mode=False))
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
        gc.freeze()  # Or the exit spends a tenth of a second looking through the modules.


def _fail(line: str, code: int) -> NoReturn:
    say(line, error=True)
    sys.exit(code)
