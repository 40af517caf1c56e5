"""Making calls, tells and streams: the attempts, and when another is safe."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Self

import trio
from trio.lowlevel import checkpoint_if_cancelled

from actors._base.errors import (
    ActorDied,
    ActorError,
    ActorNotFound,
    ActorUnreachable,
    CallCycle,
    Overloaded,
    RemoteError,
    UnknownMethod,
)
from actors._base.meters import metered_name, meters
from actors._base.tracebacks import hide_own_frames
from actors._calls.chains import Chain, current_chain
from actors._calls.descriptions import Description
from actors._calls.interface import Message
from actors._calls.outgoing import Channel, Exchange
from actors._calls.scope import Scope, current_cell
from actors._calls.trace import trace_to_send
from actors._transport.messages import CALL, STREAM, TELL
from actors._values.parcels import check_size

MAX_RERUNS = 2
"""How often an idempotent call that may have run is sent again. One that kills its actor every time
therefore stays within a supervisor's default budget."""
_MAX_ATTEMPTS = 1000
"""Counting those that did not run. Each follows a death or a refusal, so few calls see more than two."""


@dataclass(slots=True)
class Attempts:
    """The history of one call that did not go through at once."""

    chain: Chain
    one_way: bool = False
    count: int = 0
    may_have_run: int = 0
    """How many of the attempts may have."""
    error: ActorError | None = None
    loss: ActorError | None = None
    """How the latest attempt that may have run ended."""
    deadline: float | None = None
    """For a target to keep its waiting bounded over several attempts."""


class Target(ABC):
    """What is behind a ref: one actor, or any of several."""

    is_metered = True

    def __init__(self, scope: Scope, id: str, label: str) -> None:
        self.scope = scope
        self.id = id
        self.label = label

    @abstractmethod
    def ready(self) -> Channel | None:
        """The channel for a first attempt, if one is known without waiting."""

    @abstractmethod
    async def choose(self, attempts: Attempts) -> Channel:
        """Wait for a channel for the next attempt, or raise the error that ends the call."""

    def failed(self, channel: Channel, error: ActorError) -> bool:
        """Note that an attempt got no answer from a handler, and say if another could do better."""
        return isinstance(error, ActorDied)

    def may_rerun(self) -> bool:
        """Whether an idempotent call that may have run can be afforded once more."""
        return True

    @abstractmethod
    def describe(self, class_name: str, scope: Scope) -> Description:
        """This target as it travels through `scope`."""


async def call(
    target: Target,
    message: Message,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    failed: Exchange | None = None,
) -> Any:
    """`failed` is a first attempt that the caller made itself, from outside Trio."""
    await checkpoint_if_cancelled()
    attempts = None
    try:
        payload = _encode(target, message, args, kwargs)
        chain, trace = current_chain(), trace_to_send()
        if failed is None:
            channel = target.ready()
        else:
            attempts, channel = Attempts(chain), None
            _retry_or_raise(target, failed, attempts)
        while True:
            if channel is None or channel.full:
                attempts = attempts or Attempts(chain)
                channel = await _find_room(target, channel, attempts)
            exchange = channel.send(CALL, message, chain, payload, trace)
            try:
                await exchange.wait()
            except BaseException:
                exchange.abandon()
                raise
            if exchange.result is not None:
                return message.codec.decode_result(exchange.result, target.scope)
            attempts = attempts or Attempts(chain)
            _retry_or_raise(target, exchange, attempts)
            channel = None
    except ActorError as error:
        _raise_loss_if_refused(target, error, attempts)
        note_failure(target, error)
        raise


async def tell(target: Target, message: Message, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    await checkpoint_if_cancelled()
    if message.stream:
        raise UnknownMethod(f"{target.label}.{message.name} is a stream, and cannot be told")
    try:
        payload = _encode(target, message, args, kwargs)
        trace = trace_to_send()
        attempts = None
        channel = target.ready()
        while True:
            if channel is None or channel.full:
                attempts = attempts or Attempts(current_chain(), one_way=True)
                channel = await _find_room(target, channel, attempts)
            exchange = channel.send(TELL, message, (), payload, trace)
            never_queued = exchange.error is not None and not channel.usable
            await trio.lowlevel.cancel_shielded_checkpoint()
            if not never_queued:
                return
            attempts = attempts or Attempts(current_chain(), one_way=True)
            _retry_or_raise(target, exchange, attempts)
            channel = None
    except ActorError as error:
        note_failure(target, error)
        raise


class Stream:
    """`async with` opens it and gives the items; leaving the block cancels the producer."""

    def __init__(
        self, target: Target, message: Message, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self._target = target
        self._message = message
        self._payload = _encode(target, message, args, kwargs)
        self._exchange: Exchange | None = None
        self._open = False
        self._yielded = False

    async def __aenter__(self) -> Self:
        await checkpoint_if_cancelled()
        if self._open or self._exchange is not None:
            raise RuntimeError("a stream can be opened only once; call the method again")
        self._attempts = Attempts(current_chain())
        self._trace = trace_to_send()
        try:
            await self._send(self._target.ready())
        except ActorError as error:
            note_failure(self._target, error)
            raise
        self._open = True
        return self

    async def __aexit__(self, *_: object) -> None:
        self._open = False
        if self._exchange is not None:
            self._exchange.abandon()
            self._exchange.wake()

    def __await__(self) -> Any:
        raise TypeError(self._usage())

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        try:
            while self._open:
                exchange = self._exchange or await self._send(None)
                await exchange.wait()
                if (item := exchange.take_item()) is not None:
                    self._yielded = True
                    return self._message.codec.decode_result(item, self._target.scope)
                if exchange.result is not None:
                    raise StopAsyncIteration
                if exchange.error is not None:
                    exchange.wanted = False
                    _retry_or_raise(self._target, exchange, self._attempts, repeatable=not self._yielded)
                    self._exchange = None
        except ActorError as error:
            _raise_loss_if_refused(self._target, error, self._attempts)
            note_failure(self._target, error)
            raise
        raise trio.ClosedResourceError(self._usage())

    async def _send(self, channel: Channel | None) -> Exchange:
        channel = channel or await self._target.choose(self._attempts)
        self._exchange = channel.send(STREAM, self._message, self._attempts.chain, self._payload, self._trace)
        return self._exchange

    def _usage(self) -> str:
        name = self._message.name
        return (
            f"{self._target.label}.{name} is a stream: read it inside `async with ref.{name}(...) as items`"
        )


def _encode(target: Target, message: Message, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bytes:
    scope = target.scope
    payload = message.codec.encode_arguments(args, kwargs, scope)
    return check_size(payload, scope.limits.max_message_size, target.label)


async def _find_room(target: Target, channel: Channel | None, attempts: Attempts) -> Channel:
    while True:
        channel = channel or await target.choose(attempts)
        if not channel.full:
            return channel
        waits_for_itself = any(actor == channel.actor for actor, _, _ in attempts.chain)
        cell = current_cell.get()
        if attempts.one_way and (waits_for_itself or (cell is not None and cell.id == channel.actor)):
            raise Overloaded(
                f"{target.label} told itself more than its mailbox holds; send less or raise `mailbox`"
            )
        if waits_for_itself:
            # Waiting here could be a cycle, and only the callee can tell.
            return channel
        await channel.wait_for_room()
        if not channel.usable:
            channel = None


def _retry_or_raise(
    target: Target, exchange: Exchange, attempts: Attempts, *, repeatable: bool = True
) -> None:
    error = exchange.error
    assert error is not None
    # Exact types: a handler's own exception may well be an instance of these, and is never retried.
    if type(error) not in (ActorDied, ActorUnreachable, Overloaded):
        raise error
    worth_retrying = target.failed(exchange.channel, error)
    this_may_have_run = getattr(error, "may_have_run", False)
    if not attempts.count or this_may_have_run:
        # The attempt may have lasted any time, and the wait for the next one begins only now.
        attempts.deadline = None
    attempts.count += 1
    attempts.error = error
    if this_may_have_run:
        attempts.loss = error
    if isinstance(error, ActorDied | ActorUnreachable):
        attempts.may_have_run += error.may_have_run
        error.may_have_run = attempts.may_have_run > 0
    reruns_allowed = MAX_RERUNS if exchange.message.idempotent else 0
    if not (repeatable and worth_retrying) or attempts.may_have_run > reruns_allowed:
        raise error
    if attempts.count >= _MAX_ATTEMPTS or (this_may_have_run and not target.may_rerun()):
        raise error
    _count("retries", target, error)


def _raise_loss_if_refused(target: Target, error: ActorError, attempts: Attempts | None) -> None:
    """A refusal says that the call did not run, which is true only of its last attempt."""
    if attempts and attempts.loss and type(error) in (Overloaded, ActorNotFound, CallCycle):
        note_failure(target, attempts.loss)
        raise attempts.loss from error


def note_failure(target: Target, error: ActorError) -> None:
    hide_own_frames(error)
    # A handler's errors are counted where it runs.
    if not isinstance(error, RemoteError):
        _count("failures", target, error)


def _count(what: str, target: Target, error: ActorError) -> None:
    if target.is_metered:
        meters.count(what, metered_name(target.label, target.id), type(error).__name__)
