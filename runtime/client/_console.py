"""Where a client shows what its actors print."""

import sys
from typing import NamedTuple

import actors
from actors.wire import Address, Endpoint, Service
from runtime.base._text import for_terminal, show_passing_line

CONSOLE = "console"


class Line(NamedTuple):
    text: str
    is_error: bool


class Console(actors.Actor):
    async def show(self, label: str, lines: list[Line]) -> None:
        show_passing_line("")
        for text, is_error in lines:
            file = sys.stderr if is_error else sys.stdout
            encoding = file.encoding or "utf-8"
            line = for_terminal(f"[{label}] {text}").encode(encoding, "backslashreplace").decode(encoding)
            print(line, file=file)
        sys.stdout.flush()


def console_at(endpoint: Endpoint, client: Address) -> Console:
    return endpoint.service(Console, Service(client, CONSOLE))
