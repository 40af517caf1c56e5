"""Making a worker's logging, warnings and the like follow the `Preferences` of its creator."""

import decimal
import functools
import logging
import re
import sys
import warnings
from contextlib import suppress
from typing import Any

from actors.wire import LibrarySettings, apply_library_settings, find_class, qualified_name
from runtime.client.code._preferences import preferences_codec, target_of, warning_filters
from runtime.model._creator import LogHandler, Preferences, WarningFilter


class Follower:
    """Applies only what has changed since the last time, so that what the worker set for itself stays."""

    def __init__(self) -> None:
        self.is_active = False
        """False where a worker shares its process, as in a simulated cluster."""
        self._first = self._applied = Preferences()
        self._own_levels: dict[str, int] = {}
        self._handlers: dict[LogHandler, logging.Handler] = {}

    def start(self, preferences: Preferences) -> None:
        self._first = preferences
        self.follow(None)

    def is_following(self, encoded: bytes | None) -> bool:
        return self._applied is self._chosen(encoded) or not self.is_active

    def follow_libraries(self) -> None:
        """Call this after an import, which may have set what the creator changed later."""
        apply_library_settings(self._applied.libraries)

    def follow(self, encoded: bytes | None) -> None:
        """Apply these encoded preferences, or with None, those that the worker started with."""
        if self.is_following(encoded):
            return
        old, new = self._applied, self._chosen(encoded)
        self._applied = new
        # The creator's first preferences do not name a library that it imported later.
        libraries: LibrarySettings = {name: {} for name in old.libraries} | new.libraries
        apply_library_settings(
            {name: each for name, each in libraries.items() if each != old.libraries.get(name)}
        )
        self._follow_levels(old, new)
        self._follow_handlers(old, new)
        if new.warning_filters != old.warning_filters and new.warning_filters != warning_filters():
            _replace_filters(old.warning_filters, new.warning_filters)
        sys.setrecursionlimit(max(new.recursion_limit, sys.getrecursionlimit()))
        if (new.decimal_precision, new.decimal_rounding) != (old.decimal_precision, old.decimal_rounding):
            for context in decimal.getcontext(), decimal.DefaultContext:  # Other tasks start from the second.
                context.prec, context.rounding = new.decimal_precision, new.decimal_rounding
        if new.start_method != old.start_method:
            import multiprocessing

            multiprocessing.set_start_method(new.start_method, force=True)

    def _chosen(self, encoded: bytes | None) -> Preferences:
        return _decode(encoded) if encoded else self._first

    def _follow_levels(self, old: Preferences, new: Preferences) -> None:
        for name in old.log_levels.keys() | new.log_levels.keys():
            if old.log_levels.get(name) != new.log_levels.get(name):
                logger = logging.getLogger(name)
                logger.setLevel(new.log_levels.get(name, self._own_levels.setdefault(name, logger.level)))
        for name in {*old.unpropagated_loggers} ^ {*new.unpropagated_loggers}:
            logging.getLogger(name).propagate = name not in new.unpropagated_loggers
        if new.logging_disabled != old.logging_disabled:
            logging.disable(new.logging_disabled)

    def _follow_handlers(self, old: Preferences, new: Preferences) -> None:
        for gone in [each for each in self._handlers if each not in new.log_handlers]:
            logging.getLogger(gone.logger).removeHandler(handler := self._handlers.pop(gone))
            handler.close()
        for wanted in (each for each in new.log_handlers if each not in old.log_handlers):
            logger = logging.getLogger(wanted.logger)
            # Importing the user's modules may have added this one already.
            if wanted.target not in map(target_of, logger.handlers[:]):
                with suppress(OSError):  # This node lacks the file's folder, so the lines go to stderr.
                    self._handlers[wanted] = handler = _make_handler(wanted)
                    logger.addHandler(handler)


follower = Follower()


@functools.lru_cache(maxsize=4)
def _decode(encoded: bytes) -> Preferences:
    preferences: Preferences = preferences_codec().decode(encoded)
    return preferences


def _make_handler(wanted: LogHandler) -> logging.Handler:
    handler: logging.Handler
    if wanted.target in ("stdout", "stderr"):
        handler = logging.StreamHandler(getattr(sys, wanted.target))
    else:
        from logging.handlers import WatchedFileHandler

        # Only the creator rotates the file, and this handler then moves on to the new one.
        handler = WatchedFileHandler(wanted.target, encoding="utf-8")
    handler.setLevel(wanted.level)
    # The format may name fields that one of the creator's filters adds.
    defaults = dict.fromkeys(re.findall(r"\w+", wanted.format or ""), "-")
    style: Any = wanted.style
    handler.setFormatter(
        logging.Formatter(wanted.format, wanted.date_format, style, False, defaults=defaults)
    )
    return handler


def _replace_filters(old: tuple[WarningFilter, ...], new: tuple[WarningFilter, ...]) -> None:
    dropped = {_as_filter(each) for each in (*old, *new)}
    filters = [*map(_as_filter, new), *(each for each in warnings.filters if each not in dropped)]
    warnings.resetwarnings()  # This also makes Python forget which warnings it has shown.
    warnings.filters[:] = filters  # type: ignore[index]


def _as_filter(wanted: WarningFilter) -> tuple[Any, ...]:
    message = re.compile(wanted.message, re.IGNORECASE) if wanted.message else None
    module = re.compile(wanted.module) if wanted.module else None
    category = _unimported.get(wanted.category) or find_class(wanted.category)
    if category is None:
        category = _unimported[wanted.category] = _ByName("Unimported", (Warning,), {"name": wanted.category})
    return wanted.action, message, category, module, wanted.line


class _ByName(type):
    """Stands for a category whose library the worker has not imported, and may never need."""

    name: str

    def __subclasscheck__(cls, subclass: type) -> bool:
        return cls.name in map(qualified_name, subclass.__mro__)


_unimported: dict[str, type] = {}
