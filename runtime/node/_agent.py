"""The node agent: it starts this node's workers, and reports their deaths."""

from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from functools import partial

import trio

import actors
from actors import Cause, NodeLost, Stopped, wire
from actors.wire import Endpoint, Location
from runtime.base._errors import EnvSetupFailed
from runtime.base._home import Home
from runtime.base._waiting import first_of
from runtime.daemon._log_keeper import LogKeeper
from runtime.model._env_layout import Folders, start_variables
from runtime.model._specs import ActorSpec, Assignment, Exit
from runtime.node._observer import Observer
from runtime.node._process import WorkerProcess
from runtime.node._replica_watch import ReplicaWatch
from runtime.node._start_probe import StartProbe
from runtime.node.envs._bundles import Bundles
from runtime.node.envs._cache import Cache
from runtime.node.envs._launchers import Launchers
from runtime.node.fork._client import Launcher
from runtime.services._agent import AgentService, Superseded
from runtime.services._base import open_unlimited_supervisor, start_service
from runtime.services._store import StoreService
from runtime.services._worker import NodeConfig, WorkerBoot


class AgentMemory:
    """What an agent must still know after it has crashed and been restarted in the same process."""

    def __init__(self) -> None:
        self.ended: wire.BoundedDict[str, tuple[wire.DeathNotice, Exit]] = wire.BoundedDict(4096)
        """A head that has yet to hear of these ends would otherwise launch the same incarnations again."""
        self.is_draining = False
        self.epoch = 0


class Agent(wire.DeathReporter, AgentService, concurrency=1_000_000):
    def __init__(
        self,
        endpoint: Endpoint,
        config: NodeConfig,
        home: Home,
        launcher: Launcher,
        memory: AgentMemory,
    ) -> None:
        self._deaths = wire.ChangeNotifier()
        super().__init__(self._deaths)
        self._endpoint = endpoint
        self._config = config
        self._home = home
        self._launcher = launcher
        self._workers: dict[str, WorkerProcess] = {}
        self._memory = memory
        self._ended = memory.ended
        self._replies: dict[str, wire.KeptReplies] = {}
        self._probe = StartProbe(self, partial(self._launch, fds=(), is_own=True), home.code)

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        endpoint, settings = self._endpoint, self._config.settings
        # These three can start afresh, so their crashes must not end this actor and its workers.
        async with open_unlimited_supervisor() as supervisor, actors.open_background() as self._nursery:
            await start_service(supervisor, endpoint, LogKeeper, self._home.logs, settings)
            await start_service(supervisor, endpoint, Observer, endpoint, self._workers)
            await start_service(supervisor, endpoint, ReplicaWatch, endpoint, settings, self._workers)
            code_cache = Cache(self._home.code, settings.code_cache_size)
            self._bundles = Bundles(StoreService.at(endpoint, self._config.head), code_cache, self._nursery)
            env_cache = Cache(self._home.envs, settings.env_cache_size)
            self._env_launchers = Launchers(endpoint, env_cache, self._launcher, self._nursery)
            yield

    @actors.idempotent
    async def follow(self, epoch: int) -> int:
        """Refuse commands from heads older than `epoch` from now on. Return the latest known epoch."""
        self._memory.epoch = max(self._memory.epoch, epoch)
        return self._memory.epoch

    async def launch(self, assignment: Assignment, epoch: int) -> Location | Exit:
        await self._check_epoch(epoch)
        outcome = await self._launch(assignment, (), is_own=False)
        if isinstance(outcome, Exit) and outcome.failed_early and (problem := await self.probe()):
            # The incarnation has not run, so the head may place it again, and even here.
            await self._deaths.wait_until(lambda: assignment.worker not in self._workers)
            self._ended.discard(assignment.worker)
            return replace(outcome, node_failure=problem)
        return outcome

    async def probe(self) -> str | None:
        return await self._probe.find_problem()

    async def launch_own(self, assignment: Assignment, fds: list[int]) -> Location | Exit:
        """Like `launch`, for a worker that the node runs for itself. It gets the descriptors `fds`."""
        return await self._launch(assignment, fds, is_own=True)

    async def wait_exit(self, id: str) -> Exit:
        if (worker := self._workers.get(id)) is not None:
            await worker.changes.wait_until(lambda: worker.exit)
        ended = self._ended.get(id)
        exit = (worker and worker.exit) or (ended[1] if ended else Exit(actors.ProcessExited()))
        # Report a drain as a lost node, so that the head starts the actor again on another one.
        drained = self._memory.is_draining and exit.cause == Stopped("supervisor")
        return replace(exit, cause=NodeLost(str(self._config.agent.id), drained=True)) if drained else exit

    async def halt(self, id: str, cause: Cause, epoch: int | None = None) -> None:
        if epoch is not None:
            await self._check_epoch(epoch)
        if (worker := self._workers.get(id)) is not None:
            worker.halt(cause)
        elif self._ended.get(id) is None:
            # The launch may arrive after this halt, and must then start nothing.
            self._ended.put(id, (wire.DeathNotice(cause), Exit(cause)))

    async def kill_now(self, id: str, cause: Cause) -> None:
        """Kill a worker without letting it clean up, and wait until its process is dead."""
        if (worker := self._workers.get(id)) is not None:
            worker.kill(cause)
            await worker.changes.wait_until(lambda: worker.notice)

    async def drain(self, *, spare_own: bool) -> None:
        """Stop the workers gracefully, and start no more. The node's own workers include its ingress."""
        self._memory.is_draining = True
        stopping = {id for id, worker in self._workers.items() if not (spare_own and worker.is_own)}
        for id in stopping:
            self._workers[id].halt(Stopped("supervisor"))
        await self._deaths.wait_until(lambda: self._workers.keys().isdisjoint(stopping))

    async def list_workers(self) -> list[str]:
        """Return the ids of the workers that the head launched."""
        return [id for id, worker in self._workers.items() if not worker.is_own]

    async def list_processes(self) -> list[tuple[str, int, int]]:
        """Return the id, pid and reserved bytes of memory of each running worker that the head launched."""
        return [
            (id, worker.pid, int(worker.assignment.spec.needs.resources.get("memory", 0)))
            for id, worker in self._workers.items()
            if worker.pid and not worker.is_own
        ]

    async def list_own_workers(self) -> list[tuple[str, Location]]:
        workers = (worker for worker in self._workers.values() if worker.is_own)
        return [(worker.assignment.spec.label, worker.location) for worker in workers if worker.location]

    async def report_started(self, id: str, location: Location) -> None:
        if id in self._workers:
            self._workers[id].started(location)

    async def report_stopping_children(self, id: str, seconds: float) -> None:
        if id in self._workers:
            self._workers[id].wait_for_children(seconds)

    async def report_ended(self, id: str, exit: Exit) -> None:
        if id in self._workers:
            self._workers[id].ended(exit)

    def changes_of(self, process: wire.Address) -> wire.ChangeNotifier:
        worker = self._workers.get(str(process.id))
        return self._deaths if worker is None else worker.changes

    def status_of(self, process: wire.Address, abandoned: list[tuple[int, int]]) -> wire.ProcessStatus:
        id = str(process.id)
        if id in self._workers:
            return self._workers[id].status_of(abandoned)
        ended = self._ended.get(id)
        return ended[0] if ended else wire.DeathNotice(actors.ProcessExited())

    def replies_of(self, process: wire.Address) -> wire.KeptReplies:
        worker = self._workers.get(id := str(process.id))
        return worker.replies if worker else self._replies.get(id, wire.KeptReplies())

    async def _forget_replies(self, id: str) -> None:
        """A caller that has not asked by now has given up its link, unless it is paused."""
        await trio.sleep(2 * self._config.settings.unreachable_timeout)
        del self._replies[id]

    async def _check_epoch(self, epoch: int) -> None:
        if (latest := await self.follow(epoch)) > epoch:
            raise Superseded(f"node {self._config.agent.id} obeys the head of epoch {latest}, not {epoch}")

    async def _launch(self, assignment: Assignment, fds: Sequence[int], *, is_own: bool) -> Location | Exit:
        id = assignment.worker
        if id not in self._workers:
            if self._ended.get(id) is not None:
                return await self.wait_exit(id)
            if self._memory.is_draining:
                return Exit(NodeLost(str(self._config.agent.id), drained=True))
            self._workers[id] = WorkerProcess(assignment, self._endpoint, self._config.settings, is_own)
            self._nursery.start_soon(self._run, self._workers[id], fds)
        worker = self._workers[id]
        await worker.changes.wait_until(lambda: worker.location or worker.exit)
        return worker.location or await self.wait_exit(id)

    async def _run(self, worker: WorkerProcess, fds: Sequence[int]) -> None:
        spec = worker.assignment.spec
        try:
            async with AsyncExitStack() as stack:
                wait_for_halt = partial(worker.changes.wait_until, lambda: worker.halting)
                prepared = await first_of(partial(self._prepare, spec, stack), wait_for_halt)
                if worker.halting is not None:
                    worker.finish(Exit(worker.halting))
                else:
                    launcher, folders = prepared
                    code = self._bundles.folder(spec.program.code.bundle)
                    heads = self._endpoint.leaders.view()
                    boot = WorkerBoot(self._config, worker.assignment, code, folders, heads)
                    await worker.run(
                        launcher, boot, self._home.logs, fds, partial(self._starts_alone, worker)
                    )
        except EnvSetupFailed as error:
            cause = actors.Crashed("EnvSetupFailed", str(error))
            worker.finish(Exit(cause, env_failure=str(error), failed_early=not worker.pulsed))
        except (OSError, actors.ActorError) as error:
            cause, encoded = actors.Crashed.from_error(error), wire.encode_error(error, self._endpoint)
            worker.finish(Exit(cause, encoded, failed_early=not worker.pulsed))
        finally:
            worker.finish(Exit(actors.Killed()))
            assert worker.notice is not None and worker.exit is not None
            self._ended.put(worker.id, (worker.notice, worker.exit))
            if worker.replies.blocks:
                self._replies[worker.id] = worker.replies
                self._nursery.start_soon(self._forget_replies, worker.id)
            del self._workers[worker.id]
            self._deaths.notify()

    def _starts_alone(self, worker: WorkerProcess) -> bool:
        others = (each for each in self._workers.values() if each is not worker)
        return not worker.is_own and all(each.location or each.process is None for each in others)

    async def _prepare(self, spec: ActorSpec, stack: AsyncExitStack) -> tuple[Launcher, Folders]:
        """Fetch a worker's files and build its environment. They are kept until `stack` is closed."""
        env, bundles, launcher, venv = spec.program.env, self._bundles, self._launcher, None
        await stack.enter_async_context(bundles.hold(spec.program.bundles))
        if env is None:
            return launcher, Folders()
        if env.packages is not None or start_variables(env.variables, {}):
            wheels = bundles.folder(env.packages.wheels) if env.packages else None
            launcher, venv = await stack.enter_async_context(self._env_launchers.hold(spec, env, wheels))
        return launcher, Folders(venv, bundles.folder(env.working_dir), bundles.folder(env.py_modules))
