"""Options that several commands share, and checks that turn a bad value into a usage error."""

import json
import os
import socket
from collections.abc import Callable
from typing import Any

import click

from actors.wire import parse_url
from runtime.base._resources import check_resources
from runtime.model._needs import Labels, check_labels

DEFAULT_PORT = 7420
DEFAULT_HTTP_PORT = 8000


def checked(parse: Callable[[str], object]) -> Callable[[click.Context, click.Parameter, Any], object]:
    """A click callback. `parse` raises ValueError, and returns None to keep the text as it is."""

    def callback(context: click.Context, parameter: click.Parameter, text: str | None) -> object:
        if text is None:
            return None
        try:
            parsed = parse(text)
        except (ValueError, OverflowError) as error:
            raise click.BadParameter(str(error)) from None
        return text if parsed is None else parsed

    return callback


def whole_number(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isascii() and text.isdigit() and least <= int(text) <= most):
            raise ValueError(f"{text!r} is not a whole number from {least} to {most}")
        return int(text)

    return parse


parse_port = whole_number(0, 65535)


def parse_cpus(text: str) -> float:
    try:
        cpus = float(text)
    except ValueError:
        raise ValueError(f"{text!r} is not a number") from None
    check_resources({"CPU": cpus})
    return cpus


def parse_resources(text: str) -> dict[str, float | str]:
    """With its zeros, which turn detection off."""
    resources = _parse_object(text, '{"GPU": 1}')
    check_resources(resources)
    return resources


def parse_labels(text: str) -> Labels:
    return check_labels(_parse_object(text, '{"zone": "a"}'))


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
        # The name is not repeated, in case it is the token itself.
        raise ValueError("that variable is unset or empty; give the name of one that holds the token")
    return token


def check_address(text: str) -> None:
    parse_url(text)


def check_host(text: str) -> None:
    try:
        socket.getaddrinfo(text, None)
    except (OSError, UnicodeError):
        raise ValueError(f"{text!r} is not an IP address or a known host name") from None


address_option = click.option(
    "--address",
    metavar="ws://HOST:PORT",
    envvar="RUNTIME_ADDRESS",
    callback=checked(check_address),
    help="The head. [default: RUNTIME_ADDRESS, or the one started from RUNTIME_HOME]",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
follow_option = click.option("--follow", "-f", is_flag=True, help="Go on with what comes, until Ctrl-C.")
lines_option = click.option(
    "--lines",
    "-n",
    metavar="N",
    callback=checked(whole_number(0, 10**9)),
    help="Begin with only the last N. [default: all that are kept]",
)
