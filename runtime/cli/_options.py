"""Options that several commands share, and checks that turn a bad value into a usage error."""

import functools
import json
import os
import socket
from collections.abc import Callable
from typing import Any

import click
from click.shell_completion import CompletionItem

from actors.wire import split_urls
from runtime.base._resources import check_resources
from runtime.model._env import Env
from runtime.model._needs import check_labels

DEFAULT_PORT = 7420
DEFAULT_HTTP_PORT = 8000


class Checked(click.ParamType):  # type: ignore[type-arg]
    """An option's type. `parse` raises ValueError for bad text, and may return None to keep the text."""

    def __init__(self, metavar: str, parse: Callable[[str], object]) -> None:
        self.name = metavar
        self._parse = parse

    def get_metavar(self, *args: object, **kwargs: object) -> str:
        return self.name

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> object:
        try:
            parsed = self._parse(value)
        except (ValueError, OverflowError) as error:
            self.fail(str(error), param, ctx)
        return value if parsed is None else parsed


def whole_number(least: int, most: int, metavar: str = "N") -> Checked:
    def parse(text: str) -> int:
        if not (text.isascii() and text.isdigit() and least <= int(text) <= most):
            raise ValueError(f"{text!r} is not a whole number from {least} to {most}")
        return int(text)

    return Checked(metavar, parse)


def _parse_cpus(text: str) -> float:
    try:
        cpus = float(text)
    except ValueError:
        raise ValueError(f"{text!r} is not a number") from None
    check_resources({"CPU": cpus})
    return cpus


def _parse_resources(text: str) -> dict[str, float | str]:
    """Zero amounts are kept in the result, because they turn off the detection of a resource."""
    resources = _parse_object(text, '{"GPU": 1}')
    check_resources(resources)
    return resources


def _parse_object(text: str, example: str) -> dict[str, Any]:
    try:
        parsed = json.loads(text)
    except ValueError:
        parsed = None
    if not isinstance(parsed, dict):
        raise ValueError(f"{text!r} is not a JSON object; write it as '{example}', with the quotes")
    return parsed


def read_token(variable: str) -> str:
    if not (token := os.environ.get(variable, "").strip()):
        # The message does not quote the name, in case the user passed the token itself.
        raise ValueError("that variable is unset or empty; give the name of one that holds the token")
    return token


def _parse_variable(text: str) -> tuple[str, str]:
    name, has_value, value = text.partition("=")
    if not has_value and name not in os.environ:
        # The message does not quote the text, which may be a secret value.
        raise ValueError("write NAME=VALUE, or the name of a variable that is set here")
    return name, value if has_value else os.environ[name]


def _check_address(text: str) -> None:
    split_urls(text)


def _check_host(text: str) -> None:
    try:
        socket.getaddrinfo(text, None)
    except (OSError, UnicodeError):
        raise ValueError(f"{text!r} is not an IP address or a known host name") from None


def complete_files(context: click.Context, parameter: click.Parameter, start: str) -> list[CompletionItem]:
    return [CompletionItem(start, type="file")]


ADDRESS = Checked("ws://HOST:PORT", _check_address)
CPUS = Checked("N", _parse_cpus)
HOST = Checked("HOST", _check_host)
LABELS = Checked("JSON", lambda text: check_labels(_parse_object(text, '{"zone": "a"}')))
PORT = whole_number(0, 65535, "PORT")
RESOURCES = Checked("JSON", _parse_resources)

address_option = click.option(
    "--address",
    type=ADDRESS,
    envvar="RUNTIME_ADDRESS",
    help="The head. [default: RUNTIME_ADDRESS, or the one started from RUNTIME_HOME]",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
follow_option = click.option("--follow", "-f", is_flag=True, help="Go on with what comes, until Ctrl-C.")
lines_option = click.option(
    "--lines",
    "-n",
    type=whole_number(0, 10**9),
    help="Begin with only the last N. [default: all that are kept]",
)


def env_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add `--pip`, `--env` and `--working-dir`. The command gets them as `env`, which may be None."""

    @click.option(
        "--pip",
        metavar="REQUIREMENT",
        multiple=True,
        shell_complete=complete_files,
        help="A package, a requirements file or a wheel to install for it. Can be repeated.",
    )
    @click.option(
        "--env",
        "variables",
        type=Checked("NAME[=VALUE]", _parse_variable),
        multiple=True,
        help="A variable to set for it; with no value, to this shell's. Can be repeated.",
    )
    @click.option(
        "--working-dir",
        metavar="FOLDER",
        type=click.Path(exists=True, file_okay=False),
        help="A folder to copy to its node, and run it in.",
    )
    @functools.wraps(command)
    def with_env(
        pip: tuple[str, ...], variables: tuple[tuple[str, str], ...], working_dir: str | None, **others: Any
    ) -> None:
        try:
            env = Env(pip=pip or None, env_vars=dict(variables) or None, working_dir=working_dir)
        except ValueError as error:
            raise click.UsageError(str(error)) from None
        command(env=None if env == Env() else env, **others)

    return with_env
