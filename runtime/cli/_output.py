"""Everything that a command prints goes through here, because much of it is users' text."""

import dataclasses
import json
import os
import sys
from collections.abc import Sequence

import click

from runtime._text import for_terminal


def say(*lines: str, error: bool = False) -> None:
    encoding = getattr(sys.stderr if error else sys.stdout, "encoding", None) or "utf-8"
    text = "\n".join(map(for_terminal, lines))
    click.echo(text.encode(encoding, "backslashreplace").decode(encoding), err=error)


def say_json(value: object) -> None:
    say(*json.dumps(value, default=dataclasses.asdict, indent=2).splitlines())


def discard_unwritable_output() -> None:
    """Python flushes stdout as it exits, and complains at length if the reader has gone."""
    try:
        if sys.stdout is not None:
            sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def table(*rows: Sequence[object]) -> list[str]:
    """Lines of aligned columns. None is an empty cell."""
    cells = [[for_terminal("" if cell is None else str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
