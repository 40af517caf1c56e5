"""The roles that need a simulation's stand-ins or its knowledge of every process."""

import json
import math
from functools import partial

import trio

import actors
import runtime
from actors.wire import open_nursery
from runtime.base._waiting import persistently
from runtime.client._jobs import read_output, submit
from runtime.model._needs import Needs
from tests.simulation.cast import Front, Scribe, chore, fatal_chore
from tests.simulation.history import GPU_HOLDER, GPU_TASK, JobEnded, record
from tests.simulation.ports import Request
from tests.simulation.site import Site
from tests.simulation.subprocesses import UNKNOWN_PACKAGE, output_of
from tests.simulation.workload import CPUS, PERMANENT, RESERVING, ROLES, Client

ALL_ROLES = (*ROLES, "http", "envs", "jobs", "gpu", "neighbours")
_LINES = 3


class RequestFailed(actors.ActorError):
    def __init__(self, what: str, may_have_run: bool) -> None:
        super().__init__(what)
        self.may_have_run = may_have_run


class SiteClient(Client):
    def __init__(self, site: Site, *args) -> None:
        super().__init__(*args)
        self._site = site
        self._cluster._session.shipper.ignores_envs = False

    async def _http(self):
        """Send requests as a load balancer would, to a deployment that may be updated meanwhile."""
        name = f"{self._name}-web"

        async def deploy(version):
            options = {"replicas": self._random.choice((1, 2)), "drain_timeout": 12 * self._pace.beat}
            arguments = Front, self._journal, name, CPUS, version
            start = partial(
                self._cluster.deploy, *arguments, name=name, route=f"/{name}", **options, **RESERVING
            )
            return await self._control("deploy", name, start, version=version)

        async def keep_asking():
            while not self._calm.is_set():
                await self._request(name, self._random.choice(list(self._site.ports)))
                await self._rest()

        if await deploy("v1") is None:
            return False
        async with trio.open_nursery() as nursery:
            for _ in range(2):
                nursery.start_soon(keep_asking)
            if self._random.random() < 0.4:
                await self._rest()
                await deploy("v2")
        for machine in self._site.ports:
            while machine not in self._site.sickness and not await self._request(name, machine):
                await self._rest()
        return True

    async def _request(self, name, machine):
        method, received = self._random.choice(("post", "post", "fetch", "follow")), []

        async def ask(op):
            seconds = 2 * self._pace.beat if self._random.random() < 0.3 else self._duration() / 3
            body = json.dumps({"op": op, "seconds": seconds}).encode()
            # A balancer finds out by itself that a node is leaving, though not at once.
            if self._random.random() < 0.8 and (await self._send(machine, "GET", "/-/ready")).status != 200:
                raise RequestFailed(f"{machine} is not ready", False)
            request = await self._send(machine, "POST", f"/{name}/{method}", body)
            events = request.reply.partition(b"event: error")[0].split(b"data: ")[1:]
            received.extend(json.loads(each) for each in events)
            if request.status in (404, 502, 503, 504) or not request.is_whole:
                outcome = request.status if request.is_whole else "a lost connection"
                raise RequestFailed(f"{outcome} from {machine}", outcome not in (404, 503))
            assert request.status == 200, request.reply
            return [] if events else [json.loads(request.reply)]

        attempt = self._attempt("request", name, ask, method == "fetch", impatient=True, received=received)
        return (await attempt)[0]

    async def _send(self, machine, method, path, body=b""):
        if (delay := self._site.world.links.delay_between(self._name, machine)) == math.inf:
            raise RequestFailed(f"there is no route to {machine}", False)
        await trio.sleep(delay)
        try:
            await self._site.ports[machine].ask(request := Request(method, path, body, "request"))
        except ConnectionRefusedError:
            raise RequestFailed(f"{machine} refused the connection", False) from None
        await trio.sleep(delay)
        return request

    async def _envs(self):
        """An actor and tasks ask for environments at once. Some share one, and one cannot be built."""
        name, draw, results = f"{self._name}-env", self._random, []
        envs = [runtime.Env(pip=each) for each in (["left"], ["left", "right"])]

        async def run_a_task(env):
            async def task(op):
                return [await self._cluster.run(chore, self._journal, op, 0, env=env, **RESERVING)]

            results.append((await self._attempt("task", "chore", task, impatient=True))[0])

        async with trio.open_nursery() as nursery:
            nursery.start_soon(run_a_task, draw.choice(envs))
            if not self._calm.is_set() and draw.random() < 0.3:
                nursery.start_soon(run_a_task, runtime.Env(pip=["left", UNKNOWN_PACKAGE]))
            options = {"env": draw.choice(envs), **PERMANENT}
            spawn = partial(self._cluster.spawn, Scribe, self._journal, name, CPUS, **options)
            ref = await self._control("spawn unnamed", name, spawn, impatient=True)
        if ref is None:
            return False
        while await self._use(ref, name, self._may_lose_lease):
            await run_a_task(envs[1])
            if results[-1]:
                return True
            await self._rest()
        return False

    async def _jobs(self):
        """Follow a job to its end. It may fail at first, or be stopped."""
        session, draw, calm = self._cluster._session, self._random, self._calm.is_set()
        retries, failures = draw.choice((0, 1, 2)), 0 if calm else draw.choice((0, 0, 1))
        is_stopped = not calm and draw.random() < 0.2

        async def run(op):
            command = [op, str(_LINES), str(draw.choice((0, 0.3, 1)) * self._pace.beat), str(failures)]
            needs = Needs({"CPU": CPUS}, wait_for_node=True)
            id, output = await submit(session, command, needs=needs, retries=retries), bytearray()
            if is_stopped:
                await self._rest()
                await persistently(session.jobs.request_stop, id)
            await persistently(partial(read_output, session, id, output.extend, follow=True))
            status = await persistently(session.jobs.wait_ended, id)
            is_whole = output.endswith(output_of(op, status.attempt, _LINES))
            is_whole &= len(lines := bytes(output).splitlines()) == len(set(lines))
            record(self._journal, JobEnded(op, status.state, is_stopped, is_whole))
            return status.state

        return (await self._attempt("job", "job", run, retries=retries))[1] == "succeeded" and calm

    async def _gpu(self):
        """An actor takes the only GPU, and then tasks keep asking for it."""
        options = {**PERMANENT, "resources": {"CPU": CPUS, "GPU": 1}}
        spawn = partial(self._cluster.spawn, Scribe, self._journal, GPU_HOLDER, CPUS, **options)
        if (ref := await self._control("spawn unnamed", GPU_HOLDER, spawn)) is None:
            return False

        async def task(op):
            options = {"resources": {"GPU": 1}, "wait_for_node": True}
            return [await self._cluster.run(chore, self._journal, op, 0, **options)]

        async def keep_asking():
            while True:
                await self._attempt("task", GPU_TASK, task)
                await self._rest()

        async with actors.open_background() as nursery:
            nursery.start_soon(keep_asking)
            await self._calm.wait()
            await trio.sleep(4 * self._pace.beat)  # A task that was wrongly given the GPU gets to start.
        return await self._use(ref, GPU_HOLDER, self._may_lose_lease)

    async def _neighbours(self):
        """Send harmless calls and one that ends its process, all at once, to an actor, a pool or as tasks."""
        name, cluster, journal = f"{self._name}-neighbour", self._cluster, self._journal
        calm, results = self._calm.is_set(), []

        async def burst(harmless, fatal):
            async def call(kind, function):
                async def operation(op):
                    return [await function(op)]

                results.append((await self._attempt(kind, name, operation))[0])

            calls = 6 * [("bystander", harmless)] + (not calm) * [("abort", fatal)]
            async with open_nursery() as nursery:
                for each in calls:
                    nursery.start_soon(call, *each)

        async def burst_at(ref):
            await burst(ref.note, ref.abort)

        async def at_an_actor():
            await burst_at(ref := await cluster.spawn(Scribe, journal, name, CPUS, **PERMANENT))
            await actors.stop(ref)

        async def at_a_pool():
            async with cluster.open_pool(Scribe, journal, name, CPUS, replicas=1, **RESERVING) as pool:
                await burst_at(pool)

        async def as_tasks():
            def task(is_fatal):
                return lambda op: cluster.run(fatal_chore, journal, op, is_fatal, wait_for_node=True)

            await burst(task(False), task(True))

        await self._control("burst", name, self._random.choice((at_an_actor, at_a_pool, as_tasks)))
        return calm and bool(results) and all(results)
