"""The table of commands, and the one place where a failure becomes a line and an exit code."""

import signal
import sys
from typing import NoReturn

import click

from runtime.cli import _deploy, _inspect, _start, _stop
from runtime.cli._failures import explain
from runtime.cli._output import discard_unwritable_output, say
from runtime.cli._signals import Interrupted


@click.group(
    commands=[
        _start.start,
        _start.token,
        _stop.stop,
        _inspect.status,
        _inspect.tree,
        _deploy.serve,
        _deploy.deploy,
        _deploy.undeploy,
    ],
    invoke_without_command=True,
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


def main() -> None:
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
        _fail(f"Error: {explain(error)}", 1)
    finally:
        discard_unwritable_output()


def _fail(line: str, code: int) -> NoReturn:
    say(line, error=True)
    sys.exit(code)
