"""Operations on refs. They are functions so that they never clash with an actor's methods."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar, cast

import trio
from trio.lowlevel import in_trio_task

from actors._base.causes import Cause, Stopped
from actors._base.errors import ActorDied
from actors._calls import calling
from actors._calls.actor import Actor
from actors._calls.any_loop import on_trio
from actors._calls.chains import current_chain
from actors._calls.refs import BoundMessage, target_of
from actors._local.child import current_lineage
from actors._local.host import enclosing_actor
from actors._local.routes import Route
from actors._local.running_actor import RunningActor, running_actor_of

A = TypeVar("A", bound=Actor)
P = ParamSpec("P")


@dataclass(frozen=True)
class ActorInfo:
    id: str
    incarnation: int
    """Rises with each restart, and when a name is used again."""
    pid: int
    node: str | None
    """None outside a cluster's workers."""


async def tell(method: Callable[P, Awaitable[Any]], /, *args: P.args, **kwargs: P.kwargs) -> None:
    """Send a message without waiting for it to run. An exception in it crashes the actor."""
    if not isinstance(method, BoundMessage):
        raise TypeError(f"expected a ref's method, as in `tell(ref.add, 1)`, not {method!r}")
    if not in_trio_task():
        return await on_trio(
            method.target.scope.actor_host, calling.tell, method.target, method.message, args, kwargs
        )
    return await calling.tell(method.target, method.message, args, kwargs)


async def stop(ref: Actor) -> None:
    """Stop the actor gracefully and for good. If it is waiting for the caller, only ask it to."""
    route = _route_of(ref, "stop")
    if not in_trio_task():
        return await on_trio(route.scope.actor_host, stop, ref)
    await trio.lowlevel.checkpoint_if_cancelled()
    waits_for_us = route.id in current_lineage() or any(id == route.id for id, _, _ in current_chain())
    return await route.stop(not waits_for_us)


async def kill(ref: Actor, incarnation: int | None = None) -> Cause:
    """Crash one incarnation, by default the running one, and return the cause once it is dead."""
    route = _route_of(ref, "kill")
    if not in_trio_task():
        return await on_trio(route.scope.actor_host, kill, ref, incarnation)
    await trio.lowlevel.checkpoint_if_cancelled()
    if incarnation is None:
        try:
            incarnation = (await route.find(calling.CallAttempts(()))).incarnation
        except ActorDied:
            # No other incarnation will come, so there is no wrong one to hit.
            incarnation = None
    return await route.kill(incarnation)


async def wait_dead(ref: Actor, incarnation: int | None = None) -> Cause:
    """Wait for one incarnation to die, by default the latest, and return the cause."""
    route = _route_of(ref, "wait_dead")
    return await on_trio(route.scope.actor_host, route.wait_dead, incarnation)


async def info(ref: Actor) -> ActorInfo:
    """Describe the running incarnation, waiting for a restart as a call would."""
    route = _route_of(ref, "info")
    if not in_trio_task():
        return await on_trio(route.scope.actor_host, info, ref)
    location = await route.find(calling.CallAttempts(current_chain()))
    route.move_to(location)
    await trio.lowlevel.cancel_shielded_checkpoint()
    return ActorInfo(route.id, location.incarnation, location.pid, location.node)


def current(self: A) -> A:
    """Inside an actor, its own ref."""
    return cast(A, (running_actor_of(self) or _own_actor("current")).ref)


def current_incarnation() -> int:
    """Inside an actor, its own incarnation's number, for an outside store to refuse lower ones by.

    `info` will not do for that: it describes the latest incarnation, even to one that has been replaced.
    """
    return _own_actor("current_incarnation").incarnation


def exit(error: BaseException | None = None) -> None:
    """Inside an actor, end it: gracefully, or as a crash if given an error. This returns."""
    actor = _own_actor("exit")

    def end() -> None:
        if error is None:
            actor.stop(Stopped("itself"))
        else:
            actor.crash(error)

    if trio.lowlevel.in_trio_run():
        end()
    else:
        trio.from_thread.run_sync(end, trio_token=actor.actor_host.portal.token)


def _own_actor(operation: str) -> RunningActor:
    actor = enclosing_actor()
    if actor is None:
        raise RuntimeError(f"actors.{operation}() works only inside a spawned actor")
    return actor


def _route_of(ref: Actor, operation: str) -> Route:
    target = target_of(ref)
    if not isinstance(target, Route):
        raise TypeError(
            f"actors.{operation}() needs a ref to one actor, and {target.label} is a handle to a "
            "deployment or service; use cluster.undeploy() or cluster.status()"
        )
    return target
