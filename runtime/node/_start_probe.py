"""Finding out whether a start failed because of the node, by starting a worker that has no user's code."""

import tempfile
from collections.abc import Awaitable, Callable
from pathlib import Path

import trio

import actors
from actors import wire
from runtime.model._specs import ActorSpec, Assignment, Exit, own_program
from runtime.node.envs._cache import off_loop
from runtime.services._agent import AgentService

_PROGRAM = own_program("runtime.worker._main:Probe", grace=0)
_PATIENCE_SECONDS = 30.0
_FILE_BYTES = 64 * 1024


class StartProbe:
    def __init__(
        self, agent: AgentService, launch: Callable[[Assignment], Awaitable[wire.Location | Exit]], code: Path
    ) -> None:
        self._agent = agent
        self._launch = launch
        self._code = code
        self._spec = ActorSpec(wire.current_actor_host().new_id(), "Probe", _PROGRAM)
        self._lock = trio.Lock()
        self._begun = self._finished = 0
        self._problem: str | None = None

    async def find_problem(self) -> str | None:
        """Return why this node cannot start workers. Callers share a probe that began after they asked."""
        begun_before = self._begun
        async with self._lock:
            if self._finished <= begun_before:
                self._begun += 1
                problem = f"a worker did not start within {_PATIENCE_SECONDS:g} s"
                with trio.move_on_after(_PATIENCE_SECONDS):
                    problem = await self._try_worker() or await self._try_disk() or ""
                self._problem, self._finished = problem or None, self._begun
            return self._problem

    async def _try_worker(self) -> str | None:
        assignment = Assignment(self._spec, self._begun)
        try:
            outcome = await self._launch(assignment)
        finally:
            with trio.move_on_after(1, shield=True):
                await self._agent.halt(assignment.worker, actors.Stopped("supervisor"))
        # A node that has begun to drain stops its workers, and is none the worse for that.
        if isinstance(outcome, wire.Location) or isinstance(outcome.cause, actors.NodeLost | actors.Stopped):
            return None
        last_line = outcome.stderr.strip().rpartition("\n")[2]
        return f"it cannot start workers: {outcome.cause}" + (f" ({last_line})" if last_line else "")

    async def _try_disk(self) -> str | None:
        try:
            await off_loop(_write_a_file, self._code)
        except OSError as error:
            return f"it cannot unpack code in {self._code}: {error}"
        except (RuntimeError, MemoryError) as error:  # The probe's worker may have had the last thread.
            return f"it cannot unpack code: {actors.Crashed.from_error(error)}"
        return None


def _write_a_file(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=folder, prefix=".") as file:
        file.write(bytes(_FILE_BYTES))
