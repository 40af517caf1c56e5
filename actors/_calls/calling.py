"""Making calls, tells and streams, and deciding when a failed attempt may be retried."""

from abc import ABC, abstractmethod
from time import perf_counter
from typing import Any, Self

import trio
from trio.lowlevel import checkpoint_if_cancelled

from actors._base import errors
from actors._base.errors import ActorError
from actors._base.forks import forks
from actors._base.meters import metered_name, meters
from actors._base.quick_dataclass import dataclass
from actors._base.tracebacks import hide_own_frames
from actors._calls.any_loop import load_bridge
from actors._calls.chains import CallChain, current_chain
from actors._calls.descriptions import Description
from actors._calls.interface import CallerMethod
from actors._calls.outgoing import CallChannel, OutgoingCall
from actors._calls.scope import CallScope, current_actor
from actors._calls.trace import trace_to_send
from actors._transport.messages import CALL_REQUEST, STREAM_REQUEST, TELL_REQUEST
from actors._values.payloads import check_message_size, large_size_of
from actors._values.shared import NotFetched, decode_fetching

MAX_RERUNS = 2
"""How often an idempotent call that may have run is sent again. With this limit, a call that always kills its
actor stays within a supervisor's default budget."""
_MAX_ATTEMPTS = 1000
"""A safety limit on all of a call's attempts, including those that never started."""


@dataclass(slots=True)
class CallAttempts:
    """The history of one call that did not go through at once."""

    chain: CallChain
    one_way: bool = False
    count: int = 0
    may_have_run: int = 0
    """How many of the attempts may have run."""
    error: ActorError | None = None
    loss: ActorError | None = None
    """The error of the latest attempt that may have run."""
    deadline: float | None = None
    """A target may set this, to bound its total wait over several attempts."""
    channel: CallChannel | None = None
    """Where the latest attempt went."""
    lost: tuple[str, ...] = ()
    """The `unique_id` of each attempt that may have run."""
    pause: float = 0.0
    """A target may set this to the seconds for which its next `choose` should wait."""
    queued_for: str = ""
    """If the call had to wait for an actor of one version in a group, that version."""

    def isolate_if_last(self, channel: CallChannel) -> None:
        """Call this just before sending. The call may have died twice only because another ran beside it."""
        if self.may_have_run == MAX_RERUNS:
            channel.outgoing.ask_to_run_next_alone()


class CallTarget(ABC):
    """What a ref sends its calls to: one actor, or a group such as a deployment's replicas."""

    is_metered = True
    sent_key: bytes | None = None
    """A routing key in UTF-8, which each call carries to its handler."""
    notes_outcomes = False
    """Whether `note_outcome` is called. Calls to other targets do not pay for reading the clock."""

    def __init__(self, scope: CallScope, id: str, label: str) -> None:
        self.scope = scope
        self.id = id
        self.label = label
        self.fork_depth = forks.depth
        self._channel: CallChannel | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return load_bridge().reduce_target(self)

    def in_this_process(self) -> "CallTarget":
        """Return this target, or its replacement if it was inherited through `fork` or was unpickled."""
        return self if self.fork_depth == forks.depth else load_bridge().reconnect(self)

    def ready(self) -> CallChannel | None:
        """The channel for a first attempt, if one is known without waiting. A group overrides this."""
        channel = self._channel
        return channel if channel is not None and channel.usable else None

    @abstractmethod
    async def choose(self, attempts: CallAttempts) -> CallChannel:
        """Wait for a channel for the next attempt, or raise the error that ends the call."""

    def failed(self, channel: CallChannel, error: ActorError) -> bool:
        """Note that an attempt ended without reaching a result, and return whether a retry could help."""
        return isinstance(error, errors.ActorDied)

    def key_for(self, attempts: CallAttempts | None) -> bytes | None:
        """Return what an attempt carries in place of `sent_key`. `attempts` is None for most first ones."""
        return self.sent_key

    def commits_calls(self) -> bool:
        """Whether callees store what became of each call, so that any call may be sent again after a loss."""
        return False

    def may_rerun(self, attempts: CallAttempts) -> bool:
        """Whether the retry budget lets a call that may have run be sent again, after `attempts.pause`."""
        return True

    def note_outcome(
        self,
        began: float,
        sent: OutgoingCall | None,
        attempts: CallAttempts | None,
        error: BaseException | None,
    ) -> None:
        """Note how a call, tell or stream ended for its caller. `sent` is its last attempt, if it made one.

        `began` is a time from `perf_counter`.
        """
        raise NotImplementedError

    @abstractmethod
    def describe(self, class_name: str, scope: CallScope) -> Description:
        """Describe this target for a ref that is being sent through `scope`."""


async def call_target(
    target: CallTarget,
    message: CallerMethod,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    failed: OutgoingCall | None = None,
    chosen: CallChannel | None = None,
) -> Any:
    """Call a method, with retries where safe.

    The caller may have begun: `failed` is a first attempt that it made, and `chosen` is a channel for one.
    """
    await checkpoint_if_cancelled()
    attempts, sent = None, failed
    began = perf_counter() if target.notes_outcomes else None
    try:
        payload = _encode(target, message, args, kwargs)
        chain, trace = current_chain(), trace_to_send()
        if failed is None:
            channel = chosen or target.ready()
        else:
            attempts, channel = CallAttempts(chain), None
            retry_or_raise(target, failed, attempts)
        while True:
            if channel is None or channel.full:
                attempts = attempts or CallAttempts(chain)
                channel = await _find_room(target, channel, attempts, payload)
                attempts.isolate_if_last(channel)
            sent = channel.send(
                CALL_REQUEST, message, chain, payload, trace, target.sent_key and target.key_for(attempts)
            )
            try:
                await sent.wait()
            except BaseException:
                sent.abandon()
                raise
            if sent.result is not None:
                try:
                    result = message.codec.decode_result(sent.result, target.scope)
                    break
                except NotFetched:
                    pass
                result = await decode_fetching(message.codec.decode_result, sent.result, target.scope)
                break
            attempts = attempts or CallAttempts(chain)
            retry_or_raise(target, sent, attempts)
            channel = None
    except BaseException as error:
        if began is not None:
            target.note_outcome(began, sent, attempts, error)
        if isinstance(error, ActorError):
            raise_loss_if_refused(target, error, attempts)
            note_call_failure(target, error)
        raise
    if began is not None:
        target.note_outcome(began, sent, attempts, None)
    return result


async def tell(
    target: CallTarget, message: CallerMethod, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    await checkpoint_if_cancelled()
    if message.stream:
        raise errors.UnknownMethod(f"{target.label}.{message.name} is a stream, and cannot be told")
    attempts, sent = None, None
    began = perf_counter() if target.notes_outcomes else None
    try:
        payload = _encode(target, message, args, kwargs)
        trace = trace_to_send()
        channel = target.ready()
        while True:
            if channel is None or channel.full:
                attempts = attempts or CallAttempts(current_chain(), one_way=True)
                channel = await _find_room(target, channel, attempts, payload)
            sent = channel.send(
                TELL_REQUEST, message, (), payload, trace, target.sent_key and target.key_for(attempts)
            )
            never_queued = sent.error is not None and not channel.usable
            await trio.lowlevel.cancel_shielded_checkpoint()
            if not never_queued:
                break
            attempts = attempts or CallAttempts(current_chain(), one_way=True)
            retry_or_raise(target, sent, attempts)
            channel = None
    except BaseException as error:
        if began is not None:
            target.note_outcome(began, sent, attempts, error)
        if isinstance(error, ActorError):
            note_call_failure(target, error)
        raise
    if began is not None:
        target.note_outcome(began, sent, attempts, None)


class StreamCall:
    """A call of a streaming method. `async with` gives its items, and leaving cancels the producer."""

    def __init__(
        self, target: CallTarget, message: CallerMethod, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self._target = target
        self._message = message
        self._began = perf_counter() if target.notes_outcomes else None
        """None once the outcome has been noted."""
        self._sent: OutgoingCall | None = None
        try:
            self._payload = _encode(target, message, args, kwargs)
        except Exception as error:
            if self._began is not None:
                target.note_outcome(self._began, None, None, error)
            raise
        self._open = False
        self._yielded = False
        self._unfetched: bytes | None = None
        """An item that names a shared value. It is kept here, so that a cancelled read does not lose it."""

    async def __aenter__(self) -> Self:
        await checkpoint_if_cancelled()
        if self._open or self._sent is not None:
            raise RuntimeError("a stream can be opened only once; call the method again")
        self._attempts = CallAttempts(current_chain())
        self._trace = trace_to_send()
        try:
            await self._send(self._target.ready())
        except BaseException as error:
            self._note_outcome(error)
            if isinstance(error, ActorError):
                note_call_failure(self._target, error)
            raise
        self._open = True
        return self

    async def __aexit__(self, *_: object) -> None:
        self._open = False
        # A reader may leave when it has had enough, but one that has had nothing gave up.
        self._note_outcome(None if self._yielded else trio.ClosedResourceError())
        if self._sent is not None:
            self._sent.abandon()
            self._sent.wake()

    def __await__(self) -> Any:
        raise TypeError(self._usage())

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        try:
            while self._open:
                if self._unfetched is not None:
                    return await self._fetch_item(self._unfetched)
                sent = self._sent or await self._send(None)
                await sent.wait()
                if (item := sent.take_item()) is not None:
                    self._yielded = True
                    try:
                        return self._message.codec.decode_result(item, self._target.scope)
                    except NotFetched:
                        self._unfetched = item
                        continue
                if sent.result is not None:
                    self._note_outcome(None)
                    raise StopAsyncIteration
                if sent.error is not None:
                    sent.wanted = False
                    retry_or_raise(self._target, sent, self._attempts, repeatable=not self._yielded)
                    self._sent = None
        except ActorError as error:
            self._note_outcome(error)
            raise_loss_if_refused(self._target, error, self._attempts)
            note_call_failure(self._target, error)
            raise
        if self._sent is None:
            raise trio.ClosedResourceError(self._usage())
        raise trio.ClosedResourceError(
            f"{self._target.label}.{self._message.name} was read after its `async with` block had ended. "
            "To hand its items to other code, open it inside an async generator that yields them"
        )

    async def _fetch_item(self, item: bytes) -> Any:
        try:
            value = await decode_fetching(self._message.codec.decode_result, item, self._target.scope)
        except ActorError:
            self._unfetched = None
            raise
        self._unfetched = None
        return value

    async def _send(self, channel: CallChannel | None) -> OutgoingCall:
        channel = channel or await self._target.choose(self._attempts)
        chain, key = self._attempts.chain, self._target.key_for(self._attempts)
        if channel.is_heavy and large_size_of(self._payload) and not _is_waited_for(channel, chain):
            # An earlier stream may hold the turn until this task reads it.
            await channel.wait_for_room(may_be_awaited=True, needs_place=False)
        self._attempts.isolate_if_last(channel)
        self._sent = channel.send(STREAM_REQUEST, self._message, chain, self._payload, self._trace, key)
        return self._sent

    def _note_outcome(self, error: BaseException | None) -> None:
        if (began := self._began) is not None:
            self._began = None
            self._target.note_outcome(began, self._sent, self._attempts, error)

    def _usage(self) -> str:
        label, name = self._target.label, self._message.name
        return f"{label}.{name} is a stream: read it inside `async with ref.{name}(...) as items`"


def _encode(
    target: CallTarget, message: CallerMethod, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> bytes:
    scope = target.scope
    payload = message.codec.encode_arguments(args, kwargs, scope)
    return check_message_size(payload, scope.limits.max_message_size, target.label)


def _is_waited_for(channel: CallChannel, chain: CallChain) -> bool:
    return any(actor_id == channel.actor_id for actor_id, _, _ in chain)


async def _find_room(
    target: CallTarget, channel: CallChannel | None, attempts: CallAttempts, payload: bytes
) -> CallChannel:
    while True:
        channel = channel or await target.choose(attempts)
        is_keyed = target.commits_calls()
        # One key's large calls must not hold up the small calls to other keys.
        if not channel.full or (is_keyed and channel.has_place and not large_size_of(payload)):
            return channel
        waits_for_itself, actor = _is_waited_for(channel, attempts.chain), current_actor.get()
        if attempts.one_way and (waits_for_itself or (actor is not None and actor.id == channel.actor_id)):
            if channel.has_place:
                return channel
            raise errors.Overloaded(
                f"{target.label} told itself more than its mailbox holds; send less or raise `mailbox`"
            )
        if waits_for_itself:
            # Waiting for room could deadlock. Send the call, and let the callee detect a cycle.
            return channel
        # Two actors may be telling each other, and a call to one key could start before those to another.
        await channel.wait_for_room(may_be_awaited=is_keyed or (attempts.one_way and actor is not None))
        if not channel.usable:
            channel = None


def retry_or_raise(
    target: CallTarget, sent: OutgoingCall, attempts: CallAttempts, *, repeatable: bool = True
) -> None:
    error = sent.error
    assert error is not None
    # Compare exact types. A handler's own exception may be a subclass of these, and is never retried.
    if type(error) not in (errors.ActorDied, errors.ActorUnreachable, errors.Overloaded):
        raise error
    worth_retrying = target.failed(sent.channel, error)
    this_may_have_run = getattr(error, "may_have_run", False)
    if not attempts.count or this_may_have_run:
        # The attempt may have run for a long time, so give the next one a fresh deadline.
        attempts.deadline = None
    attempts.count += 1
    attempts.error, attempts.channel = error, sent.channel
    if this_may_have_run:
        attempts.loss, attempts.lost = error, (*attempts.lost, sent.unique_id)
    if isinstance(error, errors.ActorDied | errors.ActorUnreachable):
        attempts.may_have_run += error.may_have_run
        error.may_have_run = attempts.may_have_run > 0
    reruns_allowed = MAX_RERUNS if sent.message.idempotent or target.commits_calls() else 0
    if not (repeatable and worth_retrying) or attempts.may_have_run > reruns_allowed:
        raise error
    if attempts.count >= _MAX_ATTEMPTS or (this_may_have_run and not target.may_rerun(attempts)):
        raise error
    _count("retries", target, error)


def raise_loss_if_refused(target: CallTarget, error: ActorError, attempts: CallAttempts | None) -> None:
    """A refusal means "did not run". If an earlier attempt may have run, raise its error instead."""
    is_refusal = type(error) in (errors.Overloaded, errors.ActorNotFound, errors.CallCycle)
    if is_refusal and attempts and attempts.loss:
        note_call_failure(target, attempts.loss)
        raise attempts.loss from error


def note_call_failure(target: CallTarget, error: ActorError) -> None:
    hide_own_frames(error)
    # A handler's errors are counted where it runs.
    if not isinstance(error, errors.RemoteError):
        _count("failures", target, error)


def _count(what: str, target: CallTarget, error: ActorError) -> None:
    if target.is_metered:
        meters.count(what, metered_name(target.label, target.id), type(error).__name__)
