"""A Trio run on a background thread, for asyncio and synchronous programs that have none of their own."""

import atexit
import os
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future

import trio

from actors._calls.portal import Job, Portal
from actors._local.host import ActorHost, set_default_host

_EXIT_SECONDS = 15.0


class _BackgroundPortal(Portal):
    """Starts the thread for its first job, and ends it after its last. An open block counts as a job."""

    def __init__(self) -> None:
        self._spawn = trio.lowlevel.spawn_system_task
        self.actor_host = ActorHost(portal=self)
        self._forget_run()

    def leave_parent(self) -> None:
        """Start afresh in a forked child, which has none of the parent's actors and needs other ids."""
        self._forget_run()
        self.actor_host.random.seed()
        self.actor_host.__post_init__()

    def _forget_run(self) -> None:
        self._lock = threading.Lock()
        self._unstarted = deque()
        self._jobs: set[Job] = set()
        self._started: Future[None] | None = None
        self._thread: threading.Thread | None = None

    @property
    def is_here(self) -> bool:
        return threading.current_thread() is self._thread

    def notify(self, function: Callable[[], object]) -> None:
        if self._thread is not None:
            super().notify(function)

    def start(self, job: Job) -> None:
        with self._lock:
            if job.done:
                return
            if (started := self._started) is None:
                started = Future()
                thread = threading.Thread(target=self._serve, args=[started], name="trio-actors", daemon=True)
                self._thread, self._started = thread, started
                try:
                    thread.start()
                except RuntimeError:  # no more threads can be had
                    self._thread = self._started = None
                    raise
            started.result()
            self._jobs.add(job)
        super().start(job)

    def end(self) -> None:
        """Cancel whatever was left open, so that it cleans up."""
        if self._thread is not None:
            self.notify(self._life.cancel)
            self._thread.join(_EXIT_SECONDS)

    async def _run(self, job: Job) -> None:
        try:
            await super()._run(job)
        finally:
            with self._lock:
                self._jobs.remove(job)
                if not self._jobs:
                    self._started = None
                    self._life.cancel()

    def _serve(self, started: Future[None]) -> None:
        async def live() -> None:
            set_default_host(self.actor_host)
            self.token = trio.lowlevel.current_trio_token()
            with trio.CancelScope() as self._life:
                started.set_result(None)
                await trio.sleep_forever()

        try:
            trio.run(live)
        except BaseException as error:
            if started.done():
                raise
            self._started = None
            started.set_exception(error)


_portal = _BackgroundPortal()
BACKGROUND_HOST = _portal.actor_host
atexit.register(_portal.end)
os.register_at_fork(after_in_child=_portal.leave_parent)
