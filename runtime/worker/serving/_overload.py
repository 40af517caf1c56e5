"""Telling an overloaded deployment, further down a pipeline, from a fault in the ASGI app that called it."""

import sys
from contextvars import ContextVar

from actors import Overloaded


class OverloadWatch:
    """Notices an `Overloaded` that the app does not handle. Create it in the request's task."""

    def __init__(self) -> None:
        self.reported: Overloaded | None = None
        """What Django reported. It answers 500 for an exception, and does not raise it again."""
        _current.set(self)

    def is_being_handled(self) -> bool:
        return (self.reported or _overload_in(sys.exception())) is not None

    def raise_if_uncaught(self, error: Exception | None) -> None:
        """Raise the overload, which the ingress turns into 503. `error` is what the app raised."""
        if (overload := self.reported or _overload_in(error)) is not None:
            raise overload


_current: ContextVar[OverloadWatch | None] = ContextVar("overload_watch", default=None)


def watch_django() -> None:
    if (signals := sys.modules.get("django.core.signals")) is not None:
        signals.got_request_exception.connect(_note_djangos_error)


def _note_djangos_error(**_: object) -> None:
    if (watch := _current.get()) is not None:
        watch.reported = _overload_in(sys.exception())


def _overload_in(error: BaseException | None) -> Overloaded | None:
    if isinstance(error, BaseExceptionGroup):
        members = [_overload_in(each) for each in error.exceptions]
        return None if None in members else members[0]
    return error if isinstance(error, Overloaded) else None
