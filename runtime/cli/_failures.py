"""Turning any failure into an exit code and one line of text. Further details go to a log file."""

import time
import traceback

import actors
from runtime.base._errors import Infeasible, StoreUnavailable
from runtime.base._home import Home
from runtime.base._settings import ConfigError
from runtime.base._text import first_line
from runtime.client.code._target import TargetError

_MAX_LINE_LENGTH = 1000
BAD_INPUT = 3
UNREACHABLE = 4
NOT_STARTED = 7
_EXIT_CODES = (
    (ConfigError | TargetError, BAD_INPUT),
    (actors.ActorUnreachable | actors.ActorDied | StoreUnavailable, UNREACHABLE),
    (actors.Unauthorized, 5),
    (actors.ActorNotFound, 6),
    (Infeasible, 8),
    (actors.SpawnFailed, NOT_STARTED),
)


class CommandFailed(Exception):
    """A command cannot do what was asked. The message is one line."""

    def __init__(self, message: str, exit_code: int = 1) -> None:
        super().__init__(message)
        self.exit_code = exit_code


def exit_code_of(error: Exception) -> int:
    if isinstance(error, CommandFailed):
        return error.exit_code
    return next((code for kinds, code in _EXIT_CODES if isinstance(error, kinds)), 1)


def explain(error: Exception) -> str:
    text = str(error).strip()
    if not isinstance(error, CommandFailed | actors.ActorError):
        text = f"{type(error).__name__}: {text}"
    elif "\n" not in text and len(text) <= _MAX_LINE_LENGTH and not _has_useful_traceback(error):
        return text
    line = first_line(text)[:_MAX_LINE_LENGTH]
    try:
        log = Home.default().logs / "commands.log"
        with log.open("a", encoding="utf-8", errors="backslashreplace") as file:
            print(time.strftime("%Y-%m-%d %H:%M:%S"), file=file)
            traceback.print_exception(error, file=file)
    except (OSError, ConfigError):
        return line
    return f"{line} (details are in {log})"


def _has_useful_traceback(error: Exception) -> bool:
    return isinstance(error, actors.RemoteError) or (
        error.__cause__ is not None and not isinstance(error, ConfigError)
    )
