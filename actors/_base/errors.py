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
    """The actor's method raised an exception.

    If the caller has imported the exception's class, this is an instance of that class too. So `except
    KeyError` catches a `KeyError` from another process.
    """

    type_name: str
    """The name of the original exception's class."""
    remote_traceback: str
    """The traceback from the process in which it was raised."""


class ActorDied(ActorError):
    """The actor is known to be dead, and the call could not be sent to a later incarnation."""

    def __init__(self, actor: str, may_have_run: bool, cause: Cause) -> None:
        super().__init__(actor, may_have_run, cause)
        self.actor = actor
        """The actor's label, such as "Counter(visits)"."""
        self.may_have_run = may_have_run
        """False only if the call certainly did not start."""
        self.cause = cause
        """Why the actor died."""

    def __str__(self) -> str:
        return f"{self.actor} is dead: {self.cause}. {_outcome(self.may_have_run)}"


class ActorUnreachable(ActorError):
    """The actor cannot be reached, and it is not known whether it is alive."""

    def __init__(self, actor: str, may_have_run: bool, reason: str = "no link") -> None:
        super().__init__(actor, may_have_run, reason)
        self.actor = actor
        """The actor's label, or the address that could not be reached."""
        self.may_have_run = may_have_run
        """False only if the call certainly did not start."""
        self.reason = reason
        """What went wrong, in words."""

    def __str__(self) -> str:
        return f"{self.actor} is unreachable: {self.reason}. {_outcome(self.may_have_run)}"


class Overloaded(ActorError):
    """The actor or deployment had no room for the call. The call did not run, so it is safe to retry."""


class EncodingError(ActorError):
    """A value does not fit its annotation, cannot be sent, or is too large."""

    def __init__(self, problem: str, path: str = "") -> None:
        super().__init__(problem, path)
        self.problem = problem
        """What is wrong, and how to fix it."""
        self.path = path
        """Where in the value the problem is, such as "order.items[2]". It may be empty."""

    def __str__(self) -> str:
        return f"{self.path}: {self.problem}" if self.path else self.problem


class UnknownMethod(ActorError, AttributeError):
    """The actor has no public async method of that name, or the method was called in the wrong way."""


class SpawnFailed(ActorError):
    """An actor's first start failed. If its own code raised an exception, that is the `__cause__`."""


class TooManyRestarts(ActorError):
    """A supervisor needed more than `max_restarts` restarts within `within` seconds, and gave up."""


class CallCycle(ActorError):
    """The call would deadlock: its actor is busy with the very calls that are waiting for this one."""


class ActorNotFound(ActorError):
    """No actor or deployment has that name or id."""


class NameTaken(ActorError):
    """Another actor or deployment already has that name."""


class Unauthorized(ActorError):
    """The two ends of a connection hold different tokens, disagree about TLS, or run releases that differ."""


class WrongRelease(Unauthorized):
    """The peer runs a release that cannot work with this one. Trying again would not help."""


def hiding_own_frames(function: F) -> F:
    """Decorate an async function that users call, so that its `ActorError` shows only their frames."""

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
