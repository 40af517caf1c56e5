"""Formatting log records as text or JSON, with the id of their request."""

import json
import logging
import sys
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from typing import Any

import actors
from actors.wire import format_error

_NO_REQUEST = "-"
_USUAL_FIELDS = {*vars(logging.makeLogRecord({})), "message", "asctime", "request_id", "color_message"}


def set_up_worker_logging(actor: str, node: str | None, *, as_json: bool, level: str = "INFO") -> None:
    """Call this after importing the user's code. Its handlers stay, as do its formats unless `as_json`."""

    def adopt(handler: logging.Handler) -> None:
        handler.addFilter(_add_request_id)
        if not _writes_our_log(handler):
            return
        if as_json:
            handler.setFormatter(_JsonFormatter(actor, node))
        elif getattr(handler.formatter, "_fmt", None) == logging.BASIC_FORMAT:
            handler.setFormatter(_TextFormatter("%(levelname)s %(name)s: %(message)s"))

    root = logging.root
    if not root.handlers and root.level == logging.WARNING:
        root.setLevel(level)
    root.handlers = _RootHandlers(root.handlers, adopt)


class _RootHandlers(list[logging.Handler]):
    """The root logger's handlers. While there are none, records go to stderr by one that does not count.

    If it counted, `logging.basicConfig` in a task or a constructor would silently do nothing.
    """

    def __init__(self, handlers: list[logging.Handler], adopt: Callable[[logging.Handler], None]) -> None:
        self._adopt = adopt
        self._default = logging.StreamHandler()
        self._default.setFormatter(logging.Formatter(logging.BASIC_FORMAT))
        self._default.addFilter(_is_not_yet_written)
        adopt(self._default)
        for handler in handlers[:]:
            self.append(handler)

    def append(self, handler: logging.Handler) -> None:
        self._adopt(handler)
        super().append(handler)

    def __iter__(self) -> Iterator[logging.Handler]:
        return super().__iter__() if self else iter([self._default])

    def copy(self) -> "_RootHandlers":
        """Newer versions of `logging` remove a handler from a copy of the list, and then use the copy."""
        return _RootHandlers(self, self._adopt)


def _is_not_yet_written(record: logging.LogRecord) -> bool:
    logger = logging.root.manager.loggerDict.get(record.name)
    while isinstance(logger, logging.Logger) and logger is not logging.root:
        if any(map(_writes_our_log, logger.handlers)):
            return False
        logger = logger.parent
    return True


def log_as_json(actor: str, node: str | None) -> None:
    """Log JSON lines. A daemon's lines have no request id, because its tasks outlive their requests."""
    for handler in filter(_writes_our_log, logging.root.handlers):
        handler.setFormatter(_JsonFormatter(actor, node))


def _writes_our_log(handler: logging.Handler) -> bool:
    return getattr(handler, "stream", None) in (sys.stderr, sys.stdout)


def _add_request_id(record: logging.LogRecord) -> bool:
    # This is a filter, because a record factory would make `extra={"request_id": ...}` an error.
    vars(record).setdefault("request_id", actors.current_request_id() or _NO_REQUEST)
    return True


class _TextFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        first, end, rest = super().formatMessage(record).partition("\n")
        id = str(vars(record).get("request_id", _NO_REQUEST))
        has_id = id == _NO_REQUEST or f"request {id} " in first
        return f"{first}{'' if has_id else f' [request {id}]'}{end}{rest}"

    def formatException(self, ei: Any) -> str:
        return super().formatException(ei) if ei[1] is None else format_error(ei[1]).rstrip("\n")


class _JsonFormatter(_TextFormatter):
    def __init__(self, actor: str, node: str | None) -> None:
        super().__init__()
        self._source = {"actor": actor, "node": node}

    def format(self, record: logging.LogRecord) -> str:
        id = vars(record).get("request_id", _NO_REQUEST)
        line: dict[str, object] = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "message": record.getMessage(),
            "request_id": None if id == _NO_REQUEST else str(id),
            **self._source,
            "pid": record.process,
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        if record.stack_info:
            line["stack"] = record.stack_info
        for name, value in vars(record).items():
            if name not in _USUAL_FIELDS:
                line.setdefault(str(name), _fit_for_json(value))
        return json.dumps(line, default=repr)


def _fit_for_json(value: object) -> object:
    try:
        json.dumps(value, default=repr, allow_nan=False)
    except (TypeError, ValueError, RecursionError):
        return repr(value)
    return value
