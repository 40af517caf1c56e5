"""Passing a deployment's `user_config` to the actor's `reconfigure`."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

import trio

import actors
from actors import wire
from runtime.model._specs import Exit
from runtime.model.serving._spec import UserConfig
from runtime.model.serving._user_config import RECONFIGURE, config_codec
from runtime.services._serving import UNKNOWN_CONFIG, Configured


class Configuration:
    def __init__(self, actor: wire.RunningActor, endpoint: wire.Endpoint) -> None:
        self._actor = actor
        self._endpoint = endpoint
        self._accepted: UserConfig | None = None
        self._is_half_done = False
        self._lock = trio.Lock()

    async def change(self, config: UserConfig | None) -> Configured:
        refusal = None
        async with self._lock:
            if config is not None and (self._is_half_done or config != self._accepted):
                try:
                    await _Turn(partial(self._apply, config)).run_in(self._actor)
                except Exception as error:
                    refusal = Exit(actors.Crashed.from_error(error), wire.encode_error(error, self._endpoint))
        held = self._accepted.digest if self._accepted else None
        return Configured(UNKNOWN_CONFIG if self._is_half_done else held, refusal)

    async def _apply(self, config: UserConfig) -> None:
        """Apply `config`, or else undo what `reconfigure` did before it raised."""
        value = await self._decode(config)
        attributes = vars(self._actor.mailbox.instance)
        before, was_half_done = dict(attributes), self._is_half_done
        self._is_half_done = True
        try:
            await self._reconfigure(value)
        except Exception:
            if self._accepted is None:
                for name in attributes.keys() - before.keys():
                    del attributes[name]
                attributes.update(before)
                self._is_half_done = was_half_done
            else:
                with suppress(Exception):  # The head then tries once more, and replaces the replica.
                    await self._reconfigure(await self._decode(self._accepted))
                    self._is_half_done = False
            raise
        self._accepted, self._is_half_done = config, False

    async def _decode(self, config: UserConfig) -> Any:
        return await wire.decode_fetching(
            config_codec(self._actor.interface.cls).decode, config.data, self._endpoint
        )

    async def _reconfigure(self, value: Any) -> None:
        actor, instance = self._actor, self._actor.mailbox.instance
        if (handler := actor.interface.handlers.get(RECONFIGURE)) is None:
            await actor.call_own(getattr(instance, RECONFIGURE), value)
        else:
            await handler.call(instance, (value,), {})


class _Turn:
    """Runs a function in the actor's next free turn, ahead of the requests that wait."""

    def __init__(self, function: Callable[[], Awaitable[None]]) -> None:
        self._function = function
        self._scope = trio.CancelScope()
        self._done = trio.Event()
        self._error: Exception | None = None

    async def run_in(self, actor: wire.RunningActor) -> None:
        actor.mailbox.enqueue(self)
        actor.mailbox.queue.move_to_end(self, last=False)
        try:
            await self._done.wait()
        finally:
            actor.mailbox.queue.pop(self, None)
            self._scope.cancel()
        if self._error is not None:
            raise self._error

    async def take_turn(self, turn: int) -> bool:
        with self._scope:
            try:
                await self._function()
            except Exception as error:
                self._error = error
        self._done.set()
        return True
