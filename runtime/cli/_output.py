"""Printing for all commands. Much of the output is users' text, so control characters are escaped here."""

import dataclasses
import json
import os
import sys
import time
from collections.abc import Sequence
from typing import TextIO

import click

from runtime.base._text import for_terminal, show_passing_line

_STATE_COLUMNS = "STATE", "VERDICT"
_COLORS = {
    **dict.fromkeys(("alive", "ready", "running", "succeeded"), "green"),
    **dict.fromkeys(("dead", "degraded", "failed", "infeasible", "provider_failing", "not answering"), "red"),
}


class _Row(str):
    """A line of a table. It is plain text unless `say` finds a terminal that wants colours."""

    colored: str


def obeys_escape_codes(stream: TextIO | None) -> bool:
    """Return whether `stream` is a terminal that obeys escape codes."""
    return stream is not None and stream.isatty() and os.environ.get("TERM") != "dumb"


def say(*lines: str, error: bool = False, finish_line: bool = True) -> None:
    stream = sys.stderr if error else sys.stdout
    encoding = getattr(stream, "encoding", None) or "utf-8"
    in_color = obeys_escape_codes(stream) and not os.environ.get("NO_COLOR")
    text = "\n".join(
        line.colored if in_color and isinstance(line, _Row) else for_terminal(line) for line in lines
    )
    show_passing_line("")
    click.echo(text.encode(encoding, "backslashreplace").decode(encoding), err=error, nl=finish_line)


def say_json(value: object) -> None:
    say(*json.dumps(value, default=dataclasses.asdict, indent=2).splitlines())


def discard_unwritable_output() -> None:
    """Drop pending output if its reader has gone, or Python would print an error as it flushes at exit."""
    try:
        if sys.stdout is not None:
            sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def examples(*lines: str) -> str:
    """Format a command's `epilog`. Each line is a whole command, and may end with a # comment."""
    # Click does not rewrap a paragraph that starts with \b.
    return "\n  ".join(("\b\nExamples:", *lines))


def show_time(moment: float | None) -> str | None:
    return None if moment is None else time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(moment))


def table(*rows: Sequence[object]) -> list[str]:
    """Return the rows as lines of aligned columns. None is an empty cell."""
    cells = [[for_terminal("" if cell is None else str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines: list[str] = []
    for row in cells:
        padded = list(map(str.ljust, row, widths))
        line = _Row("  ".join(padded).rstrip())
        if row is cells[0] and all(cell.isupper() for cell in row):
            line.colored = click.style(line, bold=True)
        else:
            line.colored = "  ".join(map(_color, padded, cells[0])).rstrip()
        lines.append(line)
    return lines


def _color(cell: str, heading: str) -> str:
    if heading not in _STATE_COLUMNS or not (word := cell.rstrip()):
        return cell
    return click.style(word, fg=_COLORS.get(word, "yellow")) + cell[len(word) :]
