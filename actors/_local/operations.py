"""Operations on refs. They are functions so that they never clash with an actor's methods."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, ParamSpec, TypeVar, cast

import trio

from actors._base.causes import Cause, Stopped
from actors._base.errors import ActorDied
from actors._base.quick_dataclass import dataclass
from actors._calls import calling
from actors._calls.actor import Actor
from actors._calls.any_loop import is_task_of, on_trio
from actors._calls.chains import current_chain
from actors._calls.keyed import current_turn
from actors._calls.refs import BoundMessage, target_of
from actors._calls.unawaited import has_sync_form
from actors._local.child import current_lineage
from actors._local.host import enclosing_actor
from actors._local.routes import Route
from actors._local.running_actor import RunningActor, running_actor_of

A = TypeVar("A", bound=Actor)
P = ParamSpec("P")


@dataclass(frozen=True)
class ActorInfo:
    """Describes the running incarnation of an actor. `actors.info` returns it."""

    id: str
    """The actor's id, which stays the same across restarts."""
    incarnation: int
    """Starts at 1. It rises with each restart, and when the actor's name is used again."""
    pid: int
    """The id of the process in which it runs."""
    node: str | None
    """The id of its node, or None if it does not run in a cluster's worker."""


@has_sync_form
async def tell(method: Callable[P, Awaitable[Any]], /, *args: P.args, **kwargs: P.kwargs) -> None:
    """Send a call without waiting for it to run, as in `await actors.tell(counter.add, 1)`.

    It waits only if the mailbox is full or the actor is restarting. The result is discarded, and an exception
    in the method crashes the actor. If the call cannot be queued, this raises as a call would: for example
    `EncodingError` for a wrong argument, or `ActorDied` if the actor is dead for good.
    """
    if not isinstance(method, BoundMessage):
        raise TypeError(f"expected a ref's method, as in `tell(ref.add, 1)`, not {method!r}")
    target = method.target
    if not is_task_of(host := target.scope.actor_host):
        return await on_trio(host, calling.tell, target, method.message, args, kwargs)
    return await calling.tell(target, method.message, args, kwargs)


@has_sync_form
async def stop(ref: Actor) -> None:
    """Stop the actor gracefully, with no restart, and wait until it has ended.

    Its running calls get its `grace` period to finish. If the actor is itself waiting for the code that calls
    this, the stop is only requested, since waiting would deadlock.
    """
    route = _route_of(ref, "stop")
    if not is_task_of(route.scope.actor_host):
        return await on_trio(route.scope.actor_host, stop, ref)
    await trio.lowlevel.checkpoint_if_cancelled()
    waits_for_us = route.id in current_lineage() or any(id == route.id for id, _, _ in current_chain())
    return await route.stop(not waits_for_us)


@has_sync_form
async def kill(ref: Actor, incarnation: int | None = None) -> Cause:
    """Cancel the actor at once, and return the cause of death. Its supervisor treats this as a crash.

    It kills the running incarnation. If you pass `incarnation`, it kills only that one.
    """
    route = _route_of(ref, "kill")
    if not is_task_of(route.scope.actor_host):
        return await on_trio(route.scope.actor_host, kill, ref, incarnation)
    await trio.lowlevel.checkpoint_if_cancelled()
    if incarnation is None:
        # If the actor is dead for good, no other incarnation will come, so there is no wrong one to hit.
        with suppress(ActorDied):
            incarnation = (await route.find(calling.CallAttempts(()))).incarnation
    return await route.kill(incarnation)


@has_sync_form
async def wait_dead(ref: Actor, incarnation: int | None = None) -> Cause:
    """Wait for one incarnation to die, by default the latest, and return the cause of its death."""
    route = _route_of(ref, "wait_dead")
    return await on_trio(route.scope.actor_host, route.wait_dead, incarnation)


@has_sync_form
async def info(ref: Actor) -> ActorInfo:
    """Describe the actor's running incarnation. If it is restarting, this waits as a call would."""
    route = _route_of(ref, "info")
    if not is_task_of(route.scope.actor_host):
        return await on_trio(route.scope.actor_host, info, ref)
    location = await route.find(calling.CallAttempts(current_chain()))
    route.move_to(location)
    await trio.lowlevel.cancel_shielded_checkpoint()
    return ActorInfo(route.id, location.incarnation, location.pid, location.node)


def current(self: A) -> A:
    """Return an actor's own ref, to pass to other actors. Call it as `actors.current(self)`."""
    actor = running_actor_of(self) or _own_actor("current")
    if actor.interface.options.keyed and (turn := current_turn.get()) is not None:
        return cast(A, turn.own_ref())
    return cast(A, actor.ref)


def current_incarnation() -> int:
    """Return the incarnation number of the actor that this code runs in.

    Use it as a fencing token: an outside store can refuse writes that carry a lower number. `info` is no
    substitute, because it describes the latest incarnation even when one that was replaced asks.
    """
    return _own_actor("current_incarnation").incarnation


def exit(error: BaseException | None = None) -> None:
    """End the actor that this code runs in: gracefully, or as a crash if you pass an `error`.

    Unlike `sys.exit`, this returns. The actor's `restart` policy decides whether it is started again.
    """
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
