"""Timers and posts: fetching those that are due for this replica's keys, and handling each."""

import math
from collections import Counter
from contextlib import suppress
from typing import TYPE_CHECKING

import trio

import actors
from actors import ActorError, RemoteError, wire
from runtime.base._errors import StoreUnavailable
from runtime.client.serving._handles import PassThrough
from runtime.model.keyed._envelope import OWN_PREFIX, WAKE_METHOD, Envelope, KeyOverloaded
from runtime.model.keyed._keys import decode_key, shard_of
from runtime.model.keyed._records import Commit, Epochs, Failure, Pending, Poll, Receipt

if TYPE_CHECKING:
    from runtime.worker.keyed._host import KeyedHost

_MAX_LANES = 1024
_LANES_OF_A_KEY, _LANES_OF_A_RECEIVER = 32, 256
"""With no such limits, many senders' posts to one slow receiver would take every lane."""
_MAX_IN_HAND = 4096
_POLL_LIMIT, _SMALL_POLL_LIMIT = 256, 16
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 1.0, 300.0
_PAUSE_SECONDS = 0.1
_MAX_ERROR_LENGTH = 1000
_UNFINISHED = "its handler began and has not finished; its replica may have died"
_WAKE = wire.CallerMethod(WAKE_METHOD, PassThrough())
_NOT_ITS_FAULT = (
    actors.Overloaded,
    KeyOverloaded,
    actors.ActorDied,
    actors.ActorUnreachable,
    actors.ActorNotFound,
    StoreUnavailable,
)


class Messages:
    """A lane is a key's timers, or the posts between two parties. Each lane that has work gets one task."""

    def __init__(self, host: "KeyedHost") -> None:
        self._host = host
        self._lanes: dict[tuple[bytes, str], list[Pending]] = {}
        self._crowds = Counter[bytes | str]()
        """How many lanes wait for each of our keys, and for each receiver that is not keyed."""
        self._next_search = -math.inf
        self._in_hand: set[int] = set()
        self._polled: Epochs = {}
        self._waking: set[tuple[str, int]] = set()
        self._next_poll = trio.CancelScope()

    def is_in_hand(self, id: int) -> bool:
        return id in self._in_hand

    def poll_within(self, seconds: float) -> None:
        self._next_poll.deadline = min(self._next_poll.deadline, trio.current_time() + seconds)

    def note_commit(self, commit: Commit) -> None:
        host = self._host
        for fetched in self._lanes.get((commit.key, ""), ()):
            if commit.deletes or fetched.timer in commit.timers:
                self._in_hand.discard(fetched.id)
        self.poll_within(min((each.seconds for each in commit.timers.values() if each), default=math.inf))
        for post in commit.posts:
            place = post.deployment, shard_of(post.key)
            if post.deployment == host.deployment and place[1] in host.shards.epochs:
                self.poll_within(0)
            elif place not in self._waking:
                self._waking.add(place)
                host.start_in_background(self._wake_owner, post.deployment, post.key)

    async def run(self) -> None:
        host = self._host
        while True:
            await host.shards.changes.wait_until(lambda: host.shards.epochs)
            self._next_poll = trio.CancelScope()
            if len(self._lanes) < _MAX_LANES:
                with suppress(StoreUnavailable):
                    await self._poll()
            # Senders wake us, so this only covers a sender that died, and a store that was restored.
            with self._next_poll, wire.next_tick(host.session.settings.silence_timeout):
                await trio.sleep_forever()

    async def _poll(self) -> None:
        host, epochs = self._host, dict(self._host.shards.epochs)
        limit = _POLL_LIMIT if len(self._in_hand) < _MAX_IN_HAND else _SMALL_POLL_LIMIT
        crowded = [each for each, count in self._crowds.items() if 2 * count >= _most_lanes(each)]
        began = trio.current_time()
        if crowded and began < self._next_search:
            return self.poll_within(self._next_search - began)
        keys, lanes = [k for k in crowded if isinstance(k, bytes)], [k for k in crowded if isinstance(k, str)]
        polled = await host.batches.poll(Poll(epochs, list(self._lanes), limit, keys, lanes))
        if crowded:
            # Looking past a crowd takes longer the larger it is, so do that for half of the time at most.
            self._next_search = 2 * trio.current_time() - began
        host.shards.note_lost({shard: epochs[shard] for shard in polled.lost})
        for pending in polled.due:
            if (lane := self._lanes.get((pending.key, pending.lane))) is None:
                if self._crowds[receiver := _receiver_of(pending)] >= _most_lanes(receiver):
                    continue
                self._crowds[receiver] += 1
                lane = self._lanes[pending.key, pending.lane] = []
                shard = shard_of(pending.key)
                host.start_in_background(
                    self._work_through, lane, epochs[shard], self._polled.get(shard) != epochs[shard]
                )
            lane.append(pending)
            self._in_hand.add(pending.id)
        self._polled = epochs
        return self.poll_within(
            0 if polled.due else math.inf if polled.next_seconds is None else polled.next_seconds
        )

    async def _work_through(self, lane: list[Pending], epoch: int, is_inherited: bool) -> None:
        first = lane[0]
        try:
            for pending in lane:
                if self._host.shards.epochs.get(shard_of(first.key)) != epoch:
                    break
                if pending.id in self._in_hand and not await self._handle(pending, epoch, is_inherited):
                    break
        finally:
            self._in_hand.difference_update(each.id for each in lane)
            del self._lanes[first.key, first.lane]
            self._crowds[receiver := _receiver_of(first)] -= 1
            if not self._crowds[receiver]:
                del self._crowds[receiver]
            self.poll_within(0)

    async def _handle(self, pending: Pending, epoch: int, is_inherited: bool) -> bool:
        """Return whether the message was handled. If not, the rest of its lane is fetched again."""
        host = self._host
        try:
            if pending.receiver is not None:
                await self._send_on(pending, pending.receiver, epoch)
            else:
                if is_inherited or pending.error:
                    # This message may be what killed the last owner. If it kills us, it must back off too.
                    # It counts as failing only from the second time that it is found unfinished.
                    self._put_off(pending, pending.error or _UNFINISHED, counts=bool(pending.error))
                    await host.batches.flush()
                await self._call_own_key(pending)
        except ActorError as error:
            if type(error) is StoreUnavailable or (
                pending.receiver is None and type(error) in _NOT_ITS_FAULT
            ):
                await trio.sleep(_PAUSE_SECONDS)
            else:
                # A remote error's text already begins with the name of its class.
                name = "" if isinstance(error, RemoteError) else f"{type(error).__name__}: "
                self._put_off(pending, f"{name}{error}")
            return False
        return True

    def _put_off(self, pending: Pending, error: str, *, counts: bool = True) -> None:
        seconds = min(_FIRST_RETRY_SECONDS * 2 ** min(pending.attempts, 20), _LONGEST_RETRY_SECONDS)
        seconds *= self._host.actor.actor_host.random.uniform(0.5, 1)
        text = repr(error[:_MAX_ERROR_LENGTH])[1:-1] if not error.isprintable() else error[:_MAX_ERROR_LENGTH]
        self._host.batches.note_failure(Failure(pending.id, pending.attempts + counts, text, seconds))

    async def _call_own_key(self, pending: Pending) -> None:
        """The message goes through the mailbox like any call, so it is counted, traced and drained too."""
        actor = self._host.actor
        channel = self._host.session.endpoint.open_channel(
            actor.id, actor.label, actor.location(actor.incarnation)
        )
        message = wire.CallerMethod(OWN_PREFIX + pending.method, PassThrough())
        envelope = Envelope(pending.key, pending=pending.id).pack()
        arguments = wire.refuse_pickles(pending.arguments, pending.method)
        sent = channel.send(wire.CALL_REQUEST, message, (), arguments, wire.trace_to_send(), envelope)
        await sent.wait()
        if sent.error is not None:
            raise sent.error

    async def _send_on(self, pending: Pending, receiver: bytes, epoch: int) -> None:
        host = self._host
        target = wire.target_of(host.keyed_class.refs.decode(receiver))
        # The receiver is keyed after all if the sender had a handle to it and not its class.
        with actors.use_idempotency_key(f"post {pending.id}"):
            await wire.call_target(
                target, wire.CallerMethod(pending.method, PassThrough()), (pending.arguments,), {}
            )
        receipt = Receipt(b"post %d" % pending.id, b"")
        await host.batches.commit(Commit(pending.key, epoch, [receipt], handles=pending.id))

    async def _wake_owner(self, deployment: str, key: bytes) -> None:
        session = self._host.session
        handle = session.routers.target(deployment, decode_key(key))
        handle.notes_outcomes = False
        try:
            with suppress(ActorError), trio.move_on_after(session.settings.silence_timeout):
                await wire.tell(handle, _WAKE, (b"",), {})
        finally:
            self._waking.discard((deployment, shard_of(key)))


def _receiver_of(pending: Pending) -> bytes | str:
    return pending.key if pending.receiver is None else pending.lane


def _most_lanes(receiver: bytes | str) -> int:
    return _LANES_OF_A_KEY if isinstance(receiver, bytes) else _LANES_OF_A_RECEIVER
