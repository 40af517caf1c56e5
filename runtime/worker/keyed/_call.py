"""The turn of one call: finding out whether it has been made before, and committing it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import msgpack

from actors import ActorError, ActorNotFound, ActorUnreachable, EncodingError, wire
from runtime.base._errors import StoreUnavailable
from runtime.model.keyed._envelope import BadKey, Envelope
from runtime.model.keyed._records import Commit, Receipt
from runtime.worker.keyed._turn import Turn

if TYPE_CHECKING:
    from runtime.worker.keyed._key import Key
    from runtime.worker.keyed._keyed_class import KeyedMethod

_MAX_RECORDED_STREAM_BYTES = 1024**2


class KeyMoved(ActorUnreachable):
    """Ends `actors.commits()`, since the key's later commits are made elsewhere."""


class Call(Turn):
    __slots__ = (
        "_digest",
        "_found",
        "_is_parked",
        "_items",
        "_items_size",
        "envelope",
        "has_committed",
        "method",
        "request",
    )

    def __init__(self, key: "Key", request: wire.Request, method: "KeyedMethod", envelope: Envelope) -> None:
        super().__init__(key, None if method.own.handler.readonly else Commit(key.name, 0))
        self.request = request
        self.method = method
        self.envelope = envelope
        self.has_committed = self._is_parked = False
        self._found: Receipt | None = None
        self._digest: bytes | None = None
        self._items: list[bytes] = []
        self._items_size = 0
        request.set_aside()

    def park(self) -> None:
        handler = self.method.own.handler
        # A blocking watcher has a thread, so `max_ongoing` must still bound those.
        if handler.stream and not (handler.blocking or self._is_parked or self.request.answered):
            self._is_parked = True
            self.request.park()

    def end_reading(self) -> None:
        """Call this after a read-only call, however it ended."""
        self.key.host.actor.mailbox.parked -= self._is_parked
        self.drop_changes()

    def receipt_ids(self) -> list[bytes]:
        """The receipts that would show that this call has committed before, the most telling first."""
        if self.commit is None:
            return []
        lost = [b"call " + each.encode() for each in self.envelope.lost_attempts]
        return lost if self.envelope.idempotency_key is None else [self._idempotency_id(), *lost]

    def note_receipts(self, receipts: list[Receipt]) -> None:
        """Raise if an earlier attempt may have run without committing, and the method must not run twice."""
        by_id = {each.id: each for each in receipts}
        self._found = next(filter(None, map(by_id.get, self.receipt_ids())), None)
        if self._found is None and self.envelope.lost_attempts and not self.method.own.handler.idempotent:
            # The caller raises the error of the attempt that it lost in place of this one.
            raise ActorNotFound("the earlier attempt did not commit")

    def earlier_results(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[bytes] | None:
        """Return the encoded result or items of the call that this one repeats, if there is one."""
        if self.envelope.idempotency_key is not None and self.commit is not None:
            self._digest = self.method.digest(args, kwargs, self.key.host.keyed_class.context)
        if self._found is None:
            return None
        if self._found.digest not in (None, self._digest):
            self.fail(BadKey("this idempotency key was already used with another method or other arguments"))
        elif not self._found.result:
            self.fail(EncodingError("this call has already committed, and its reply was too long to keep"))
        else:
            return list(map(_join, msgpack.unpackb(self._found.result)))
        return []

    def encode(self, value: Any) -> bytes:
        endpoint, own = self.key.host.session.endpoint, self.method.own
        # A stored result must not name a shared value, which may be gone when it is read.
        payload = own.codec.encode_result(
            value, endpoint if self.commit is None else self.key.host.keyed_class.context
        )
        return wire.check_message_size(
            payload, endpoint.limits.max_message_size, f"the caller of {own.label}"
        )

    def record(self, item: Any) -> bytes:
        """Encode an item of a stream, and keep it for a repeat of the call."""
        payload = self.encode(item)
        self._items_size += wire.size_of(payload) + 1
        if self.commit is not None and self._items_size <= _MAX_RECORDED_STREAM_BYTES:
            self._items.append(payload)
        return payload

    async def end_stream(self) -> None:
        await self._conclude(self._items if self._items_size <= _MAX_RECORDED_STREAM_BYTES else None)

    async def end_call(self, value: Any) -> bytes:
        is_wanted = self.request.kind != wire.TELL_REQUEST and self.envelope.pending is None
        try:
            payload = self.encode(value) if is_wanted or self._digest else b""
        except EncodingError as error:
            self.fail(error)
            return b""
        await self._conclude([payload])
        return payload

    async def may_raise(self, error: Exception) -> bool:
        """Whether the handler's error can go to the caller. A replaced owner may have read an old state."""
        self.is_open = False
        if isinstance(error, KeyMoved):
            self.fail(ActorUnreachable(error.actor, True, error.reason))
            return False
        if self.commit is None or self.request.cancelled or self.request.answered:
            return True
        return await self._send(Commit(self.key.name, self.key.epoch))

    def fail(self, error: ActorError) -> None:
        if isinstance(error, StoreUnavailable) and self.envelope.lost_attempts:
            error = StoreUnavailable(error.reason, self.commit is not None)
        self.request.fail(error)

    async def _conclude(self, results: list[bytes] | None) -> None:
        commit, key, request = self.commit, self.key, self.request
        self.is_open = False
        if commit is None:
            self.check_unchanged()
            if self.envelope.pending is not None:
                await self._send(
                    Commit(key.name, key.epoch, [self._receipt()], handles=self.envelope.pending)
                )
            return None
        if request.answered or (request.cancelled and not self.method.own.handler.shielded):
            return None
        # An attribute of the instance may lead to the state, so a turn can change it without looking it up.
        document = self.document or key.document
        try:
            commit.state = None if document is None else document.take_change()
            if commit.state is None and self.document is not None and not commit.deletes:
                commit.state = key.unsaved_state
            key.host.keyed_class.check_size(commit.state or b"")
        except EncodingError as error:
            return self.fail(error)
        commit.epoch, commit.handles = key.epoch, self.envelope.pending
        result = b""
        if (
            commit.state is not None
            or commit.deletes
            or commit.timers
            or commit.posts
            or commit.handles is not None
            or self._digest
        ):
            # A huge result would hold up the commits of every other key.
            if results is not None and sum(map(wire.size_of, results)) <= self._longest_result():
                result = wire.pack_tree(list(map(_split, results)))
            commit.receipts.append(self._receipt(b"" if self._digest else result))
            if self._digest:
                commit.receipts.append(Receipt(self._idempotency_id(), result, self._digest))
        if await self._send(commit, len(commit.state or b"") + len(result) + self.size):
            self.has_committed = True
            key.note_commit(commit, document)
        return None

    def _longest_result(self) -> int:
        host = self.key.host
        return min(host.keyed_class.max_state_size, host.session.settings.max_message_size // 4)

    def _receipt(self, result: bytes = b"") -> Receipt:
        id = self.request.unique_id or self.key.host.actor.actor_host.new_id()
        return Receipt(b"call " + id.encode(), result)

    async def _send(self, commit: Commit, size: int = 0) -> bool:
        key, host = self.key, self.key.host
        try:
            verdict = await host.batches.commit(commit, size)
        except EncodingError as error:
            self.fail(error)
            return False
        except StoreUnavailable as error:
            self.fail(error)
            if error.may_have_run:
                host.retire(key)
            return False
        if verdict == "fenced":
            reason = "its key moved to another replica in mid-turn, so the turn was not committed"
            self.fail(ActorUnreachable(host.deployment, True, reason))
            host.shards.note_lost({key.shard: key.epoch})
        elif verdict == "withdrawn":
            self.fail(ActorNotFound("the timer or post was removed"))
        return verdict == "committed"

    def _idempotency_id(self) -> bytes:
        return b"key " + str(self.envelope.idempotency_key).encode(errors="surrogatepass")


def _split(payload: bytes) -> Any:
    if type(payload) is not wire.MultipartPayload:
        return payload
    return [bytes(payload), [(each, type(each) is not bytes) for each in payload.buffers]]


def _join(stored: Any) -> bytes:
    if type(stored) is bytes:
        return stored
    buffers: list[Any] = [memoryview(each) if is_view else each for each, is_view in stored[1]]
    return wire.MultipartPayload(stored[0], buffers)
