"""Recognizing code that was written for one event loop and run on the other."""

from collections.abc import Iterator

from actors._base.errors import ActorError

_SYMPTOM_TYPES = (RuntimeError, TypeError, AttributeError)
_ASYNCIO_ON_TRIO = (
    "no running event loop",
    "There is no current event loop",
    "received unrecognized yield message",
    "should be used inside a task",
    "await wasn't used with future",
    "'NoneType' object has no attribute 'create_future'",  # from a lock, an event or a queue
)
_TRIO_ON_ASYNCIO = ("must be called from async context", "Task got bad yield")

_NEEDS_ASYNCIO = (
    "this code needs asyncio, and it ran on Trio. Declare the actor as "
    '`class Name(actors.Actor, loop="asyncio")`; for a task, call asyncio.run in a plain function.'
)
_NEEDS_TRIO = (
    'this code needs Trio, and its actor is declared with loop="asyncio". Use what asyncio has in '
    "its place, or move the code to an actor without that option."
)
_ADVICE = {"trio": (_ASYNCIO_ON_TRIO, _NEEDS_ASYNCIO), "asyncio": (_TRIO_ON_ASYNCIO, _NEEDS_TRIO)}


def explain_wrong_loop(error: BaseException, loop: str) -> BaseException:
    """Return `error`, or one with advice if it shows that code running on `loop` needs the other loop."""
    symptoms, advice = _ADVICE[loop]
    for each in _related(error):
        # Compare exact types: a subclass may have a `__str__` that fails, or may come from another actor.
        if type(each) in _SYMPTOM_TYPES and each.args and isinstance(text := each.args[0], str):
            if text.endswith(advice):
                return error
            if symptom := next((symptom for symptom in symptoms if symptom in text), None):
                explained = RuntimeError(f"{symptom}: {advice}")
                explained.__cause__ = error
                return explained
    return error


def _related(error: BaseException) -> Iterator[BaseException]:
    """Yield `error`, its members and its causes. `__context__` is skipped, since that error was handled."""
    pending, seen = [error], set()
    while pending:
        error = pending.pop()
        if id(error) not in seen and not isinstance(error, ActorError):
            seen.add(id(error))
            yield error
            pending += error.exceptions if isinstance(error, BaseExceptionGroup) else ()
            pending += [error.__cause__] if error.__cause__ is not None else ()
