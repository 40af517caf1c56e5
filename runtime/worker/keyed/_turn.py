"""One turn of a keyed actor: the state that it sees, and the effects that it gathers for its commit."""

import functools
from collections.abc import AsyncIterator, Iterator
from typing import TYPE_CHECKING, Any, cast

import trio

import actors
from actors import EncodingError, wire
from runtime.client.serving._handles import Handle
from runtime.model.keyed._keys import decode_key, encode_key
from runtime.model.keyed._records import Commit, Post, Timer

if TYPE_CHECKING:
    from runtime.worker.keyed._key import Key

_MAX_MESSAGES = 10_000
_OUTSIDE_A_TURN = (
    "works only while one of the keyed actor's methods runs, and not in its constructor or in a background "
    "task. From there, call a method through actors.current(self)"
)


class Turn:
    """A turn with no `commit` is read-only. It is the `KeyedTurn` behind the functions of `actors`."""

    __slots__ = ("commit", "document", "is_open", "key", "size")

    def __init__(self, key: "Key", commit: Commit | None) -> None:
        self.key = key
        self.commit = commit
        self.document: wire.Document | None = None
        """The state. A read-only turn gets it only when it looks."""
        self.is_open = True
        self.size = 0
        """The bytes of the arguments of its timers and posts."""

    def state(self) -> wire.Document:
        if not self.is_open:
            raise RuntimeError(f"self.state {_OUTSIDE_A_TURN}")
        if self.document is None:
            self.document = self.key.committed_view() if self.commit is None else self.key.working_copy()
        return self.document

    def delete(self) -> None:
        commit = self.effects("del self.state")
        commit.deletes = True
        commit.timers.clear()
        keyed_class = self.key.host.keyed_class
        self.document = keyed_class.open_state(keyed_class.first_state())

    def effects(self, action: str) -> Commit:
        if not self.is_open:
            raise RuntimeError(f"{action} {_OUTSIDE_A_TURN}")
        if self.commit is None:
            raise RuntimeError(f"{action} cannot be used in a read-only method or in `lifespan`")
        return self.commit

    def drop_changes(self) -> bool:
        """Return whether a read-only turn has changed the state in place. Later ones do not see that."""
        document, self.document = self.document, None
        try:
            is_changed = document is not None and document.is_changed()
        except EncodingError:
            is_changed = True
        if is_changed:
            self.key.drop_view()
        return is_changed

    def check_unchanged(self) -> None:
        if self.drop_changes():
            raise RuntimeError(
                "a read-only method or `lifespan` changed self.state, and the change is dropped"
            )

    def set_timer(
        self, name: str, seconds: float, method: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        commit, keyed_class = self.effects("actors.set_timer()"), self.key.host.keyed_class
        message = keyed_class.timer_message(method, self.key.instance)
        commit.timers[name] = Timer(seconds, message.name, self._encode(commit, message, args, kwargs))

    def cancel_timer(self, name: str) -> None:
        self.effects("actors.cancel_timer()").timers[name] = None

    def post(self, method: wire.BoundMessage, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        commit, host = self.effects("actors.post()"), self.key.host
        target, message = method.target, method.message
        arguments = self._encode(commit, message, args, kwargs)
        if message.keyed and isinstance(target, Handle):
            if target.key is None:
                raise TypeError(
                    f"{target.label} is keyed, so post to runtime.with_key(handle, key).{message.name}"
                )
            lane = f"from {host.deployment} {self.key.name.hex()}"
            post = Post(target.label, encode_key(target.key), lane, message.name, arguments)
        else:
            receiver = host.keyed_class.refs.encode(wire.make_ref(actors.Actor, target))
            lane = f"to {target.id} {(target.sent_key or b'')[:256].hex()}"
            post = Post(host.deployment, self.key.name, lane, message.name, arguments, receiver)
        commit.posts.append(post)

    def park(self) -> None:
        """Note that the turn waits for commits, which it may do for as long as its reader stays."""

    def commits(self) -> "_Commits":
        if self.commit is not None:
            raise RuntimeError(
                "actors.commits() is for a method marked @actors.readonly; this one would block them"
            )
        return _Commits(self)

    def own_ref(self) -> Any:
        host = self.key.host
        return wire.make_ref(host.keyed_class.cls, host.handle.with_key(decode_key(self.key.name)))

    def _encode(
        self, commit: Commit, message: wire.CallerMethod, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> bytes:
        keyed_class = self.key.host.keyed_class
        data = _stored_form(cast(Any, message.codec)).encode_arguments(args, kwargs, keyed_class.context)
        size, limit = self.size + len(data), keyed_class.max_state_size
        if size > limit or len(commit.posts) + len(commit.timers) >= _MAX_MESSAGES:
            raise EncodingError(
                f"one turn can have {_MAX_MESSAGES:,} timers and posts, whose arguments take {limit:,} bytes "
                "in all (max_state_size); spread them over several turns"
            )
        self.size = size
        return wire.refuse_pickles(data, message.name)


@functools.lru_cache(maxsize=1024)
def _stored_form(codec: Any) -> wire.SignatureCodec:
    """A method's own codec may leave large buffers outside its bytes."""
    return wire.SignatureCodec(codec.label, codec.signature)


class _Commits:
    """The steps of `actors.commits()`, for async methods on either loop and for blocking ones."""

    def __init__(self, turn: Turn) -> None:
        self._turn = turn
        self._seen: int | None = None

    def __aiter__(self) -> AsyncIterator[None]:
        return self

    async def __anext__(self) -> None:
        await wire.on_trio(self._turn.key.host.actor.actor_host, self._step)

    def __iter__(self) -> Iterator[None]:
        while True:
            yield trio.from_thread.run(self._step)

    async def _step(self) -> None:
        turn, key = self._turn, self._turn.key
        turn.check_unchanged()
        turn.park()
        await key.wait_for_version_after(self._seen)
        self._seen, turn.document = key.version, None
        if key.host.keyed_class.has_state:
            turn.state()


class StateAttribute:
    """`self.state`. Turns that overlap share the instance, and each must see its own version of the state."""

    def __init__(self, default: tuple[Any, ...]) -> None:
        self.class_default = default
        """The value that the class statement gave to `state`, if any."""

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self
        if "state" in vars(instance):
            return vars(instance)["state"]
        return _turn_of(instance).state().value

    def __set__(self, instance: object, value: object) -> None:
        if wire.current_turn.get() is None and wire.running_actor_of(instance) is None:
            vars(instance)["state"] = value  # A test has made this instance itself.
            return
        turn = _turn_of(instance)
        turn.effects("assigning to self.state")
        turn.state().value = value

    def __delete__(self, instance: object) -> None:
        _turn_of(instance).delete()


def _turn_of(instance: object) -> Turn:
    turn = wire.current_turn.get()
    if not isinstance(turn, Turn) or turn.key.instance is not instance:
        raise RuntimeError(f"self.state {_OUTSIDE_A_TURN}. Its first value comes from its annotation")
    return turn
