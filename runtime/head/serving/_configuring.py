"""Keeping one replica's `user_config` as its deployment wants it."""

from collections.abc import Callable
from functools import partial

import trio

import actors
from actors.wire import ChangeNotifier
from runtime.base._waiting import first_of, persistently
from runtime.model._specs import Exit
from runtime.model.serving._spec import UserConfig
from runtime.services._serving import UNKNOWN_CONFIG, Configured, ReplicaWatchService


class ReplicaConfig:
    def __init__(self, held: str | None) -> None:
        self.held = held
        """The digest of the configuration in force, None if there has been none, or `UNKNOWN_CONFIG`."""
        self.wanted: UserConfig | None = None
        self._changes = ChangeNotifier()

    @property
    def is_settled(self) -> bool:
        return self.holds(self.wanted)

    def holds(self, config: UserConfig | None) -> bool:
        return self.held == (config and config.digest)

    def want(self, config: UserConfig | None) -> None:
        if config != self.wanted:
            self.wanted = config
            self._changes.notify()

    async def wait_until_usable(self) -> None:
        await self._changes.wait_until(lambda: self.wanted is None or self.held)

    async def keep(
        self,
        node: ReplicaWatchService,
        worker: str,
        seconds: float,
        report: Callable[[UserConfig | None, Exit | None], bool],
    ) -> None:
        """Send each wanted configuration, and report it with any refusal. Go on while `report` says to."""
        while True:
            await self._changes.wait_until(lambda: not self.is_settled)
            config, self.held = self.wanted, UNKNOWN_CONFIG
            problem = actors.Crashed("TimeoutError", f"reconfigure did not finish within {seconds:g} s")
            answer: Configured | None = Configured(UNKNOWN_CONFIG, Exit(problem))
            with trio.move_on_after(seconds):
                answer = await first_of(
                    partial(_configure, node, worker, config),
                    partial(self._changes.wait_until, lambda: self.wanted != config),  # noqa: B023
                )
            if answer is not None:
                self.held, refusal = answer.held, answer.refusal
                self._changes.notify()
                if refusal is None and not self.holds(config):
                    refusal = Exit(actors.Crashed("RuntimeError", "it has a user_config that was withdrawn"))
                if not report(config, refusal):
                    return


async def _configure(node: ReplicaWatchService, worker: str, config: UserConfig | None) -> Configured:
    answer = await persistently(node.configure, worker, config)
    return answer or await trio.sleep_forever()  # The directory reports a death.
