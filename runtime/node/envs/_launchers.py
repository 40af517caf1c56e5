"""A node's fork servers for environments, and the pins that keep those environments on disk.

An environment that only adds packages uses the node's own fork server. But a forked process cannot
replace modules that are already imported, and .pth files and some variables are read only at start-up.
An environment with any of those gets a server of its own, which keeps running for a while when idle.
"""

import contextlib
import os
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import field
from pathlib import Path

import trio

import actors
from actors.basics import dataclass
from actors.wire import ChangeNotifier, Endpoint, open_nursery
from runtime.base._errors import EnvSetupFailed
from runtime.base._secrets import redact
from runtime.model._env_layout import is_whole, put_node_behind, python_of, start_variables
from runtime.model._env_spec import EnvSpec, digest_of
from runtime.model._specs import ActorSpec
from runtime.node.envs._cache import Cache
from runtime.node.envs._client import EnvClient
from runtime.node.envs._protocol import Built, Failed, Request, key_of
from runtime.node.fork._client import Launcher, open_fork_server
from runtime.services._console import ConsoleService, Line
from runtime.services._worker import WORKER_ENTRY

WARM_SECONDS = 300.0
MAX_IDLE_SERVERS = 4
_MAX_UNSHOWN_LINES = 2000
_LAST_LINES_SECONDS = 1.0


@dataclass(eq=False)
class _Server:
    key: str
    users: int = 0
    venv: Path | None = None
    outcome: Launcher | Failed | None = None
    lines: list[str] = field(default_factory=list)
    unshown: dict[str | None, list[str]] = field(default_factory=dict)
    """The installer's lines that each client has yet to see. A client's workers share one list."""
    scope: trio.CancelScope = field(default_factory=trio.CancelScope)
    changes: ChangeNotifier = field(default_factory=ChangeNotifier)

    @property
    def is_usable(self) -> bool:
        is_over = self.scope.cancel_called or isinstance(self.outcome, Failed)
        return not is_over and (self.venv is None or is_whole(self.venv))


class Launchers:
    def __init__(self, endpoint: Endpoint, cache: Cache, launcher: Launcher, nursery: trio.Nursery) -> None:
        self._endpoint = endpoint
        self._cache = cache
        self._node_launcher = launcher
        self._nursery = nursery
        self._client = EnvClient.at(endpoint, endpoint.address)
        self._servers: dict[str, _Server] = {}

    @asynccontextmanager
    async def hold(
        self, spec: ActorSpec, env: EnvSpec, wheels: str | None
    ) -> AsyncIterator[tuple[Launcher, str | None]]:
        """Yield a launcher for `env`, and the path of its virtual environment. Raises `EnvSetupFailed`."""
        request = Request(key_of(env.packages), env.packages, wheels) if env.packages else None
        key = digest_of(request and request.key, sorted(start_variables(env.variables, os.environ).items()))
        server = self._servers.get(key)
        if server is None or not server.is_usable:
            server = self._servers[key] = _Server(key)
            self._nursery.start_soon(self._run, server, request, env)
        server.users += 1
        server.scope.deadline = float("inf")
        try:
            if server.outcome is None:
                await self._wait_showing_output(server, spec)
            if isinstance(server.outcome, Failed):
                raise EnvSetupFailed(server.outcome.reason)
            assert server.outcome is not None
            yield server.outcome, str(server.venv) if server.venv else None
        except OSError as error:
            problem = redact(str(error), env.variables.values())
            raise EnvSetupFailed(f"no process could be started in its environment: {problem}") from None
        finally:
            server.users -= 1
            if not server.users:
                self._note_idle(server)

    def _note_idle(self, server: _Server) -> None:
        is_worth_keeping = server.outcome is not None and self._servers.get(server.key) is server
        server.scope.relative_deadline = WARM_SECONDS if is_worth_keeping else 0
        idle = [each.scope for each in self._servers.values() if not (each.users or each.scope.cancel_called)]
        for scope in sorted(idle, key=lambda each: each.deadline)[:-MAX_IDLE_SERVERS]:
            scope.cancel()

    async def _run(self, server: _Server, request: Request | None, env: EnvSpec) -> None:
        try:
            with server.scope:
                async with AsyncExitStack() as stack:
                    server.outcome = await self._start(server, request, env, stack)
                    server.lines = []
                    server.changes.notify()
                    if not isinstance(server.outcome, Failed):
                        await trio.sleep_forever()
        finally:
            if self._servers.get(server.key) is server:
                del self._servers[server.key]
        if server.venv is not None:
            with contextlib.suppress(actors.ActorError):
                await self._client.evict()

    async def _start(
        self, server: _Server, request: Request | None, env: EnvSpec, stack: AsyncExitStack
    ) -> Launcher | Failed:
        try:
            if request is not None:
                stack.enter_context(self._cache.pinned(request.key, self._endpoint.actor_host.new_id()))
                if isinstance(outcome := await self._ask_agent(server, request), Failed):
                    return Failed(f"its environment could not be built: {outcome.reason}")
                server.venv = Path(outcome.folder)
                if not (outcome.needs_own_start or start_variables(env.variables, {})):
                    return self._node_launcher
            python = str(python_of(server.venv)) if server.venv else sys.executable
            fork_server = open_fork_server(WORKER_ENTRY, python=python, variables=_variables_for(env))
            return await stack.enter_async_context(fork_server)
        except (OSError, UnicodeError, actors.ActorError) as error:
            return Failed(f"its environment could not be set up: {error}")

    async def _ask_agent(self, server: _Server, request: Request) -> Built | Failed:
        async with self._client.get_or_create(request) as replies:
            while isinstance(reply := await anext(replies), list):
                for lines in server.lines, *server.unshown.values():
                    lines[:] = [*lines, *reply][-_MAX_UNSHOWN_LINES:]
                server.changes.notify()
        return reply

    async def _wait_showing_output(self, server: _Server, spec: ActorSpec) -> None:
        async with open_nursery() as nursery:
            if spec.console is not None:
                unshown = server.unshown.setdefault(spec.console.id, list(server.lines))
                console = ConsoleService.at(self._endpoint, spec.console)
                nursery.start_soon(self._show, server, unshown, console)
            await server.changes.wait_until(lambda: server.outcome)
            nursery.cancel_scope.relative_deadline = _LAST_LINES_SECONDS

    async def _show(self, server: _Server, unshown: list[str], console: ConsoleService) -> None:
        with contextlib.suppress(actors.ActorError):
            while unshown or server.outcome is None:
                await server.changes.wait_until(lambda: unshown or server.outcome)
                lines, unshown[:] = [Line(text, True) for text in unshown], []
                if lines:
                    await console.show(f"env on {self._endpoint.actor_host.node}", lines)


def _variables_for(env: EnvSpec) -> dict[str, str]:
    variables = dict(os.environ)
    if env.packages is not None:
        put_node_behind(variables)
    return variables | start_variables(env.variables, variables)
