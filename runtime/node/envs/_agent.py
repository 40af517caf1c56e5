"""The environment agent: in a process of its own on each node, it builds and evicts environments."""

import logging
import os
import sys
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import field
from itertools import islice
from pathlib import Path

import trio

import actors
from actors.basics import dataclass
from actors.wire import ChangeNotifier, current_actor_host, meters
from runtime.base._errors import EnvSetupFailed, InstallerKilled
from runtime.base._settings import Settings
from runtime.model._env_layout import NODE_PTH, is_whole, packages_of
from runtime.node.envs._cache import Cache
from runtime.node.envs._protocol import Built, Failed, Interrupted, Progress, Reply, Request, patience

logger = logging.getLogger("runtime.envs")

_BUILDS_AT_ONCE = 4
_LINES_KEPT = 2000
_QUIET_SECONDS = 15.0

_Outcome = Built | Failed | Interrupted


@dataclass
class _Build:
    id: str
    lines: deque[str] = field(default_factory=lambda: deque(maxlen=_LINES_KEPT))
    line_count: int = 0
    waiters: int = 0
    outcome: _Outcome | None = None
    scope: trio.CancelScope = field(default_factory=trio.CancelScope)
    changes: ChangeNotifier = field(default_factory=ChangeNotifier)

    def say(self, line: str) -> None:
        logger.info("%s: %s", self.id, line)
        self.lines.append(line)
        self.line_count += 1
        self.changes.notify()

    def progress_since(self, seen: int) -> Progress:
        skipped = max(0, len(self.lines) - (self.line_count - seen))
        return Progress(self.id, self.line_count, list(islice(self.lines, skipped, None)))


class EnvAgent(actors.Actor, concurrency=65536, grace=1):
    """Builds environments. All that it knows between builds is on disk, so a restart loses nothing."""

    def __init__(self, folder: Path, settings: Settings) -> None:
        logger.info("process started (pid %d)", os.getpid())
        self._settings = settings
        self._cache = Cache(folder, settings.env_cache_size)
        self._builds: dict[str, _Build] = {}
        self._build_slots = trio.CapacityLimiter(_BUILDS_AT_ONCE)
        self._eviction_wanted = trio.Event()

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        async with actors.open_background() as self._nursery:
            self._nursery.start_soon(self._keep_evicting)
            logger.info("ready to serve")
            yield

    @actors.stream
    async def get_or_create(self, request: Request) -> AsyncIterator[Reply]:
        """Yield `Progress` replies, and then one outcome. The caller should have pinned the key."""
        if is_whole(folder := self._cache.folder / request.key):
            meters.count("env_requests", "hit")
            yield _describe(folder)
            return
        meters.count("env_requests", "miss")
        build = self._builds.get(request.key)
        if build is None or build.scope.cancel_called:
            build_id = f"{request.key[:8]}-{current_actor_host().new_id()[:6]}"
            build = self._builds[request.key] = _Build(build_id)
            self._nursery.start_soon(self._run_build, request, build)
        build.waiters += 1
        build.scope.deadline = float("inf")
        try:
            seen = 0
            while True:
                outcome, progress = build.outcome, build.progress_since(seen)
                seen = progress.line_count
                yield progress
                if outcome is not None:
                    yield outcome
                    return
                with trio.move_on_after(patience(self._settings) / 4):
                    await build.changes.wait_until(lambda: build.outcome or build.line_count > seen)  # noqa: B023
        finally:
            build.waiters -= 1
            if not build.waiters:
                # Keep building for a while, because the client that left may be about to retry.
                build.scope.relative_deadline = self._settings.env_retry_timeout

    async def evict(self) -> None:
        """Begin to bring the cache back within its size."""
        self._eviction_wanted.set()

    async def _install(self, request: Request, draft: Path, say: Callable[[str], None]) -> Path:
        from runtime.node.envs._venv import build_venv

        return await build_venv(request, draft, say)

    async def _run_build(self, request: Request, build: _Build) -> None:
        # The draft is deleted only after the waiters have their answer, because that is slow.
        async with AsyncExitStack() as cleanup:
            build.outcome = await self._build_in_time(request, build, cleanup)
            build.changes.notify()
        self._eviction_wanted.set()

    async def _build_in_time(self, request: Request, build: _Build, cleanup: AsyncExitStack) -> _Outcome:
        began, limit = trio.current_time(), self._settings.env_build_timeout
        outcome: _Outcome = Failed(f"it was not built within {limit:g} s (env_build_timeout)")
        with build.scope, trio.move_on_after(limit):
            async with actors.open_background() as nursery:
                nursery.start_soon(self._announce_slow_build, build, began)
                outcome = await self._try_building(request, build, cleanup)
        if build.scope.cancelled_caught:
            outcome = Interrupted("nobody was waiting for the build")
        if self._builds.get(request.key) is build:
            del self._builds[request.key]
        seconds = trio.current_time() - began
        meters.timing("env_builds").add(seconds, "ok" if isinstance(outcome, Built) else "error")
        if isinstance(outcome, Built):
            build.say(f"The environment is ready, after {seconds:.1f} s")
        else:
            logger.warning("%s: %s", build.id, outcome.reason.partition("\n")[0])
        return outcome

    async def _try_building(self, request: Request, build: _Build, cleanup: AsyncExitStack) -> _Outcome:
        folder = self._cache.folder / request.key
        build.say(f"Building the environment {request.key[:8]}")
        try:
            async with self._build_slots, AsyncExitStack() as on_failure:
                draft = await on_failure.enter_async_context(self._cache.open_draft(request.key))
                if not is_whole(folder):  # Another node on this machine may have just built it.
                    _publish(await self._install(request, draft, build.say), folder, draft)
                cleanup.push_async_exit(on_failure.pop_all())
        except InstallerKilled as error:
            return Interrupted(str(error))
        except EnvSetupFailed as error:
            return Failed(str(error))
        except OSError as error:
            return Failed(f"cannot build in {self._cache.folder}: {error}")
        except Exception as error:
            # Do not crash: that would end the other builds, and the client would retry until its limit.
            logger.exception("%s failed unexpectedly", build.id)
            return Failed(f"the environment agent raised {type(error).__name__}; see `runtime logs EnvAgent`")
        return _describe(folder)

    async def _announce_slow_build(self, build: _Build, began: float) -> None:
        while True:
            seen = build.line_count
            with trio.move_on_after(_QUIET_SECONDS):
                await build.changes.wait_until(lambda: build.line_count > seen)  # noqa: B023
            if build.line_count == seen:
                build.say(f"Still building, after {trio.current_time() - began:.0f} s")

    async def _keep_evicting(self) -> None:
        while True:
            for key in await self._cache.tidy():
                meters.count("env_evictions")
                logger.info("evicted %s", key[:8])
            await self._eviction_wanted.wait()
            self._eviction_wanted = trio.Event()


def _describe(venv: Path) -> Built:
    """Describe a built environment. Its packages cannot replace modules that the fork server imported.

    This process was forked from that server, so `sys.modules` includes all of those.
    """
    imported = {*sys.modules, "sitecustomize", "usercustomize"}
    names = {each.name for each in packages_of(venv).glob("*")} - {NODE_PTH}
    needs_own_start = any(name.endswith(".pth") or name.partition(".")[0] in imported for name in names)
    return Built(str(venv), needs_own_start)


def _publish(venv: Path, folder: Path, draft: Path) -> None:
    if not is_whole(venv):
        raise EnvSetupFailed(f"{venv} was deleted while it was being built")
    if folder.exists():
        folder.rename(draft / "damaged")
    venv.rename(folder)
