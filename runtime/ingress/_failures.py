"""What an HTTP or gRPC client is told about each way in which a request can fail."""

import json
import logging
import time
from collections import Counter
from dataclasses import dataclass
from http.client import responses

from actors import ActorDied, ActorNotFound, ActorUnreachable, Overloaded, RemoteError, UnknownMethod
from runtime.base._errors import StoreUnavailable
from runtime.model.serving._request import BadBody, FormBody, HTTPError, RawHeaders

logger = logging.getLogger("runtime.ingress")

_MAX_WARNINGS_A_SECOND = 20


@dataclass(eq=False)
class Failure(Exception):
    status: int
    message: str
    field: str | None = None
    headers: RawHeaders = ()

    def to_json(self, request_id: str) -> bytes:
        report = {"error": self.message, "status": self.status, "request_id": request_id}
        return json.dumps(report if self.field is None else {**report, "field": self.field}).encode()


def unavailable(why: str) -> Failure:
    return Failure(503, f"{why}; try again shortly", headers=[(b"retry-after", b"1")])


def timed_out() -> Failure:
    return Failure(504, "the request took too long, and was cancelled")


class _Repeats:
    """Logs a few failures of each status a second. Overload and time-outs come in floods."""

    def __init__(self) -> None:
        self._second = 0
        self._logged = Counter[int]()

    def warn(self, request_id: str, path: str, failure: Failure) -> None:
        if (second := int(time.monotonic())) != self._second:
            self._second, self._logged = second, Counter()
        self._logged[failure.status] += 1
        if (count := self._logged[failure.status]) <= _MAX_WARNINGS_A_SECOND:
            more = "; more in this second are only counted" if count == _MAX_WARNINGS_A_SECOND else ""
            text = "request %s to %r got %d: %r%s"
            logger.warning(text, request_id, path, failure.status, failure.message[:200], more)


_repeats = _Repeats()


def explain(error: Exception, request_id: str, path: str) -> Failure:
    """Turn an error into an answer. Details of the server's internals go only to the log."""
    if (failure := _expected(error)) is not None:
        if failure.status >= 500:
            _repeats.warn(request_id, path, failure)
        return failure
    if isinstance(error, ActorDied | ActorUnreachable):
        logger.warning("request %s to %r failed: %s", request_id, path, error)
        if error.may_have_run:
            return Failure(502, "the replica was lost while it had this request, which may have run")
        return unavailable("no replica is available")
    if isinstance(error, RemoteError):
        logger.error("request %s to %r failed:\n%s", request_id, path, error.remote_traceback.rstrip())
    else:
        logger.error("request %s to %r failed", request_id, path, exc_info=error)
    return Failure(500, "internal error; the server's log has it under this request's id")


def _expected(error: Exception) -> Failure | None:
    if isinstance(error, HTTPError):
        # A subclass need not have run our constructor, and attributes can be changed.
        status, message = getattr(error, "status", None), getattr(error, "message", None)
        if type(status) is not int or not 400 <= status <= 599:
            return None
        text = str(message or responses.get(status, "error"))
        return Failure(status, text, headers=[(b"retry-after", b"1")] if status in (429, 503) else ())
    if isinstance(error.__cause__ if isinstance(error, RemoteError) else error, Overloaded):
        return unavailable("the service is overloaded")
    if isinstance(error, RemoteError):
        return None  # A handler's error can also be of any class below, such as `TimeoutError`.
    if isinstance(error, Failure):
        return error
    if isinstance(error, StoreUnavailable):
        if error.may_have_run:
            return Failure(502, "the store was lost while it had this request, which may have taken effect")
        return unavailable("the store is unavailable")
    if isinstance(error, BadBody):
        return Failure(415 if isinstance(error, FormBody) else 422, str(error), error.path or None)
    if isinstance(error, TimeoutError):
        return timed_out()
    if isinstance(error, ActorNotFound | UnknownMethod):
        return Failure(404, "this is no longer served")
    return None
