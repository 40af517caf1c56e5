"""Formatting log records as text or JSON, with the id of their request."""

import json
import logging
import sys
from datetime import UTC, datetime
from typing import Any

import actors
from actors.wire import format_error

_NO_REQUEST = "-"
_USUAL_FIELDS = {*vars(logging.makeLogRecord({})), "message", "asctime", "request_id", "color_message"}


def set_up_worker_logging(actor: str, node: str | None, *, as_json: bool) -> None:
    """Call this after importing the user's code. Its handlers stay, as do its formats unless `as_json`."""
    logging.basicConfig(level=logging.INFO)
    for handler in logging.root.handlers:
        handler.addFilter(_add_request_id)
        if _writes_our_log(handler) and getattr(handler.formatter, "_fmt", None) == logging.BASIC_FORMAT:
            handler.setFormatter(_TextFormatter("%(levelname)s %(name)s: %(message)s"))
    if as_json:
        log_as_json(actor, node)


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
