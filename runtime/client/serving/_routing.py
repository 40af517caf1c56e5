"""One process's view of a deployment: its replicas, their loads, and the requests that wait for one.

Callers use this from their own tasks. The `Router` actor keeps it up to date.
"""

import itertools
import logging
import math
from collections.abc import Iterable
from functools import partial

import trio

import actors
from actors import ActorDied, Overloaded, wire
from actors.basics import dataclass
from runtime.base._waiting import Event, Waiter, WaitQueue
from runtime.client.serving._choice import (
    RetryBudget,
    has_room,
    point_of_key,
    point_of_request,
)
from runtime.client.serving._replicas import Group, RoutedReplica, ShardGroup
from runtime.model.serving._spec import Table

logger = logging.getLogger("runtime.serve")

_MIN_RETRY_BURST = 100


@dataclass(eq=False, slots=True, kw_only=True)
class _Waiter(Waiter[RoutedReplica]):
    key: str | None
    point: float
    """A canary whose share is above this gets the request."""
    is_last_attempt: bool
    owner: tuple[Group | None, RoutedReplica | None] = (None, None)
    """A cache: the group from which the key's replica was chosen, and that replica."""

    @property
    def is_restricted(self) -> bool:
        return self.key is not None or self.is_last_attempt


class Routing:
    def __init__(self, endpoint: wire.Endpoint, name: str) -> None:
        self.name = name
        self.replicas: dict[str, RoutedReplica] = {}
        self.queue: WaitQueue[_Waiter] = WaitQueue()
        self.table: Table | None = None
        self.has_router = False
        self.requests = 0
        self.next_request: trio.Event | None = None
        """The router puts an event here, to hear of the end of an idle spell."""
        self.most_held = 0
        """The highest value to which any replica's `max_ongoing` has stretched."""
        self.changes = wire.ChangeNotifier()
        """Notified when the replicas change, when a queue forms, and when other routers fill a replica."""
        self.last_death: ActorDied | None = None
        self._gauge = wire.meters.gauge(lambda: len(self.queue), "queued", name)
        self._endpoint = endpoint
        self._main = self._canary = Group([], 1, endpoint.actor_host.random)
        """The two are the same unless both a canary and the other version have a replica."""
        self._share = 0.0
        self._places: Group | None = None
        """The replicas of both versions, while keys keep their places through a rollout."""
        self._offset = endpoint.actor_host.random.random()
        self._dead: wire.BoundedDict[str, bool] = wire.BoundedDict(4096)
        self._budget = RetryBudget(trio.current_time())

    @property
    def any_reachable(self) -> bool:
        """Whether a replica answers that the first queued request could go to."""
        replicas: Iterable[RoutedReplica | None] = self.replicas.values()
        if isinstance(self._main, ShardGroup) and self.queue and (first := next(iter(self.queue))).key:
            replicas = [self._owner_for(first)]
        return any(each and each.answering and each.load() < math.inf for each in replicas)

    def pick(self, key: str | None) -> wire.CallChannel | None:
        """Return the channel of a replica with room, unless requests are queued. This is the fast path."""
        self.requests += 1
        if self.next_request is not None:
            self.next_request.set()
            self.next_request = None
        if self.queue:
            return None
        group = self._group_at(self._point_of(key)) if self._share else self._main
        replica = group.chooser.choose() if key is None else group.choose_for(key)
        return None if replica is None else replica.channel

    async def wait_for_place(
        self, key: str | None, attempts: wire.CallAttempts, woken: Event
    ) -> wire.CallChannel:
        if pause := attempts.pause:
            attempts.pause = 0.0
            await wire.AnyLoopNotifier().wait(pause)
        is_last_attempt = attempts.may_have_run == wire.MAX_RERUNS
        waiter = _Waiter(woken, key=key, point=self._point_of(key, attempts), is_last_attempt=is_last_attempt)
        self.queue.add(waiter, is_retry=attempts.count > 0)
        # Queued requests cannot use any free place. So if the first of them accepts any replica, every
        # replica is full, and there is no need to look.
        first = next(iter(self.queue))
        if first is waiter or first.is_restricted or self._share:
            self._serve([waiter])
        try:
            if (replica := waiter.place) is None:
                if not attempts.count and self.table and len(self.queue) > self._queue_limit(self.table):
                    raise self._overloaded(self.table)
                if len(self.queue) == 1:
                    self.changes.notify()
                if self._share:
                    # A version that hangs is soon full, and its requests then fail here.
                    attempts.queued_for = self._group_at(waiter.point).replicas[0].member.version
                replica = await waiter.wait()
        except BaseException:
            self.queue.pop(waiter, None)
            if waiter.place is not None:
                _take_back_promise(waiter.place, waiter)
                self.dispatch()
            elif isinstance(waiter.error, ActorDied | actors.ActorUnreachable):
                waiter.error.may_have_run = attempts.may_have_run > 0
            raise
        _take_back_promise(replica, waiter)
        return replica.last_attempts if waiter.is_last_attempt else replica.channel

    def dispatch(self) -> None:
        """Give places to waiting requests in order, passing over those whose own replica is full."""
        self._serve(self.queue)

    def refill(self, replica: RoutedReplica) -> None:
        """Like `dispatch` when only `replica` has gained room. Its cost does not grow with the replicas."""
        if not replica.answering or replica.retired:
            return
        group = self._canary if self._canary.has_version_of(replica) else self._main
        if group.model_chooser is not None:
            # A request for a hot key may go to yet another replica.
            self._serve(itertools.takewhile(lambda _: has_room(replica), self.queue))
            return
        served = []
        for waiter in self.queue if has_room(replica) else ():
            if self._share and self._group_at(waiter.point) is not group:
                continue
            if waiter.key is not None and self._owner_for(waiter) is not replica:
                continue
            if _can_take(replica, waiter):
                served.append(_promise(replica, waiter))
                if not has_room(replica):
                    break
        self._wake(served)

    def update(self, table: Table | None) -> None:
        """Apply the controller's table. It may be out of date, so a replica known to be dead stays out."""
        is_first, self.table = self.table is None, table
        listed = {member.id: member for member in (table.members if table else [])}
        for id in self.replicas.keys() - listed.keys():
            self.replicas.pop(id).retired = True
        for id, member in listed.items():
            if id not in self.replicas and not self._dead.get(id):
                self.replicas[id] = RoutedReplica(self._endpoint, member, self)
        self._rebuild()
        if is_first and table is not None:
            # These requests were queued before the limit was known.
            self.queue.fail(partial(self._overloaded, table), spare=self._queue_limit(table))

    def set_answering(self, replica: RoutedReplica, answering: bool) -> None:
        if replica.answering != answering:
            replica.answering = answering
            self._rebuild()

    def reconnect(self, replica: RoutedReplica) -> None:
        """Open new channels to a replica whose link was lost. It gets no calls until it answers a probe."""
        if self.replicas.get(replica.id) is replica:
            replica.retired = True
            self.replicas[replica.id] = RoutedReplica(self._endpoint, replica.member, self)
            self._rebuild()

    def mark_dead(self, id: str, death: ActorDied, how: str) -> None:
        """Take a dead replica out of routing. `how` tells the log what revealed the death."""
        if self._dead.get(id):
            return
        self._dead.put(id, True)
        if (replica := self.replicas.pop(id, None)) is not None:
            replica.retired = True
            self._rebuild()
        if not isinstance(death.cause, actors.Stopped):
            self.last_death = death
            logger.warning("replica %s is out of routing: %s, seen by %s", death.actor, death.cause, how)

    def may_rerun(self, attempts: wire.CallAttempts) -> bool:
        # The burst is enough for every replica to die twice while it is full.
        members = self.table.members if self.table else []
        capacity = sum(max(each.max_ongoing, self.most_held) for each in members)
        burst, longest = max(_MIN_RETRY_BURST, 2 * capacity), self._endpoint.limits.restart_timeout
        pause = self._budget.spend(self.requests, burst, trio.current_time(), longest)
        attempts.pause = pause or 0.0
        return pause is not None

    def _queue_limit(self, table: Table) -> int:
        # Requests that only wait for a replica to start or to answer its first probe do not count.
        unheard = sum(each.max_ongoing for each in self.replicas.values() if each.answering is None)
        return table.max_queued + (unheard if self.replicas else table.at_once)

    def _overloaded(self, table: Table) -> Overloaded:
        return Overloaded(
            f"{self.name} is full, with {table.max_queued} requests queued here; try again later, "
            "add replicas, or raise max_queued"
        )

    def _point_of(self, key: str | None, attempts: wire.CallAttempts | None = None) -> float:
        """Return the number that decides a request's version. It does not depend on the load."""
        if key is not None:
            return self._point_of_key(key)
        if attempts is None or attempts.channel is None:
            # A request that `pick` could not place gets the same number again as it joins the queue.
            return point_of_request(self.requests, self._offset)
        if (
            self._canary is not self._main
            and (refuser := self.replicas.get(attempts.channel.actor_id)) is not None
        ):
            return self._point_of_version(refuser)
        return self._endpoint.actor_host.random.random()

    def _point_of_key(self, key: str) -> float:
        owner = self._places and self._places.owner_of(key)
        if owner and not (owner.place in self._main.places and owner.place in self._canary.places):
            return self._point_of_version(owner)
        return point_of_key(key)

    def _point_of_version(self, replica: RoutedReplica) -> float:
        return 0.0 if self._canary.has_version_of(replica) else math.nextafter(1, 0)

    def _group_at(self, point: float) -> Group:
        return self._canary if point < self._share else self._main

    def _serve(self, waiters: Iterable[_Waiter]) -> None:
        served = []
        full: set[Group | str] = set()
        for waiter in waiters:
            group, key = self._group_at(waiter.point), waiter.key
            if group in full or key in full:
                continue
            if key is not None and group.model_chooser is not None:
                if (replica := group.choose_for(key)) is None:
                    full.add(key)
            elif key is not None:
                replica = self._owner_for(waiter)
            elif waiter.is_last_attempt:
                replica = next((each for each in group.chooser.replicas if _can_take(each, waiter)), None)
            elif (replica := group.chooser.choose()) is None:
                if self._canary is self._main:
                    break
                full.add(group)
            if replica is not None and _can_take(replica, waiter):
                served.append(_promise(replica, waiter))
        self._wake(served)

    def _wake(self, served: list[_Waiter]) -> None:
        for waiter in served:
            del self.queue[waiter]
            waiter.woken.set()

    def _owner_for(self, waiter: _Waiter) -> RoutedReplica | None:
        group = self._group_at(waiter.point)
        if waiter.owner[0] is not group and waiter.key is not None:
            waiter.owner = group, group.owner_of(waiter.key)
        return waiter.owner[1]

    def _rebuild(self) -> None:
        table, random = self.table, self._endpoint.actor_host.random
        at_once, split = (table.at_once, table.canary) if table else (1, None)
        # Use the table's order, which is the same in every router.
        listed = [
            self.replicas[each.id] for each in (table.members if table else []) if each.id in self.replicas
        ]
        usable = [each for each in listed if each.answering is not False]
        canaries = [each for each in usable if split and each.member.version == split.version]
        if table is not None and table.keyed:
            self._main = self._canary = ShardGroup([each for each in usable if each.answering], table, random)
            self._share = 0.0
        # If one version has no replica, the other takes all the requests.
        elif split and 0 < len(canaries) < len(usable):
            others = [each for each in usable if each.member.version != split.version]
            self._main, self._canary = Group(others, at_once, random), Group(canaries, at_once, random)
            self._share = split.share
            self._places = Group(usable, at_once, random) if split.by_place else None
        else:
            self._main = self._canary = Group(usable, at_once, random)
            self._share, self._places = 0.0, None
        for waiter in self.queue if self._share else ():
            if waiter.key is not None:
                waiter.point = self._point_of_key(waiter.key)
        self.dispatch()
        self.changes.notify()


def _can_take(replica: RoutedReplica, waiter: _Waiter) -> bool:
    has_last_attempt = replica.last_attempts.busy or replica.last_attempt_promised
    return has_room(replica) and not (waiter.is_last_attempt and has_last_attempt)


def _promise(replica: RoutedReplica, waiter: _Waiter) -> _Waiter:
    replica.promised += 1
    replica.last_attempt_promised |= waiter.is_last_attempt
    waiter.place = replica
    return waiter


def _take_back_promise(replica: RoutedReplica, waiter: _Waiter) -> None:
    replica.promised -= 1
    replica.last_attempt_promised &= not waiter.is_last_attempt
