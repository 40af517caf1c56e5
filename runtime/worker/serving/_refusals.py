"""Telling our own refusals, such as an overloaded deployment or a missing key, from faults in an ASGI app."""

import sys
from contextvars import ContextVar

from actors import Overloaded
from runtime.model.serving._request import HTTPError


class RefusalWatch:
    """Notices an `Overloaded` or `HTTPError` that the app does not handle. Make it in the request's task."""

    def __init__(self) -> None:
        self.reported: Exception | None = None
        """What Django reported. It answers 500 for an exception, and does not raise it again."""
        self._token = _current.set(self)

    def close(self) -> None:
        _current.reset(self._token)

    def is_being_handled(self) -> bool:
        return (self.reported or _refusal_in(sys.exception())) is not None

    def raise_if_uncaught(self, error: Exception | None) -> None:
        """Raise the refusal, which the ingress turns into a status. `error` is what the app raised."""
        if (refusal := self.reported or _refusal_in(error)) is not None:
            raise refusal


_current: ContextVar[RefusalWatch | None] = ContextVar("refusal_watch", default=None)


def watch_django() -> None:
    if (signals := sys.modules.get("django.core.signals")) is not None:
        signals.got_request_exception.connect(_note_djangos_error)


def _note_djangos_error(**_: object) -> None:
    if (watch := _current.get()) is not None:
        watch.reported = _refusal_in(sys.exception())


def _refusal_in(error: BaseException | None) -> Exception | None:
    if isinstance(error, BaseExceptionGroup):
        members = [_refusal_in(each) for each in error.exceptions]
        return None if None in members else members[0]
    return error if isinstance(error, Overloaded | HTTPError) else None
