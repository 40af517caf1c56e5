"""Noticing that the user's module starts its program on import, and saying what to do about it."""

import contextlib
from collections.abc import Iterator

import actors
from actors.basics import dataclass

_NESTED_RUN = "run() from inside a run()"  # in the text of Trio's RuntimeError


@dataclass(eq=False)
class _Import:
    name: str
    tried_to_connect: bool = False

    def explanation(self) -> actors.SpawnFailed:
        return actors.SpawnFailed(
            f"{self.name} starts its program as soon as it is imported, and every worker has to import "
            'it. Put what starts it, such as trio.run(...), under `if __name__ == "__main__":`.'
        )


# Shared by all threads, because the module may start its program on a thread of its own.
_in_progress: list[_Import] = []


def check_not_loading_script() -> None:
    """Raise `SpawnFailed` if the caller was reached by importing the user's code for a worker.

    Otherwise each worker would run the whole program again, and start more workers.
    """
    for current in _in_progress[-1:]:
        current.tried_to_connect = True
        raise current.explanation()


@contextlib.contextmanager
def importing_user_code(name: str) -> Iterator[None]:
    """Raise one `SpawnFailed` if the import starts a program, even if the module catches or wraps errors."""
    current = _Import(name)
    _in_progress.append(current)
    try:
        yield
    except (Exception, BaseExceptionGroup, SystemExit) as error:
        if current.tried_to_connect or _involves_nested_run(error):
            raise current.explanation() from error
        raise
    finally:
        _in_progress.remove(current)
    if current.tried_to_connect:
        raise current.explanation()


def _involves_nested_run(error: BaseException) -> bool:
    pending, seen = [error], set()
    while pending:
        error = pending.pop()
        if isinstance(error, RuntimeError) and _NESTED_RUN in str(error):
            return True
        seen.add(id(error))
        members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
        related = (error.__cause__, error.__context__, *members)
        pending += [other for other in related if other is not None and id(other) not in seen]
    return False
