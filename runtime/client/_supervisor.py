"""Supervisors whose children run in worker processes, anywhere in the cluster."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar, TypeVarTuple, Unpack, cast

import trio

import actors
from actors import Cause, Restart, Strategy
from actors.wire import BaseSupervisor, Location, hiding_own_frames, make_ref, split_factory
from runtime.base._checks import check_name
from runtime.base._public import public
from runtime.base._waiting import first_of, persistently
from runtime.client.session._session import ClusterSession
from runtime.model._env import SpawnOptions
from runtime.model._gangs import check_needs_or_slot
from runtime.model._specs import ActorSpec

A = TypeVar("A", bound=actors.Actor)
Args = TypeVarTuple("Args")


@public
class ClusterSupervisor(BaseSupervisor):
    """A supervisor whose children each run in a worker, on any node. Get one from `Cluster.open_supervisor`.

    It decides on restarts in your process, so it restarts children only while your event loop runs.
    """

    def __init__(self, session: ClusterSession, strategy: Strategy, max_restarts: int, within: float) -> None:
        super().__init__(strategy, max_restarts, within)
        self._session = session

    @hiding_own_frames
    async def spawn(
        self,
        cls: Callable[[*Args], A],
        /,
        *args: *Args,
        name: str | None = None,
        restart: Restart = "permanent",
        **options: Unpack[SpawnOptions],
    ) -> A:
        """Start `cls(*args)` in a process of its own, and return its ref once it is ready.

        `name` is unique only within this supervisor. `restart` says after which deaths the child is
        restarted. The other options are `env`, `slot` and the placement options. Raises `SpawnFailed` if the
        child cannot start.
        """
        session = self._session
        if name is not None:
            check_name(name)
        needs = check_needs_or_slot(options, SpawnOptions)
        actor_class, positional, keywords = split_factory(cls, args)
        program = await session.ship(actor_class, positional, keywords, options.get("env"))

        def make_child(last_incarnation: int) -> _RemoteChild:
            spec = session.new_spec(actor_class, name, program, needs)
            spec = replace(spec, restart=None, last_incarnation=last_incarnation, ancestors=self._ancestors)
            return _RemoteChild(session, replace(spec, slot=options.get("slot")), actor_class)

        return cast(A, await self._supervise(make_child, name, restart))


class _RemoteChild:
    def __init__(self, session: ClusterSession, spec: ActorSpec, cls: type[actors.Actor]) -> None:
        self.label = spec.label
        self.cls: type = cls
        self.grace = spec.program.grace
        self._route = session.route(spec.id, spec.label)
        self.ref: Any = make_ref(cls, self._route)
        self._session = session
        self._directory = session.directory
        self._spec = spec
        self._incarnation = spec.last_incarnation
        self._created = False
        self._is_yet_to_stop = False
        """Whether the head was down for the last stop. The actor then gets its teardown when it is back."""
        self._stop_wanted = trio.Event()
        self._stop_is_final = False

    async def run(self, delay: float, started: Callable[[int], None]) -> Cause:
        await trio.sleep(delay)
        self._stop_wanted = trio.Event()
        expected = self._incarnation + 1
        try:
            outcome = await self._start()
            if isinstance(outcome, Location):
                self._route.move_to(outcome)
            elif outcome is not None:
                return outcome
            await trio.lowlevel.checkpoint_if_cancelled()
            started(self._incarnation)
            watch = partial(persistently, self._directory.watch, self._spec.id, self._incarnation)
            cause: Cause = await first_of(watch, self._stop_when_asked)
            return cause
        except trio.Cancelled:
            if self._created:
                await self._session.finish_even_if_cancelled(self._directory.abort, self._spec.id, expected)
                self._incarnation = expected
            raise
        finally:
            self._route.forget_location()

    def request_stop(self, *, final: bool) -> None:
        self._stop_is_final = final
        self._stop_wanted.set()

    async def retire(self, cause: Cause) -> None:
        if self._is_yet_to_stop:
            stop = actors.Stopped("supervisor")
            await self._session.finish_even_if_cancelled(self._directory.request_end, self._spec.id, stop)
        elif self._created:
            await self._session.finish_even_if_cancelled(self._directory.retire, self._spec.id)

    async def _start(self) -> Location | Cause | None:
        """Start an incarnation. Return its location, why it failed, or None if it started and then died."""
        if not self._created:
            listing = await self._session.create(self._spec)
            self._created = True
            self._incarnation += 1
            return listing.location
        self._incarnation, outcome = await persistently(
            self._directory.restart, self._spec.id, self._incarnation
        )
        return outcome

    async def _stop_when_asked(self) -> Cause:
        await self._stop_wanted.wait()
        await self._route.flush()
        head_timeout = self._session.settings.head_timeout
        while True:
            self._session.endpoint.actor_host.note_stopping_child(self.grace + 2 * head_timeout)
            with trio.move_on_after(head_timeout):
                await persistently(
                    self._directory.halt, self._spec.id, self._incarnation, self._stop_is_final
                )
            # `watch` reports the death first, unless the head is down or the child is stopping children.
            await trio.sleep(self.grace + head_timeout)
            if not await self._session.head_answers():
                self._is_yet_to_stop = self._stop_is_final
                return actors.Stopped("supervisor")
