"""Simulated hosts that run the real links and supervisors, in one process and on any clock."""

import random
import re
import signal
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from typing import Any, TypeAlias, TypeVar, TypeVarTuple, cast

import trio

from actors import Actor, ProcessExited, Restart, Strategy, Supervisor, TooManyRestarts, open_supervisor
from actors._base.addresses import Address
from actors._base.changes import ChangeNotifier
from actors._base.limits import Limits
from actors._base.nurseries import open_shielded_nursery
from actors._calls.interface import split_factory
from actors._calls.refs import make_ref, target_of
from actors._local.host import ActorHost, use_actor_host
from actors._remote.death_reporter import DEATH_REPORTER_SERVICE, DeathReporter, ProcessStatus
from actors._remote.endpoint import Endpoint, open_endpoint
from actors._transport.kept_replies import WITNESSED_BYTES, KeptReplies, PrivateMemory
from actors._transport.started_calls import DeathNotice, StartedCallsSnapshot
from actors._values.references import RefBase
from actors.testing._fabric import Fabric, HostNetwork
from actors.testing._imports import HostImports
from actors.testing._pausing import PauseSwitch

A = TypeVar("A", bound=Actor)
Args = TypeVarTuple("Args")
_OpenSupervisor: TypeAlias = Callable[[], AbstractAsyncContextManager[Supervisor]]

_TOKEN = "in-memory"
_HERE = "here"
_OBSERVER = "observer"


class Host:
    """A simulated process with a supervisor of its own. Get one from `MemoryNetwork.add_host`."""

    def __init__(
        self, name: str, endpoint: Endpoint, supervisor: Supervisor, here: Endpoint, switch: PauseSwitch
    ) -> None:
        self.name = name
        """The name that was given to `add_host`."""
        self.endpoint = endpoint
        """The host's end of its links. Its type is internal."""
        self.supervisor = supervisor
        """The supervisor of the host's actors, for `children` and `events`."""
        self._here = here
        self._switch = switch
        self._imports = HostImports()
        endpoint.has_imported = self._imports.has

    async def spawn(
        self,
        cls: Callable[[*Args], A],
        /,
        *args: *Args,
        name: str | None = None,
        restart: Restart = "permanent",
    ) -> A:
        """Start an actor on this host, and return a ref that reaches it over the network.

        Constructor arguments are passed as they are, except refs, which are moved to this host.
        """
        actor_class, positional, keywords = split_factory(cls, args)
        self._imports.add([actor_class, *map(type, (*positional, *keywords.values()))])
        factory: Any = partial(
            actor_class,
            *(self._move(value) for value in positional),
            **{key: self._move(value) for key, value in keywords.items()},
        )
        with use_actor_host(self.endpoint.actor_host), self._switch.governing():
            target = target_of(await self.supervisor.spawn(factory, name=name, restart=restart))
        route = self._here.route(target.id, target.label, self.endpoint.registry)
        return cast(A, make_ref(actor_class, route))

    def _move(self, value: Any) -> Any:
        return self.endpoint.restore(value.__describe__(self._here)) if isinstance(value, RefBase) else value


class MemoryNetwork:
    """A simulated network with faults. Get one from `open_network`. The test itself is the host "here"."""

    def __init__(self, limits: Limits, seed: int, nursery: trio.Nursery) -> None:
        self._limits = limits
        self._random = random.Random(seed)
        self._nursery = nursery
        self._fabric = Fabric()
        self._notices: dict[str | None, DeathNotice] = {}
        self._memories: dict[str | None, memoryview] = {}
        self._replies: dict[str | None, KeptReplies] = {}
        self._deaths = ChangeNotifier()
        self._hosts: dict[str, tuple[Host, trio.CancelScope]] = {}

    endpoint: Endpoint
    """The test's own end of its links. Its type is internal."""
    _observer: Address

    async def add_host(
        self, name: str, strategy: Strategy = "one_for_one", *, max_restarts: int = 3, within: float = 5.0
    ) -> Host:
        """Start a host, with the options of `open_supervisor`. If that gives up, the host exits."""
        if name in (_HERE, _OBSERVER, *self._hosts) or not re.fullmatch("[a-z0-9-]+", name):
            raise ValueError(
                f"a host needs an unused name of lower-case letters, digits and hyphens, not {name!r}"
            )
        supervise = partial(open_supervisor, strategy, max_restarts=max_restarts, within=within)
        with (switch := PauseSwitch()).governing():
            host: Host = await self._nursery.start(self._run_host, name, switch, supervise)
        return host

    def delay(self, seconds: float, *hosts: Host | str) -> None:
        """Set the one-way delay between the two given hosts. With no hosts, set the default for all."""
        if hosts:
            self._fabric.delays[self._pair(*hosts)] = seconds
        else:
            self._fabric.default_delay = seconds

    def cut(self, one: Host | str, other: Host | str = _HERE) -> None:
        """Break the connections between two hosts, losing what is in flight. They can dial again."""
        self._fabric.cut(*self._pair(one, other))

    def partition(self, one: Host | str, other: Host | str = _HERE) -> None:
        """Silently discard everything between two hosts, until `heal`."""
        self._fabric.partitions.add(self._pair(one, other))

    def heal(self) -> None:
        """End every partition."""
        self._fabric.partitions.clear()
        self._fabric.healed.notify()

    def kill(self, host: Host) -> None:
        """Kill a host as SIGKILL would: nothing more leaves it, and its callers get `ActorDied`.

        Its tasks are then cancelled. Their `finally` blocks do run, but cannot reach another host.
        """
        self._fabric.kill(host.name)
        self._report_death(host.endpoint, ProcessExited(signal=int(signal.SIGKILL)))
        self._hosts[host.name][1].cancel()
        self.resume(host)

    def pause(self, host: Host) -> None:
        """Freeze a host as SIGSTOP would: its tasks stop until `resume`, and its connections stay open."""
        host._switch.pause()

    def resume(self, host: Host) -> None:
        """Let a paused host run again."""
        host._switch.resume()

    def _pair(self, *hosts: Host | str) -> frozenset[str]:
        names = frozenset(host if isinstance(host, str) else host.name for host in hosts)
        if len(names) != 2 or not names <= {_HERE, *self._hosts}:
            raise ValueError(f"expected two different hosts of this network, not {sorted(names)}")
        return names

    def _report_death(self, endpoint: Endpoint, cause: ProcessExited) -> None:
        started = StartedCallsSnapshot.read(endpoint.started_calls.memory)
        self._replies.setdefault(endpoint.address.id, KeptReplies.read(self._memories[endpoint.address.node]))
        self._notices.setdefault(endpoint.address.id, DeathNotice(cause, started))
        self._deaths.notify()

    def _new_actor_host(self, name: str) -> ActorHost:
        return ActorHost(node=name, limits=self._limits, random=random.Random(self._random.getrandbits(64)))

    def _open_endpoint(self, name: str, witness: Address | None) -> AbstractAsyncContextManager[Endpoint]:
        network = HostNetwork(self._fabric, name)
        self._memories[name] = memory = memoryview(PrivateMemory(WITNESSED_BYTES))
        return open_endpoint(
            _TOKEN, network=network, witness=witness, limits=self._limits, started_calls=memory
        )

    async def _run_host(
        self, name: str, switch: PauseSwitch, supervise: _OpenSupervisor, task_status: trio.TaskStatus[Host]
    ) -> None:
        with use_actor_host(self._new_actor_host(name)), trio.CancelScope() as scope:
            async with self._open_endpoint(name, self._observer) as endpoint:
                try:
                    async with supervise() as supervisor:
                        host = Host(name, endpoint, supervisor, self.endpoint, switch)
                        self._hosts[name] = host, scope
                        task_status.started(host)
                        await trio.sleep_forever()
                except TooManyRestarts:
                    self._fabric.kill(name)
                    self._report_death(endpoint, ProcessExited(code=1))

    async def _run_observer(self, ready: trio.Event) -> None:
        with use_actor_host(self._new_actor_host(_OBSERVER)):
            async with self._open_endpoint(_OBSERVER, None) as endpoint, open_supervisor() as supervisor:
                observer = await supervisor.spawn(_Observer, self._notices, self._replies, self._deaths)
                endpoint.publish(DEATH_REPORTER_SERVICE, observer)
                self._observer = endpoint.address
                ready.set()
                await trio.sleep_forever()


class _Observer(DeathReporter):
    """Reports deaths, as node agents do in a cluster. No partition cuts it off."""

    def __init__(
        self,
        notices: dict[str | None, DeathNotice],
        replies: dict[str | None, KeptReplies],
        deaths: ChangeNotifier,
    ) -> None:
        super().__init__(deaths)
        self._notices = notices
        self._replies = replies

    def replies_of(self, process: Address) -> KeptReplies:
        return self._replies[process.id]

    def status_of(self, process: Address, abandoned: list[tuple[int, int]]) -> ProcessStatus:
        return self._notices.get(process.id)


@asynccontextmanager
async def open_network(*, limits: Limits | None = None, seed: int = 0) -> AsyncIterator[MemoryNetwork]:
    """Open an in-memory network. It has no sockets or threads, so it works under the autojump clock.

        async with open_network() as network:
            host = await network.add_host("far")
            counter = await host.spawn(Counter)
            network.partition(host)

    `limits` sets the timeouts of every host, and `seed` makes their ids and backoff repeatable.
    """
    async with open_shielded_nursery() as nursery:
        network = MemoryNetwork(limits or Limits(), seed, nursery)
        nursery.start_soon(network._run_observer, ready := trio.Event())
        await ready.wait()
        async with network._open_endpoint(_HERE, network._observer) as network.endpoint:
            try:
                yield network
            finally:
                for host, _ in network._hosts.values():
                    network.resume(host)
