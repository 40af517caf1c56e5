"""Any failure as one line, with what does not fit kept in a log."""

import time
import traceback

import actors
from runtime._home import Home
from runtime._settings import ConfigError

_MAX_LINE_LENGTH = 1000


class CommandFailed(Exception):
    """A command cannot do what was asked. The message is one line."""


def explain(error: Exception) -> str:
    text = str(error).strip()
    if not isinstance(error, CommandFailed | actors.ActorError):
        text = f"{type(error).__name__}: {text}"
    elif "\n" not in text and len(text) <= _MAX_LINE_LENGTH and not _has_traceback_to_tell(error):
        return text
    line = text.partition("\n")[0][:_MAX_LINE_LENGTH]
    try:
        log = Home.default().logs / "commands.log"
        with log.open("a", encoding="utf-8", errors="backslashreplace") as file:
            print(time.strftime("%Y-%m-%d %H:%M:%S"), file=file)
            traceback.print_exception(error, file=file)
    except (OSError, ConfigError):
        return line
    return f"{line} (details are in {log})"


def _has_traceback_to_tell(error: Exception) -> bool:
    return isinstance(error, actors.RemoteError) or (
        error.__cause__ is not None and not isinstance(error, ConfigError)
    )
