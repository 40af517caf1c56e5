"""Starting, adopting and ending the real process of the SQLite key store."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio

from actors.wire import Address
from runtime.base._home import Home
from runtime.base._settings import ConfigError
from runtime.base._tls import is_secure, tls_from_environment
from runtime.model._daemons import HURRY_SECONDS, HeadSpec, KeyStoreSpec, Ready, frame, receive_framed
from runtime.services._key_store import StoreProcess

_START_SECONDS = 60.0
_WATCH_SECONDS = 0.1
_EXIT_POLL_SECONDS = 0.01


@asynccontextmanager
async def open_store_launcher(head: HeadSpec) -> AsyncIterator["ProcessLauncher"]:
    """End the store when the head is stopped, even by force. If the head fails, leave it running."""
    launcher, failed = ProcessLauncher(head), False
    if not launcher.may_adopt():
        await launcher.end()
    try:
        yield launcher
    except Exception:
        failed = True
        raise
    finally:
        if not failed:
            await launcher.end()


class ProcessLauncher:
    def __init__(self, head: HeadSpec) -> None:
        self._head = head
        self._home = Home(head.home)
        self._child: trio.Process | None = None

    def may_adopt(self) -> bool:
        """Whether a store that has outlived an earlier head listens on our host, and uses TLS if we do."""
        return all(
            each.details["host"] == self._head.host
            and is_secure(each.details["url"]) == (tls_from_environment() is not None)
            for each in self._home.running("store")
        )

    def find(self) -> StoreProcess | None:
        for each in self._home.running("store"):
            return StoreProcess(Address(each.details["url"], each.details["id"]), each.pid)
        return None

    async def launch(self) -> StoreProcess:
        head, log, outcome = self._head, self._home.logs / "store.log", None
        try:
            with contextlib.ExitStack() as stack, trio.fail_after(_START_SECONDS, shield=True):
                # The head's stdin closes when its launcher ends, and a tethered store ends with that too.
                stack.callback(os.close, tether := os.dup(0))
                self._child = child = await trio.lowlevel.open_process(
                    [sys.executable, "-P", "-m", "runtime.key_store"],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=stack.enter_context(log.open("ab")),
                    pass_fds=[tether] if head.tethered else [],
                    start_new_session=True,
                )
        except OSError as error:
            raise ConfigError(f"its process cannot be started ({error}).") from None
        spec = KeyStoreSpec(
            home=head.home,
            host=head.host,
            ports=(0,),
            settings=head.settings,
            tether=tether if head.tethered else None,
        )
        assert child.stdin is not None and child.stdout is not None
        try:
            async with child.stdin, child.stdout:
                with trio.move_on_after(_START_SECONDS), contextlib.suppress(trio.BrokenResourceError):
                    await child.stdin.send_all(frame(spec))
                    outcome = await receive_framed(child.stdout, Ready | str)
        finally:
            if not isinstance(outcome, Ready):
                child.kill()
                with trio.move_on_after(HURRY_SECONDS, shield=True):
                    await child.wait()
        if (process := self.find()) is None:
            raise ConfigError(outcome if isinstance(outcome, str) else f"its process ended; see {log}.")
        return process

    async def wait_ended(self, process: StoreProcess) -> None:
        if self._child is not None and self._child.pid == process.pid:
            await self._child.wait()
        else:
            await self._poll_until_ended(_WATCH_SECONDS, process.pid)

    async def end(self) -> None:
        for number in signal.SIGTERM, signal.SIGKILL:
            for each in self._home.running("store"):
                each.signal(number)
            with trio.move_on_after(HURRY_SECONDS / 3, shield=True):
                await self._poll_until_ended(_EXIT_POLL_SECONDS)
                if self._child is not None:
                    await self._child.wait()

    async def _poll_until_ended(self, seconds: float, pid: int | None = None) -> None:
        for each in self._home.running("store"):
            while pid in (None, each.pid) and each.is_running():  # noqa: ASYNC110 (it is not our child)
                await trio.sleep(seconds)
