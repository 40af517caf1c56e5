"""What a keyed deployment's replica runs in place of one instance of the class."""

from collections import OrderedDict, defaultdict, deque
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from contextlib import asynccontextmanager, suppress
from contextvars import copy_context
from functools import partial
from typing import Any, cast

import trio

import actors
from actors import ActorError, Overloaded, wire
from runtime.client.keyed._store import key_store_of
from runtime.client.serving._handles import PassThrough
from runtime.client.session._session import ClusterSession
from runtime.model.keyed._envelope import (
    DELETE_CODEC,
    DELETE_METHOD,
    OWN_PREFIX,
    WAKE_METHOD,
    BadKey,
    Envelope,
)
from runtime.model.keyed._keys import MAX_KEY_BYTES, decode_key
from runtime.worker.keyed._batches import Batches
from runtime.worker.keyed._call import Call
from runtime.worker.keyed._garbage import MANY_KEYS, pace_full_collections
from runtime.worker.keyed._key import Key
from runtime.worker.keyed._keyed_class import KeyedClass, KeyedMethod
from runtime.worker.keyed._messages import Messages
from runtime.worker.keyed._shards import Shards

_EVICTIONS_AT_ONCE = 256
_NO_KEY = "this deployment is keyed, so a call needs a key: use runtime.with_key, or send X-Routing-Key"


class KeyedHost(actors.Actor):
    """Takes each request from the replica's mailbox to its key, and keeps the keys that are in use."""

    nursery: trio.Nursery

    def __init__(
        self,
        session: ClusterSession,
        deployment: str,
        actor: wire.RunningActor,
        make_instance: Callable[[], actors.Actor],
        ingress_methods: dict[str, wire.CalleeMethod],
    ) -> None:
        self.session = session
        self.deployment = deployment
        self.actor = actor
        self.make_instance = make_instance
        self.handle = session.routers.target(deployment)
        self.keyed_class = KeyedClass(actor.interface.cls, session)
        self.batches = Batches(deployment, actor.id, partial(key_store_of, session), session.settings)
        self.messages = Messages(self)
        self.shards = Shards(
            session,
            deployment,
            actor.id,
            self.batches,
            self._retire_shards,
            partial(self.messages.poll_within, 0),
        )
        self._keys: OrderedDict[bytes, Key] = OrderedDict()
        """The least recently used comes first."""
        self._retiring: dict[bytes, Key] = {}
        self._unfinished: set[Key] = set()
        self._moved: deque[Key] = deque()
        """Idle keys of shards that have gone. They retire a few at a time, so as not to pause the others."""
        self._changes = wire.ChangeNotifier()
        self._gauge = wire.meters.gauge(lambda: len(self._keys), "keys", deployment)
        actor.mailbox.take_over(self._methods(ingress_methods), self._dispatch, self.shards.leave)

    @wire.from_any_loop
    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        self._context = copy_context()
        async with actors.open_background() as self.nursery:
            self.nursery.start_soon(self.batches.run)
            # This starts the embedded store if it is not running, so that the first call need not wait.
            with trio.move_on_after(self.session.settings.store_timeout), suppress(ActorError):
                await (await key_store_of(self.session)).seconds_until_due(self.deployment)
            for work in (
                self.shards.follow_table,
                self.shards.keep_claiming,
                self.messages.run,
                self._evict_idle_keys,
                self._retire_moved_keys,
                partial(pace_full_collections, self._keys.__len__, self._changes),
            ):
                self.nursery.start_soon(work)
            yield
            self.shards.leave()
            await self.shards.wait_released()
            await self._changes.wait_until(lambda: not self._unfinished and not self._moved)

    def start_in_background(self, function: Callable[..., Awaitable[None]], *args: Any) -> None:
        self._context.run(self.nursery.start_soon, function, *args)

    def retire(self, key: Key) -> None:
        if not key.is_retired:
            self._retiring[key.name] = self._keys.pop(key.name)
            self._unfinished.add(key)
            key.retire()

    def forget(self, key: Key) -> None:
        if self._retiring.get(key.name) is key:
            del self._retiring[key.name]
        self._unfinished.discard(key)
        self._changes.notify()

    def end_hold(self, key: Key) -> None:
        if key.is_held:
            key.is_held = False
            self.batches.unhold(key.name)

    def send_elsewhere(self, call: Call) -> None:
        """Refuse a call that has not started, so that its router sends it again. Forward a tell."""
        if call.request.kind != wire.TELL_REQUEST:
            call.request.fail(Overloaded(f"{call.key.label} is moving between replicas"))
        elif not call.request.answered and not self.actor.mailbox.halted:
            self.actor.mailbox.start_task(self._forward, call)

    async def _forward(self, call: Call) -> None:
        handle = self.handle.with_key(decode_key(call.key.name))
        wire.idempotency_key.set(call.envelope.idempotency_key)
        try:
            await wire.call_target(
                handle, wire.CallerMethod(call.method.name, PassThrough()), (call.request.payload,), {}
            )
        except ActorError as error:
            self.actor.actor_host.report_unclaimed(call.request.method.label, error)
        call.request.finish()

    def _methods(self, for_ingress: dict[str, wire.CalleeMethod]) -> dict[str, wire.CalleeMethod]:
        public, own = self.actor.interface, self.keyed_class.own_interface
        found = {name: public.method(name) for name in public.handlers} | for_ingress
        found |= {OWN_PREFIX + name: own.method(name) for name in own.handlers}
        methods = [
            KeyedMethod(name, each, own.signature(each.label.rpartition(".")[2]))
            for name, each in found.items()
        ]
        delete = wire.CalleeMethod(
            f"{self.deployment}.delete_key", wire.MethodHandler(_delete, idempotent=True), DELETE_CODEC
        )
        methods += [
            KeyedMethod(name, delete, DELETE_CODEC.signature) for name in (DELETE_METHOD, WAKE_METHOD)
        ]
        return {each.name: each.for_mailbox() for each in methods}

    def _dispatch(self, request: wire.Request) -> None:
        method = cast(KeyedMethod, request.method.codec)
        if method.name == WAKE_METHOD:
            self.messages.poll_within(0)
            return request.finish()
        envelope = Envelope.unpack(request.key or b"")
        name = envelope.key
        key = self._keys.get(name)
        if self._moved and key is not None and key.is_idle and key.epoch != self.shards.epochs.get(key.shard):
            self.retire(key)
            key = None
        if key is not None:
            self._keys.move_to_end(name)
        elif 0 < len(name) <= MAX_KEY_BYTES:
            self._make_room()
            key = self._keys[name] = Key(self, name, self._retiring.get(name))
            self._changes.notify()
            if len(self._keys) == MANY_KEYS:
                self._changes.notify()
        else:
            too_long = f"a key can be at most {MAX_KEY_BYTES:,} bytes in UTF-8, and this is {len(name):,}"
            return request.fail(BadKey(too_long if name else _NO_KEY))
        key.used_at = trio.current_time()
        return key.submit(Call(key, request, method, envelope))

    def _make_room(self) -> None:
        # Busy keys stay, so a few are passed over. `max_ongoing` bounds how many there can be.
        for _ in range(8):
            if len(self._keys) < self.session.settings.max_resident_keys:
                return
            self._evict_oldest()

    def _evict_oldest(self) -> None:
        oldest = next(iter(self._keys.values()))
        if oldest.is_idle:
            self.retire(oldest)
        else:
            oldest.used_at = trio.current_time()
            self._keys.move_to_end(oldest.name)

    async def _evict_idle_keys(self) -> None:
        seconds = self.session.settings.key_idle_timeout

        def next_expiry() -> float:
            return (next(iter(self._keys.values())).used_at if self._keys else trio.current_time()) + seconds

        while True:
            await self._changes.wait_until(lambda: self._keys)
            await trio.sleep_until(next_expiry())
            for _ in range(_EVICTIONS_AT_ONCE):
                if self._keys and next_expiry() <= trio.current_time():
                    self._evict_oldest()

    async def _retire_moved_keys(self) -> None:
        while True:
            await self._changes.wait_until(lambda: self._moved)
            for _ in range(min(_EVICTIONS_AT_ONCE, len(self._moved))):
                self.retire(self._moved.popleft())
            self._changes.notify()
            await trio.lowlevel.checkpoint()

    def _retire_shards(self, shards: Collection[int], may_hold: bool) -> dict[int, list[bytes]]:
        holds, held = defaultdict[int, list[bytes]](list), []
        busy: list[Key] = []
        # The ordered dict's own iterator looks each key up again, which takes several times as long.
        for key in dict.values(self._keys):
            if key.shard in shards:
                (self._moved if key.is_idle else busy).append(key)
        self._changes.notify()
        for key in busy:
            if may_hold and key.writer is not None and key.writer.request.started:
                key.is_held = True
                holds[key.shard].append(key.name)
                held.append(key)
            self.retire(key)
        if held and not self.actor.mailbox.halted:
            self.start_in_background(self._limit_holds, held)
        return holds

    async def _limit_holds(self, keys: list[Key]) -> None:
        await trio.sleep(self.actor.grace)
        for key in keys:
            self.end_hold(key)


async def _delete(_: object) -> None:
    cast(Call, wire.current_turn.get()).effects("delete_key").deletes = True
