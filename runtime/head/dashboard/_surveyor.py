"""Surveys of the supervision tree, shared by all of the dashboard's visitors."""

import logging
import math

import trio

import actors
from actors.wire import ActorHost, Address, ChangeNotifier, Endpoint, open_endpoint, parse_url, use_actor_host
from runtime.base._settings import Settings
from runtime.client.observe._survey import Branch, survey
from runtime.client.session._session import ClusterSession
from runtime.head.dashboard._auth import Refused

logger = logging.getLogger("runtime")

_IDLE_SECONDS = 20.0
_FRESH_SECONDS = 1.0


class Surveyor:
    """A survey opens a lasting link to every process, so it uses its own endpoint, closed when idle."""

    def __init__(self, head: Endpoint, settings: Settings) -> None:
        self._head = head
        self._settings = settings
        self._tree: list[Branch] | None = None
        self._expiry = -math.inf
        self._wanted = False
        self._changes = ChangeNotifier()

    async def tree(self) -> list[Branch]:
        if trio.current_time() >= self._expiry:
            self._wanted = True
            self._changes.notify()
            await self._changes.wait_until(lambda: not self._wanted)
        if self._tree is None:
            raise Refused(500, "The survey failed; `runtime logs head` has the traceback.")
        return self._tree

    async def run(self) -> None:
        while True:
            await self._changes.wait_until(lambda: self._wanted)
            try:
                await self._survey_while_wanted()
            except Exception:
                logger.exception("the dashboard cannot survey the cluster")
                self._publish(None, _FRESH_SECONDS)

    async def _survey_while_wanted(self) -> None:
        head = self._head
        with use_actor_host(ActorHost(limits=head.limits)):
            async with (
                open_endpoint(head.token, host=parse_url(head.address.url)[0], tls=head.tls) as endpoint,
                actors.open_background() as nursery,
            ):
                session = ClusterSession(
                    endpoint, Address(head.address.url), self._settings, None, None, nursery
                )
                while self._wanted:
                    began = trio.current_time()
                    tree = await survey(session)
                    # However large the cluster, at least half of the head's time is left for others.
                    self._publish(tree, max(_FRESH_SECONDS, trio.current_time() - began))
                    with trio.move_on_after(_IDLE_SECONDS):
                        await self._changes.wait_until(lambda: self._wanted)

    def _publish(self, tree: list[Branch] | None, seconds: float) -> None:
        self._tree, self._expiry, self._wanted = tree, trio.current_time() + seconds, False
        self._changes.notify()
