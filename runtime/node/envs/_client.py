"""A node's client of its environment agent. It hides the agent's absences, up to a limit."""

import contextlib
import logging
import math
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Protocol

import trio

import actors
from actors.wire import Endpoint, Service
from runtime.base._settings import Settings
from runtime.node.envs._agent import EnvAgent
from runtime.node.envs._protocol import Built, Failed, Interrupted, Progress, Reply, Request, patience
from runtime.services._base import SystemService

logger = logging.getLogger("runtime.envs")

_LOG_SECONDS = 5.0


class AgentFailure(Exception):
    """Why an attempt brought no environment."""


class NotFound(AgentFailure):
    """Resolving or connecting failed, as when the agent is still starting. Retried."""


class Disconnected(AgentFailure):
    """Writing or reading failed before a well-formed reply. Retried, as the request is idempotent."""


class Locator(Protocol):
    async def locate(self, seconds: float) -> Service | str:
        """The agent, if it is ready within `seconds`; or else why it is not."""

    async def replace(self, hung: Service) -> None: ...


@dataclass
class _Wait:
    """One request's standing, over all its attempts."""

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
        """The lines that no earlier attempt has brought."""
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
        """The installer's lines as they come, and then the outcome."""
        wait = _Wait(self._settings, trio.current_time())
        while (began := trio.current_time()) < wait.deadline:
            try:
                wait.silent_agent = None
                agent = await self._locator.locate(self._settings.env_retry_interval)
                if isinstance(agent, str):
                    raise NotFound(agent)
                async with self._endpoint.service(EnvAgent, agent).get_or_create(request) as replies:
                    while isinstance(reply := await self._receive(agent, replies, wait), Progress):
                        if lines := wait.note_progress(reply, trio.current_time()):
                            yield lines
                if reply is not None:
                    yield reply
                    return
            except AgentFailure as failure:
                wait.failure = failure
                self._log_retry(failure)
            await trio.sleep_until(min(began + self._settings.env_retry_interval, wait.deadline))
        if wait.silent_agent is not None and wait.deadline < wait.build_deadline:
            await self._locator.replace(wait.silent_agent)
        logger.error("gave up on the environment %s: %s", request.key[:8], wait.explain())
        yield Failed(wait.explain())

    async def evict(self) -> None:
        """An agent that misses this evicts when it next starts."""
        if isinstance(agent := await self._locator.locate(0), Service):
            with contextlib.suppress(actors.ActorError):
                await actors.tell(self._endpoint.service(EnvAgent, agent).evict)

    async def _receive(
        self, agent: Service, replies: AsyncIterator[Reply], wait: _Wait
    ) -> Progress | Built | Failed | None:
        """None if the build's time is up. Raises an `AgentFailure` for anything else that goes wrong."""
        try:
            with trio.fail_at(min(trio.current_time() + patience(self._settings), wait.deadline)):
                reply = await anext(replies, None)
        except trio.TooSlowError:
            if trio.current_time() >= wait.build_deadline:
                return None
            wait.silent_agent = agent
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
