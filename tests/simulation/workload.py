"""What clients do while faults are injected, and the census afterwards. It runs on any cluster."""

import math
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial

import trio

import actors
import runtime
from runtime.model._specs import worker_id
from tests.simulation.caller import Pace
from tests.simulation.cast import Parent, Scribe, chore
from tests.simulation.checker import check_census
from tests.simulation.history import Census, GaveUp, Seated, read, record
from tests.simulation.keyed_workload import KeyedCaller, read_the_books

ROLES = ("named", "detached", "supervised", "family", "tasks", "deployment", "pool", "gangs", "keyed")
CPUS = 0.25
"""What each actor and replica reserves. A task takes twice that."""
RESERVING = {"resources": {"CPU": CPUS}, "wait_for_node": True}
PERMANENT = {"restart": "permanent", "max_restarts": 1000, **RESERVING}


def seats_on_each_of(nodes: int) -> int:
    """Only slots use the resource `seat`. Two gangs of three usually cannot be seated at once."""
    return 4 if nodes == 1 else 2


class Client(KeyedCaller):
    """Plays roles until `calm` is set, and then requires each to work again.

    Only `may_lose_lease()` excuses the loss of a permanent actor that this client owns.
    """

    async def play(self, roles: Collection[str]) -> None:
        async with trio.open_nursery() as nursery:
            for role in roles:
                nursery.start_soon(self._play_until_it_works, role)

    async def _play_until_it_works(self, role):
        async def limit():
            await self._calm.wait()
            await trio.sleep(self._pace.patience)
            record(self._journal, GaveUp(f"{self._name}'s role {role!r} did not work again"))
            nursery.cancel_scope.cancel()

        async with actors.open_background() as nursery:
            nursery.start_soon(limit)
            while not await getattr(self, f"_{role}")():
                await self._rest()

    # Each role returns true once it has worked in the calm, and false to be played again.

    async def _named(self):
        name = f"{self._name}-named"
        spawn = partial(self._cluster.spawn, Scribe, self._journal, name, CPUS, name=name, **PERMANENT)
        ref = await self._control("spawn", name, spawn, impatient=True)
        if ref is None:
            return False
        if self._random.random() < 0.5:
            ref = await self._control("lookup", name, partial(self._cluster.lookup, Scribe, name)) or ref
        done = await self._use(ref, name, self._may_lose_lease, self._random.choice((3, 6, math.inf)))

        async def stop(_):
            try:
                await actors.stop(ref)
            except actors.ActorNotFound:
                if not self._may_lose_lease():
                    raise

        # A lease that may have been lost may also have been kept, and the name with it.
        while not done and (await self._attempt("stop", name, stop))[0] is None:
            await self._rest()
        return done

    async def _detached(self):
        """Every client with this role shares one actor."""
        options = {"name": "shared", "detached": True, "get_existing": True, **PERMANENT}
        spawn = partial(self._cluster.spawn, Scribe, self._journal, "shared", CPUS, **options)
        ref = await self._control("spawn", "shared", spawn, impatient=True)
        return ref is not None and await self._use(ref, "shared", lambda: False)

    async def _supervised(self):
        strategy = self._random.choice(("one_for_one", "one_for_all", "rest_for_one"))
        name = f"{self._name}-supervised"

        async def supervise():
            async with self._cluster.open_supervisor(strategy, max_restarts=6, within=1000) as supervisor:
                spawn = partial(supervisor.spawn, Scribe, self._journal, name, CPUS, **RESERVING)
                refs = [await spawn() for _ in range(self._random.choice((1, 2)))]
                return await self._use(self._random.choice(refs), name, self._may_lose_lease)

        return await self._control("supervise", name, supervise)

    async def _family(self):
        """The child's ref arrives in a message, with a hint of where it was."""
        name = f"{self._name}-parent"
        spawn = partial(self._cluster.spawn, Parent, self._journal, name, CPUS, **PERMANENT)
        parent = await self._control("spawn unnamed", name, spawn, impatient=True)
        while parent is not None:
            child = await self._control("child", name, parent.child)
            if child is not None and await self._use(child, "child", lambda: True, operations=3):
                return True
            if child is None and self._may_lose_lease():
                break
            if not self._calm.is_set() and self._random.random() < 0.3:
                await self._control("kill", name, partial(actors.kill, parent))
            await self._rest()
        return False

    async def _tasks(self):
        calm = self._calm.is_set()
        results = []

        async def run(retries):
            options = {"retries": retries, "resources": {"CPU": 2 * CPUS}, "wait_for_node": True}
            seconds = self._duration()

            async def task(op):
                return [await self._cluster.run(chore, self._journal, op, seconds, **options)]

            results.append(await self._attempt("task", "chore", task, retries > 0, impatient=not calm))

        async with trio.open_nursery() as nursery:
            for _ in range(self._random.choice((1, 1, 2))):
                nursery.start_soon(run, self._random.choice((0, 0, 2)))
        return calm and all(succeeded for succeeded, _ in results)

    async def _deployment(self):
        name = f"{self._name}-service"

        async def deploy(version, canary=None, **attempt):
            options = {"replicas": self._random.choice((1, 2)), "drain_timeout": 2 * self._pace.beat}
            options |= {"canary": canary, "user_config": version}
            arguments = Scribe, self._journal, name, CPUS, version
            start = partial(self._cluster.deploy, *arguments, name=name, **options, **RESERVING)
            return await self._control(
                "canary" if canary else "deploy", name, start, version=version, **attempt
            )

        async def switch(request, version):
            """Promote or roll back. To the checker, that is a deploy of the version that should result."""
            return (await self._attempt("deploy", name, lambda _: request(name), version=version))[0]

        async def try_a_version():
            if self._random.random() < 0.3:
                is_settled = await deploy("v2") is not None and await switch(self._cluster.rollback, "v1")
            else:
                ending = self._random.choice(((self._cluster.promote, "v2"), (self._cluster.rollback, "v1")))
                is_settled = await deploy("v2", 0.5, impatient=True) is not None and await switch(*ending)
            # A canary whose fate is unknown may still run. Any other deploy ends it.
            while not is_settled:
                await self._rest()
                is_settled = await deploy("v1") is not None

        async def update():
            await trio.sleep(self._random.uniform(0, 6 * self._pace.beat))
            if self._random.random() < 0.4:
                await try_a_version()
                return
            for number in range(2, self._random.choice((3, 3, 4))):
                await deploy(self._random.choice((f"v{number}", f"v{number}", "broken")), impatient=True)

        handle = await deploy("v1")
        if handle is None:
            return False
        async with trio.open_nursery() as nursery:
            nursery.start_soon(update)
            nursery.start_soon(self._covet, name)
            return await self._use(handle, name, lambda: False, is_handle=True)

    async def _covet(self, name):
        """Keep asking for a name that a deployment has."""
        while not self._calm.is_set():
            spawn = partial(self._cluster.spawn, Scribe, self._journal, "usurper", 0, name=name)
            await self._control("usurp", name, spawn)
            await trio.sleep(self._pace.beat)

    async def _pool(self):
        name = f"{self._name}-pool"

        async def use_a_pool():
            options = {"drain_timeout": 2 * self._pace.beat, **RESERVING}
            async with self._cluster.open_pool(Scribe, self._journal, name, CPUS, **options) as pool:
                return await self._use(pool, name, self._may_lose_lease, operations=5, is_handle=True)

        return await self._control("pool", name, use_a_pool, impatient=True)

    async def _gangs(self):
        """Two gangs compete for the seats."""
        name, results = f"{self._name}-gang", []

        async def use_a_gang():
            choices = [(3, "spread"), (3, "pack"), (2, "together"), (2, "separate")]
            size, placement = self._random.choice(choices)
            options = {"placement": placement, "wait_for_node": True}
            # A cluster of one node can never separate two slots.
            with trio.move_on_after(8 * self._pace.beat if placement == "separate" else math.inf) as waiting:
                async with self._cluster.reserve([{"CPU": CPUS / 2, "seat": 1}] * size, **options) as slots:
                    waiting.deadline = math.inf
                    await self._note_seats()
                    worked = await self._use_slots(slots, name)
                    await self._note_seats()
                    return worked

        async def compete():
            results.append(await self._control("reserve", name, use_a_gang, impatient=True))

        async with trio.open_nursery() as nursery:
            for _ in range(2):
                nursery.start_soon(compete)
        return all(results)

    async def _use_slots(self, slots, name):
        async def task(op):
            return [await self._cluster.run(chore, self._journal, op, self._duration(), slot=slots[0])]

        if self._random.random() < 0.3:
            await self._attempt("task", "chore", task, impatient=True)
        async with self._cluster.open_supervisor("one_for_all", max_restarts=6, within=1000) as supervisor:
            spawn = partial(supervisor.spawn, Scribe, self._journal, name, CPUS / 2)
            refs = [await spawn(slot=slot) for slot in slots[:2]]
            return await self._use(self._random.choice(refs), name, self._may_lose_lease, operations=5)

    async def _note_seats(self):
        status = await self._cluster.status()
        gangs = [(each.placement, len(each.slots), each.nodes) for each in status.reservations]
        record(self._journal, Seated(gangs, {node.id: node.resources["seat"] for node in status.nodes}))

    async def _use(self, ref, target, may_be_lost, operations=math.inf, *, is_handle=False):
        """Operate on `ref` until a call works in the calm; or for some operations, or until it is lost."""
        lane = None if is_handle else f"{self._name}/{next(self._numbers)}"
        while not self._calm.is_set():
            if (operations := operations - 1) < 0:
                return False
            await self._operate(ref, target, lane)
            await self._rest()
        while not (await self._attempt("call", target, partial(_call, ref.write, 0), lane=lane))[0]:
            if may_be_lost():
                return False
            await self._rest()
        return True

    async def _operate(self, ref, target, lane):
        attempt = partial(self._attempt, lane=lane, impatient=True)
        kinds = {"write": 8, "read": 4, "tell": 5, "stream": 3, "hang": 1, "crash": 0.5, "kill": 0.5}
        [kind] = self._random.choices(list(kinds), list(kinds.values()))
        if kind in ("write", "read"):
            call = partial(_call, getattr(ref, kind), self._duration())
            await attempt("call", target, call, idempotent=kind == "read")
        elif kind == "tell":
            for _ in range(self._random.randint(1, 3)):
                await attempt("tell", target, lambda op: actors.tell(ref.write, op, 0))
        elif kind == "stream":
            await self._stream(ref, target, lane)
        elif kind == "hang":
            # Unless the cancellation arrives, this keeps the actor's only turn for ever.
            with trio.move_on_after(self._random.uniform(0, self._pace.beat)):
                await attempt("call", target, partial(_call, ref.write, 1e6))
        elif kind == "crash":
            await attempt("crash", target, ref.crash)
        elif lane is not None:
            await self._control("kill", target, partial(actors.kill, ref))

    async def _stream(self, ref, target, lane):
        wanted, seconds = self._random.randint(1, 4), self._duration() / 2
        received = []

        async def consume(op):
            async with ref.count(op, 3, seconds) as items:
                async for item in items:
                    received.append(item)
                    if len(received) == wanted:
                        break

        await self._attempt("stream", target, consume, lane=lane, impatient=True, received=received)


async def _call(method, seconds, op):
    return [await method(op, seconds)]


def _state_of(deployment):
    """A deployment is also degraded for a while after its requests have failed, as they do in a storm."""
    has_failed_requests = deployment.state == "degraded" and "of its last" in (deployment.note or "")
    running = sum(each.state == "running" for each in deployment.replicas)
    return "ready" if has_failed_requests and running == deployment.target else deployment.state


async def take_census(
    cluster: runtime.Cluster,
    journal: str,
    pace: Pace,
    nodes_up: int,
    running: Callable[[runtime.Status], list[str]],
) -> None:
    """Record the first clean census, or else the last. `running(status)` gives living workers' ids."""
    await read_the_books(cluster, journal, pace)
    census = None
    with trio.move_on_after(pace.patience):
        while True:
            with suppress(actors.ActorDied, actors.ActorUnreachable):
                status = await cluster.status()
                overview = await cluster._session.directory.overview()
                census = Census(
                    nodes_up,
                    running(status),
                    nodes_alive=sum(node.state == "alive" for node in status.nodes),
                    listed={
                        worker_id(each.summary.id, each.summary.incarnation): each.owner for each in overview
                    },
                    used={node.id: node.used.get("CPU", 0) for node in status.nodes},
                    waiting=sum(demand.count for demand in status.demands),
                    deployments={each.name: _state_of(each) for each in status.deployments},
                    reservations=len(status.reservations),
                )
                if not check_census(read(journal), census):
                    break
            await trio.sleep(2 * pace.beat)
    if census is not None:
        record(journal, census)
