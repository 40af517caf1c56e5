"""Keeping a link connected, and finding out why when it cannot be.

Heartbeats find a peer that has fallen silent. An end of a link rests, and sends none, while no call waits on
the link and silence would either not matter or be found in another way:

- The peer is on our node. If it dies, the operating system closes the connection.
- The peer's death reporter is on the peer's node. One link to the reporter then stands for the whole node.
- We have never called the peer. A rare heartbeat is enough to free the link of one that has vanished.

Only a rest within a node is endless, because a firewall may silently drop a connection that carries nothing.
"""

from contextlib import suppress
from typing import TYPE_CHECKING, Literal, TypeAlias

import trio

from actors._base.addresses import Address, Service
from actors._base.causes import ProcessExited
from actors._base.errors import ActorError, Unauthorized, WrongRelease
from actors._base.nurseries import open_trio_background
from actors._base.simulation import next_tick, tick
from actors._remote.death_reporter import DEATH_REPORTER_SERVICE, DeathReporter
from actors._remote.link import GAVE_UP, Link
from actors._remote.targets import ENDPOINT_CLOSED
from actors._transport.framing import ConnectionBroken
from actors._transport.handshake import Hello, client_handshake
from actors._transport.started_calls import DeathNotice, link_key
from actors._transport.websocket import WebSocket, open_websocket

if TYPE_CHECKING:
    from actors._remote.endpoint import Endpoint

Reachability: TypeAlias = Literal["connected", "mute", "refused", "unknown"]
"""How far the latest dial got. "mute": the peer accepted the connection and said nothing, as a stalled
process does. "refused": its machine is up, and the process is not there. "unknown" includes a port at which
something answers or hangs up without proving the token, as another program that has taken the port does."""

_HEARTBEATS_IN_A_REST = 30
"""By default, that is half the minute for which proxies commonly keep an idle connection."""


class Reconnector:
    """Redials a link, sends its heartbeats, and asks the peer's death reporters while it is down."""

    def __init__(self, endpoint: "Endpoint", link: Link) -> None:
        self.link = link
        self.is_watched = False
        """Whether the peer is a leader, and a task is ready to look for its successor."""
        self.is_used = False
        """Whether this process has wanted to call the peer."""
        self._endpoint = endpoint
        self._is_near = link.peer.node is not None and link.peer.node == endpoint.address.node
        witness = link.peer.witness
        self._stand_in = witness if witness and witness.node and witness.node == link.peer.node else None
        """The peer's death reporter, if that is on the peer's node."""
        self._is_reported_alive = False
        self._dial_reach: Reachability = "unknown"
        self._reach_if_accepted: Reachability = "mute"
        """What it means if the next dial is accepted. A process never regains a port that was closed."""
        self._trouble = "it does not answer"
        self._suspect = False
        self._seconds_down = self._seconds_silent = 0.0

    @property
    def reach(self) -> Reachability:
        return self._dial_reach if self.link.websocket is None else "connected"

    @property
    def is_silent(self) -> bool:
        """Whether the peer has hung up or missed a heartbeat. The link's `changes` tell of it."""
        return self._seconds_down > 0 or self._is_down

    @property
    def _is_down(self) -> bool:
        return self._suspect and self.link.websocket is None

    def use(self) -> None:
        if not self.is_used:
            self.is_used = True
            self.link.wake()

    async def wait_silent(self) -> None:
        await self.link.changes.wait_until(lambda: self.is_silent or self.link.closed)

    async def run(self) -> None:
        link = self.link
        try:
            async with open_trio_background() as nursery:
                nursery.start_soon(self._keep_dialling)
                nursery.start_soon(self._keep_time)
                if link.peer.witness is not None:
                    nursery.start_soon(self._keep_asking)
                await link.changes.wait_until(lambda: link.closed)
        finally:
            link.close(ENDPOINT_CLOSED)

    async def _keep_time(self) -> None:
        # Count ticks instead of reading the clock, so that a pause of this process is not blamed on the peer.
        link = self.link
        while True:
            limits = self._endpoint.limits
            await tick(limits.heartbeat_interval)
            was_silent = self.is_silent
            self._seconds_down = 0 if link.heard else self._seconds_down + limits.heartbeat_interval
            link.heard = False
            if was_silent or self.is_silent:
                link.changes.notify()
            websocket = link.websocket
            # A connection that keeps being made but never carries anything counts as down.
            silent = websocket is None or not websocket.frames.heard
            if silent and self._seconds_down >= limits.unreachable_timeout:
                seconds = limits.unreachable_timeout
                link.close(f"no link to {link.peer.url} for {seconds:g} s ({self._trouble})")
            if websocket is None:
                self._raise_suspicion()
                continue
            self._seconds_silent = self._seconds_silent + limits.heartbeat_interval if silent else 0
            websocket.frames.heard = False
            if self._seconds_silent >= limits.silence_timeout:
                websocket.scope.cancel()
            if self._seconds_down or self._is_waited_on() or not await self._rest(websocket):
                link.send_heartbeat()

    def _is_waited_on(self) -> bool:
        link = self.link
        # Only the peer's death reporter could tell its callers that it has stalled, so that one need not ask.
        reports_peer = self._stand_in is not None and self._stand_in.id == self._endpoint.address.id
        has_calls = link.outgoing.pending and not reports_peer
        return bool(has_calls or (link.incoming.requests and not self._is_near) or not link.is_idle)

    async def _rest(self, websocket: WebSocket) -> bool:
        """Rest for as long as the link may. Return whether a message, or a new connection, has ended that."""
        link, endpoint, witness = self.link, self._endpoint, self._stand_in
        stand_in = None
        if self.is_used and not self._is_near:
            if witness is None:
                return False
            endpoint.outgoing_to(witness)
            if (stand_in := endpoint.reconnector_of(witness)) is None or stand_in.is_silent:
                return False
        link.rest()
        seconds = _HEARTBEATS_IN_A_REST * endpoint.limits.heartbeat_interval
        with trio.CancelScope() if self._is_near else next_tick(seconds) as rest:
            async with open_trio_background() as nursery:
                if stand_in is not None:
                    nursery.start_soon(self._end_when_silent, stand_in, rest)
                await link.changes.wait_until(lambda: not link.is_resting or link.websocket is not websocket)
        link.wake()
        # The peer may be resting too, so its silence counts only from the first heartbeat that asks.
        link.heard = websocket.frames.heard = not rest.cancelled_caught
        return link.heard

    async def _end_when_silent(self, stand_in: "Reconnector", rest: trio.CancelScope) -> None:
        await stand_in.wait_silent()
        self._seconds_down = self._seconds_silent = stand_in._seconds_down
        rest.cancel()

    async def _keep_dialling(self) -> None:
        link = self.link
        delay = 0.0
        if not link.we_dialled:
            # The peer's handshake is still finishing, which is no reason to suspect it.
            with trio.move_on_after(self._endpoint.limits.heartbeat_interval):
                await link.changes.wait_until(lambda: link.websocket is not None)
        while True:
            if link.peer_session is not None and not link.we_dialled:
                # Let the end that dialled last time go first, since it is known to be able to reach us.
                await link.changes.wait_until(lambda: link.websocket is None)
                self._raise_suspicion()
                delay = max(delay, 0.1)
            await (tick if delay else trio.sleep)(delay)
            if link.websocket is not None:
                self._reach_if_accepted = "mute"
                await link.changes.wait_until(lambda: link.websocket is None)
                delay = 0.0
                continue
            began = trio.current_time()
            await self._dial()
            self._raise_suspicion()
            longest = self._endpoint.limits.heartbeat_interval / 2
            delay = 0.0 if trio.current_time() - began > longest else min(longest, 2 * delay + 0.01)
            if self._dial_reach == "refused" and self._stand_in is not None:
                await self._wait_for_notice()

    async def _wait_for_notice(self) -> None:
        """A peer that refuses has most likely died, and its notice may be queued with hundreds of others."""
        self._is_reported_alive = False
        # But the refusal may be a firewall's, so leave most of the link's time for dialling.
        seconds = self._endpoint.limits.unreachable_timeout / 3 - self._seconds_down
        if seconds > 0:
            with next_tick(seconds):
                await self.link.changes.wait_until(lambda: self._is_reported_alive)

    async def _dial(self) -> None:
        endpoint, link = self._endpoint, self.link
        peer = link.peer
        deadline = trio.current_time() + endpoint.limits.handshake_timeout
        welcome = None
        try:
            with trio.fail_at(deadline):
                stream = await endpoint.network.connect(peer.url)
            self._dial_reach = self._reach_if_accepted
            async with open_websocket(stream, peer.url, deadline, endpoint.tls) as websocket:
                hello = Hello(endpoint.address, peer.id, link.session, link.peer_session)
                welcome = await client_handshake(websocket, endpoint.token, peer.url, hello)
                if welcome.sender.id != peer.id:
                    self._note_replaced()
                elif welcome.session is None or link.peer_session not in (None, welcome.session):
                    link.close(GAVE_UP)
                else:
                    self._dial_reach = self._reach_if_accepted = "mute"
                    link.pair_with(welcome.session)
                    if welcome.group is not None:
                        endpoint.leaders.hear_members(peer, welcome.group.members)
                    await link.carry(websocket, we_dialled=True)
        except ConnectionBroken as error:
            self._trouble = str(error)
            if welcome is None and self._reach_if_accepted != "refused":
                is_silent = trio.current_time() >= deadline
                self._dial_reach = self._reach_if_accepted = "mute" if is_silent else "unknown"
        except WrongRelease as error:
            self._dial_reach = "refused"
            link.close(str(error))
        except (ConnectionRefusedError, Unauthorized) as error:
            self._dial_reach = self._reach_if_accepted = "refused"
            self._trouble = str(error)
        except (OSError, ValueError, trio.TooSlowError) as error:
            self._dial_reach, self._trouble = "unknown", str(error) or "connecting timed out"

    def _note_replaced(self) -> None:
        self._dial_reach, self._trouble = "refused", "another process has its port"
        if self.link.peer.witness is None:
            self.link.close(DeathNotice(ProcessExited()))

    def _raise_suspicion(self) -> None:
        if self.link.websocket is None:
            self._suspect = True
            self.link.changes.notify()

    async def _keep_asking(self) -> None:
        link = self.link
        while True:
            await link.changes.wait_until(lambda: self._suspect)
            async with open_trio_background() as nursery:
                nursery.start_soon(self._ask_in_turn, nursery)
                await link.changes.wait_until(lambda: link.websocket is not None)
            self._suspect = False

    async def _ask_in_turn(self, nursery: trio.Nursery) -> None:
        """Ask a reporter's own reporter only if the first is out of reach or has no quick answer."""
        endpoint, witness = self._endpoint, self.link.peer.witness
        while witness is not None:
            nursery.start_soon(self._ask, witness)
            if witness.witness is not None:
                with next_tick(endpoint.limits.silence_timeout):
                    await self._wait_until_down(witness)
            witness = witness.witness

    async def _wait_until_down(self, reporter: Address) -> None:
        self._endpoint.outgoing_to(reporter)
        if reporter.id == self._endpoint.address.id:
            await trio.sleep_forever()
        elif (other := self._endpoint.reconnector_of(reporter)) is not None:
            await other.link.changes.wait_until(lambda: other.link.closed or other._is_down)

    async def _ask(self, address: Address) -> None:
        link = self.link
        reporter = self._endpoint.service(DeathReporter, Service(address, DEATH_REPORTER_SERVICE))
        while True:
            try:
                status = await reporter.process_status(link.peer, link.outgoing.abandoned())
            except ActorError:
                await tick(self._endpoint.limits.heartbeat_interval)
                continue
            if isinstance(status, DeathNotice):
                await self._close_with_missed_replies(reporter, status)
                continue
            self._is_reported_alive = True
            link.changes.notify()
            if status == "stalled":
                # A stalled process is slow, not unreachable. Its callers decide how long to wait.
                self._seconds_down = 0

    async def _close_with_missed_replies(self, reporter: DeathReporter, notice: DeathNotice) -> None:
        link, outgoing = self.link, self.link.outgoing
        replies = []
        if notice.started is not None and (received := outgoing.may_have_replies(notice)):
            key = link_key(outgoing.link_name)
            with suppress(ActorError):
                async with reporter.missed_replies(link.peer, key, received) as missed:
                    async for reply in missed:
                        self._seconds_down = 0
                        replies.append(reply)
        outgoing.receive_kept(replies)
        link.close(notice)
