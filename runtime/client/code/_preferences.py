"""Reading this process's `Preferences`. `_following.py` applies them."""

import decimal
import functools
import logging
import re
import sys
import threading
import warnings
from contextvars import ContextVar
from typing import Any

from actors.wire import (
    LibrarySettings,
    ValueCodec,
    qualified_name,
    read_library_settings,
    read_thread_settings,
)
from runtime.client.code._sources import is_provided
from runtime.model._creator import LogHandler, Preferences, WarningFilter

_FILE_HANDLERS = {"FileHandler", "RotatingFileHandler", "TimedRotatingFileHandler", "WatchedFileHandler"}
_STYLES = {logging.PercentStyle: "%", logging.StrFormatStyle: "{", logging.StringTemplateStyle: "$"}
_synchronous_caller: ContextVar[tuple[int, LibrarySettings]] = ContextVar("synchronous_caller")


class _Reader:
    """Every task asks for the preferences, so they are read again only after a sign that they changed."""

    def __init__(self) -> None:
        # `logging` empties every logger's cache whenever any level changes.
        self._probe: Any = logging.getLogger("runtime.preferences")
        self._own_loggers: list[logging.Logger] = []
        self._signs: object = None
        self._last = Preferences()
        self._encoded: bytes | None = None

    def since(self, earlier: Preferences) -> bytes | None:
        """Return the encoded preferences, or None if they are still `earlier`."""
        if self.read() is earlier:
            return None
        self._encoded = self._encoded or preferences_codec().encode(self._last)
        return self._encoded

    def read(self) -> Preferences:
        if not self._probe._cache or self._signs != self._read_signs():
            self._probe._cache[logging.NOTSET] = False
            if (current := self._read_all()) != self._last:
                self._last, self._encoded = current, None
            self._signs = self._read_signs()
        return self._last

    def _read_signs(self) -> object:
        handlers = [each.handlers[:] for each in self._own_loggers]
        loggers = len(logging.root.manager.loggerDict)
        return handlers, loggers, warnings.filters[:], _simple_settings()

    def _read_all(self) -> Preferences:
        root = logging.root
        loggers = [
            each for each in list(root.manager.loggerDict.values()) if isinstance(each, logging.Logger)
        ]
        # A library adds its own handlers when the worker imports it.
        own = [each for each in loggers if not _is_a_librarys(each.name.partition(".")[0])]
        self._own_loggers = [root, *own]
        found = (_describe(logger, each) for logger in self._own_loggers for each in logger.handlers[:])
        handlers = tuple(filter(None, found))
        levels = {each.name: each.level for each in loggers if each.level}
        if root.level != logging.WARNING or any(not each.logger for each in handlers):
            levels[""] = root.level
        return Preferences(
            levels,
            handlers,
            tuple(
                each.name
                for each in own
                if not each.propagate and any(h.logger == each.name for h in handlers)
            ),
            root.manager.disable,
            warning_filters(),
            *_simple_settings(),
        )


def _is_a_librarys(top_name: str) -> bool:
    return top_name != "__main__" and top_name in sys.modules and _is_provided(top_name)


_is_provided = functools.cache(is_provided)


def target_of(handler: logging.Handler) -> str | None:
    """Return where a handler of the standard library writes, if a worker can write there too."""
    cls = type(handler)
    if cls.__module__ in ("logging", "logging.handlers") and cls.__name__ in _FILE_HANDLERS:
        return str(vars(handler)["baseFilename"])
    if cls is logging.StreamHandler:
        stream = vars(handler)["stream"]
        if stream in (sys.stdout, sys.__stdout__):
            return "stdout"
        return "stderr" if stream in (sys.stderr, sys.__stderr__) else None
    return None


def _describe(logger: logging.Logger, handler: logging.Handler) -> LogHandler | None:
    if (target := target_of(handler)) is None:
        return None
    name = "" if logger is logging.root else logger.name
    formatter = handler.formatter or logging.Formatter()
    if type(formatter) is not logging.Formatter:
        return LogHandler(name, target, handler.level, logging.BASIC_FORMAT)
    style = _STYLES.get(type(formatter._style), "%")
    return LogHandler(name, target, handler.level, formatter._fmt, formatter.datefmt, style)


def warning_filters() -> tuple[WarningFilter, ...]:
    # A test runner records warnings, under filters of its own. It could not record those of a worker.
    if isinstance(getattr(vars(warnings).get("_showwarnmsg_impl"), "__self__", None), list):
        return ()
    return tuple(
        WarningFilter(action, _pattern(message), qualified_name(category), _pattern(module), line)
        for action, message, category, module, line in warnings.filters
        if isinstance(category, type)
    )


def _pattern(matcher: re.Pattern[str] | str | None) -> str:
    """Python's own default filters have plain text, which must match in full."""
    return (
        "" if matcher is None else f"{re.escape(matcher)}$" if isinstance(matcher, str) else matcher.pattern
    )


def _simple_settings() -> tuple[int, str | None, int, str, LibrarySettings]:
    context, libraries = decimal.getcontext(), read_library_settings()
    if (caller := _synchronous_caller.get(None)) is not None and caller[0] != threading.get_ident():
        libraries |= caller[1]
    return sys.getrecursionlimit(), _start_method(), context.prec, context.rounding, libraries


def note_synchronous_caller() -> None:
    """Keep this thread's own settings for the calls that it is about to make, which run on another thread."""
    _synchronous_caller.set((threading.get_ident(), read_thread_settings()))


def _start_method() -> str | None:
    module: Any = sys.modules.get("multiprocessing")
    # The attribute is also missing while another thread imports the module.
    method: str | None = module.get_start_method(True) if hasattr(module, "get_start_method") else None
    return None if method is None or method == module.get_all_start_methods()[0] else method


@functools.cache
def preferences_codec() -> ValueCodec:
    return ValueCodec(Preferences, "preferences")


_reader = _Reader()
current_preferences, preferences_since = _reader.read, _reader.since
