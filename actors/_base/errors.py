"""The errors that callers see."""

import functools
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar, cast

from actors._base.causes import Cause
from actors._base.tracebacks import hide_own_frames

F = TypeVar("F", bound=Callable[..., Awaitable[Any]])


class ActorError(Exception):
    """The base of every error that this library raises about an actor or a call."""


class RemoteError(ActorError):
    """The handler raised. Also an instance of the original class, where that is already imported."""

    type_name: str
    remote_traceback: str


class ActorDied(ActorError):
    """The callee is confirmed dead."""

    def __init__(self, actor: str, may_have_run: bool, cause: Cause) -> None:
        super().__init__(actor, may_have_run, cause)
        self.actor = actor
        self.may_have_run = may_have_run
        self.cause = cause

    def __str__(self) -> str:
        return f"{self.actor} is dead: {self.cause}. {_outcome(self.may_have_run)}"


class ActorUnreachable(ActorError):
    """There is no link to the callee, and no verdict on whether it lives."""

    def __init__(self, actor: str, may_have_run: bool, reason: str = "no link") -> None:
        super().__init__(actor, may_have_run, reason)
        self.actor = actor
        self.may_have_run = may_have_run
        self.reason = reason

    def __str__(self) -> str:
        return f"{self.actor} is unreachable: {self.reason}. {_outcome(self.may_have_run)}"


class Overloaded(ActorError):
    """The callee refused the call, which did not run."""


class EncodingError(ActorError):
    """A value does not fit its annotation, cannot be sent, or is too large."""

    def __init__(self, problem: str, path: str = "") -> None:
        super().__init__(problem, path)
        self.problem = problem
        self.path = path

    def __str__(self) -> str:
        return f"{self.path}: {self.problem}" if self.path else self.problem


class UnknownMethod(ActorError, AttributeError):
    """The actor has no message of that name."""


class SpawnFailed(ActorError):
    """An actor's first start failed."""


class TooManyRestarts(ActorError):
    """A supervisor's children died more often than its budget allows."""


class CallCycle(ActorError):
    """The call could never start, because it is waited on by whatever occupies its target."""


class ActorNotFound(ActorError):
    """Nothing has that name or id."""


class NameTaken(ActorError):
    """Something else already has that name."""


class Unauthorized(ActorError):
    """The two ends of a link hold different tokens."""


def hiding_own_frames(function: F) -> F:
    """For an async function that users call, whose `ActorError` is about their code and not about ours."""

    @functools.wraps(function)
    async def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return await function(*args, **kwargs)
        except ActorError as error:
            hide_own_frames(error)
            raise

    return cast(F, call)


def _outcome(may_have_run: bool) -> str:
    if may_have_run:
        return "The call may have run; if repeating it is safe, mark the method @actors.idempotent."
    return "The call did not run."
