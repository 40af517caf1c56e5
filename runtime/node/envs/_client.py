"""A node's client of its environment agent. It retries while the agent is away, up to a time limit."""

import contextlib
import logging
import math
from collections.abc import AsyncIterator
from typing import Protocol

import trio

import actors
from actors.basics import dataclass
from actors.wire import Endpoint, Service
from runtime.base._settings import Settings
from runtime.node.envs._agent import EnvAgent
from runtime.node.envs._protocol import Built, Failed, Interrupted, Progress, Reply, Request, patience
from runtime.services._base import SystemService

logger = logging.getLogger("runtime.envs")

_LOG_SECONDS = 5.0


class AgentFailure(Exception):
    """An attempt to ask the agent failed. It is retried, because the request is idempotent."""


class NotFound(AgentFailure):
    """The agent could not be found or connected to, as when it is still starting."""


class Disconnected(AgentFailure):
    """The agent was reached, but no well-formed reply came."""


class Locator(Protocol):
    async def locate(self, seconds: float) -> Service | str:
        """Return the agent if it is ready within `seconds`, or else the reason why it is not."""

    async def replace(self, hung: Service) -> None: ...


@dataclass
class _RequestState:
    """The deadlines and progress of one request, over all its attempts."""

    settings: Settings
    last_heard: float
    build_deadline: float = math.inf
    build: str = ""
    line_count: int = 0
    failure: AgentFailure | None = None
    silent_agent: Service | None = None

    @property
    def deadline(self) -> float:
        return min(self.last_heard + self.settings.env_retry_timeout, self.build_deadline)

    def note_progress(self, progress: Progress, now: float) -> list[str]:
        """Extend the deadline, and return the lines that no earlier reply has brought."""
        self.last_heard = now
        self.build_deadline = min(self.build_deadline, now + self.settings.env_build_timeout)
        new = progress.line_count - (self.line_count if progress.build == self.build else 0)
        self.build, self.line_count = progress.build, progress.line_count
        return progress.lines[-new:] if new > 0 else []

    def explain(self) -> str:
        if self.deadline == self.build_deadline:
            limit = f"it was not built within {self.settings.env_build_timeout:g} s (env_build_timeout)"
            return f"{limit}; the last attempt that failed: {self.failure}" if self.failure else limit
        return (
            f"the node's environment agent has failed for {self.settings.env_retry_timeout:g} s "
            f"(env_retry_timeout): {self.failure}"
        )


class EnvClient(SystemService, concurrency=65536, grace=0):
    published_as = "environments"

    def __init__(self, endpoint: Endpoint, locator: Locator, settings: Settings) -> None:
        self._endpoint = endpoint
        self._locator = locator
        self._settings = settings
        self._quiet_until: dict[type, float] = {}
        self._retries = 0

    @actors.stream
    async def get_or_create(self, request: Request) -> AsyncIterator[list[str] | Built | Failed]:
        """Yield the installer's lines as they come, and then the outcome."""
        state = _RequestState(self._settings, trio.current_time())
        while (began := trio.current_time()) < state.deadline:
            try:
                state.silent_agent = None
                agent = await self._locator.locate(self._settings.env_retry_interval)
                if isinstance(agent, str):
                    raise NotFound(agent)
                async with self._endpoint.service(EnvAgent, agent).get_or_create(request) as replies:
                    while isinstance(reply := await self._receive(agent, replies, state), Progress):
                        if lines := state.note_progress(reply, trio.current_time()):
                            yield lines
                if reply is not None:
                    yield reply
                    return
            except AgentFailure as failure:
                state.failure = failure
                self._log_retry(failure)
            await trio.sleep_until(min(began + self._settings.env_retry_interval, state.deadline))
        if state.silent_agent is not None and state.deadline < state.build_deadline:
            await self._locator.replace(state.silent_agent)
        logger.error("gave up on the environment %s: %s", request.key[:8], state.explain())
        yield Failed(state.explain())

    async def evict(self) -> None:
        """Ask the agent to shrink the cache. An agent that is down does so when it next starts."""
        if isinstance(agent := await self._locator.locate(0), Service):
            with contextlib.suppress(actors.ActorError):
                await actors.tell(self._endpoint.service(EnvAgent, agent).evict)

    async def _receive(
        self, agent: Service, replies: AsyncIterator[Reply], state: _RequestState
    ) -> Progress | Built | Failed | None:
        """Return the next reply, or None if the build's time is up. Raise `AgentFailure` to retry."""
        try:
            with trio.fail_at(min(trio.current_time() + patience(self._settings), state.deadline)):
                reply = await anext(replies, None)
        except trio.TooSlowError:
            if trio.current_time() >= state.build_deadline:
                return None
            state.silent_agent = agent
            if self._endpoint.reach(agent.address) == "connected":
                raise Disconnected("it does not answer") from None
            raise NotFound(f"no connection to {agent.address.url} could be made") from None
        except actors.RemoteError as error:
            return Failed(f"the environment agent raised {error}")
        except (actors.ActorDied, actors.ActorUnreachable) as error:
            problem = f"it died: {error.cause}" if isinstance(error, actors.ActorDied) else error.reason
            raise (Disconnected if error.may_have_run else NotFound)(problem) from None
        except actors.ActorError as error:
            raise Disconnected(f"no well-formed reply came: {error}") from None
        if reply is None or isinstance(reply, Interrupted):
            raise Disconnected(reply.reason if reply else "its reply ended early")
        return reply

    def _log_retry(self, failure: AgentFailure) -> None:
        self._retries += 1
        kind, now = type(failure), trio.current_time()
        if now >= self._quiet_until.get(kind, -math.inf):
            self._quiet_until[kind] = now + _LOG_SECONDS
            level = logging.INFO if kind is NotFound else logging.WARNING
            text = "asking the environment agent again (%s: %s); %d retries so far"
            logger.log(level, text, kind.__name__, failure, self._retries)
