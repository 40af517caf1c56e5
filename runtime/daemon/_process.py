"""What a head or node process does around its main work: reading its spec, signals and logging.

The spec arrives on stdin, so that the token stays out of sight. The process answers once on stdout, with
`Ready` or with one line about why it could not start.
"""

import contextlib
import gc
import logging
import os
import shutil
import signal
import socket
import sys
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

import trio

import actors
from actors.wire import listening_socket
from runtime.base._platform import raise_descriptor_limit, set_process_name, share_one_heap
from runtime.base._records import skip_syncs
from runtime.base._settings import ConfigError
from runtime.model._daemons import DaemonSpec, Ready, frame, receive_framed

logger = logging.getLogger("runtime")

_ALLOCATIONS_PER_COLLECTION = 10_000
"""With Python's default, the short-lived objects of one large reply trigger a full garbage collection."""

S = TypeVar("S", bound=DaemonSpec)

on_stop_signal: list[Callable[[], None]] = []
"""A parent that has forked this daemon adds to this, to learn that the daemon's end is deliberate."""


class DaemonControl:
    def __init__(self) -> None:
        self.stop_requested = trio.Event()
        self.reported = False

    def report(self, outcome: Ready | str) -> None:
        if not self.reported:
            self.reported = True
            try:
                os.write(1, frame(outcome))
            except BrokenPipeError:
                # The launcher was killed before it could tell anyone about this process.
                self.stop_requested.set()
            os.dup2(2, 1)


def explain_bind_failure(host: str, port: int, option: str, error: OSError) -> ConfigError:
    reason = os.strerror(error.errno) if error.errno and error.errno > 0 else str(error)
    return ConfigError(f"Cannot listen on {host}:{port} ({reason}); choose another with --host or {option}.")


def bind_first_free(host: str, ports: Sequence[int], option: str) -> socket.socket:
    for port in ports:
        try:
            return listening_socket(host, port)
        except OSError as error:
            failure = explain_bind_failure(host, port, option, error)
    raise failure


def run_daemon(role: str, spec_type: type[S], serve: Callable[[S, DaemonControl], Awaitable[None]]) -> None:
    set_process_name(f"runtime-{role}")
    raise_descriptor_limit()
    share_one_heap()
    log_format = f"%(asctime)s %(levelname)s {role} %(process)d: %(message)s"
    logging.basicConfig(level=logging.INFO, format=log_format)
    gc.freeze()  # Modules never become garbage, and looking through them slows collections and the exit.
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    sys.exit(trio.run(_run, spec_type, serve))


async def _run(spec_type: type[S], serve: Callable[[S, DaemonControl], Awaitable[None]]) -> int:
    daemon = DaemonControl()
    async with trio.lowlevel.FdStream(os.dup(0)) as stdin:
        spec: S | None = await receive_framed(stdin, spec_type)
        if spec is None:
            return 1
        if spec.temporary_home:
            skip_syncs()
        try:
            with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
                async with actors.open_background() as nursery:

                    async def stop_on_signal() -> None:
                        logger.info("stopping, because of %s", signal.Signals(await anext(signals)).name)
                        for notify in on_stop_signal:
                            notify()
                        daemon.stop_requested.set()
                        if daemon.reported:
                            await anext(signals)  # A second signal skips the graceful stop.
                        nursery.cancel_scope.cancel()

                    async def end_with_launcher() -> None:
                        await stdin.receive_some()
                        nursery.cancel_scope.cancel()

                    nursery.start_soon(stop_on_signal)
                    if spec.tethered:
                        nursery.start_soon(end_with_launcher)
                    await serve(spec, daemon)
        except actors.ActorError as error:
            logger.exception("cannot go on")
            daemon.report(str(error.__cause__ if isinstance(error.__cause__, ConfigError) else error))
            return 1
        finally:
            if spec.temporary_home and _launcher_is_gone():
                shutil.rmtree(spec.home, ignore_errors=True)
    return 0


def _launcher_is_gone() -> bool:
    os.set_blocking(0, False)
    with contextlib.suppress(BlockingIOError):
        return not os.read(0, 1)
    return False
