"""What all of the workload's roles share: their pace, and the recording of each operation."""

import itertools
import math
import random
from collections.abc import Callable
from dataclasses import dataclass

import trio

import actors
import runtime
from tests.simulation.history import Began, Ended, record


@dataclass(frozen=True)
class Pace:
    beat: float
    """About the time between one role's operations."""
    patience: float
    """How long after the last fault everything must work again."""


class Caller:
    def __init__(
        self,
        cluster: runtime.Cluster,
        journal: str,
        name: str,
        seed: int,
        pace: Pace,
        calm: trio.Event,
        may_lose_lease: Callable[[], bool] = lambda: False,
    ) -> None:
        self._cluster = cluster
        self._journal = journal
        self._name = name
        self._random = random.Random(seed)
        self._pace = pace
        self._calm = calm
        self._may_lose_lease = may_lose_lease
        self._numbers = itertools.count(1)

    async def _control(self, kind, target, operation, **options):
        """The operation's result, or None."""
        return (await self._attempt(kind, target, lambda _: operation(), **options))[1]

    async def _attempt(
        self,
        kind,
        target,
        operation,
        idempotent=False,
        *,
        lane=None,
        version=None,
        impatient=False,
        received=(),
        retries=0,
    ):
        """Record one operation, and return `(True, result)` or `(None, None)`. Some get a short deadline."""
        op = f"{self._name}:{next(self._numbers)}"
        hurried = impatient and not self._calm.is_set() and self._random.random() < 0.15

        def end(outcome, answerers=(), **details):
            workers = [*answerers, *(worker for _, worker in received)]
            items = [item for item, _ in received]
            record(self._journal, Ended(op, outcome, workers=workers, items=items, **details))

        record(self._journal, Began(op, self._name, kind, target, idempotent, lane, version, retries))
        with trio.move_on_after(self._duration() if hurried else math.inf):
            try:
                result = await operation(op)
            except trio.Cancelled:
                end("cancelled")
                raise
            except Exception as error:
                outcome = "error" if _is_typed(error) else "untyped"
                end(outcome, may_have_run=_may_have_run(error), detail=repr(error))
            except BaseExceptionGroup as group:
                end("untyped", may_have_run=True, detail=repr(group))
                raise
            else:
                end("ok", result if isinstance(result, list) else ())
                return True, result
        return None, None

    def _duration(self):
        return self._random.choice((0, 0.05, 0.3, 1)) * self._random.random() * self._pace.beat

    async def _rest(self):
        await trio.sleep(
            self._random.choice((0.1, 0.5, 1.5)) * self._random.uniform(0.2, 1) * self._pace.beat
        )


def _is_typed(error):
    """The workload catches what its own handlers raise, so a `RemoteError` is one of the runtime's own."""
    return isinstance(error, actors.ActorError) and not isinstance(error, actors.RemoteError)


def _may_have_run(error):
    return getattr(error, "may_have_run", not isinstance(error, actors.Overloaded | actors.ActorNotFound))
