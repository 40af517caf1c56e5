"""A node's copies of the head's bundles: code, working directories, modules and wheels."""

from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager
from dataclasses import field

import trio

from actors.basics import dataclass
from actors.wire import current_actor_host
from runtime.base._errors import EnvSetupFailed
from runtime.base._platform import return_free_memory
from runtime.base._waiting import persistently
from runtime.model._bundle import unpack
from runtime.node.envs._cache import Cache, off_loop
from runtime.services._store import StoreService


@dataclass
class _Use:
    users: int = 0
    pin: ExitStack = field(default_factory=ExitStack)
    fetching: trio.Lock = field(default_factory=trio.Lock)


class Bundles:
    def __init__(self, store: StoreService, cache: Cache, nursery: trio.Nursery) -> None:
        self._store = store
        self._cache = cache
        self._nursery = nursery
        self._holder = current_actor_host().new_id()
        self._uses: dict[str, _Use] = {}

    def folder(self, digest: str | None) -> str | None:
        return digest and str(self._cache.folder / digest)

    @asynccontextmanager
    async def hold(self, digests: Sequence[str]) -> AsyncIterator[None]:
        """Fetch and unpack each bundle into its `folder`, and keep it there until the block ends."""
        with ExitStack() as stack:
            for digest in digests:
                use = self._uses.setdefault(digest, _Use())
                use.users += 1
                stack.callback(self._release, digest)
                try:
                    if use.users == 1:
                        use.pin.enter_context(self._cache.pinned(digest, self._holder))
                    if not (self._cache.folder / digest).is_dir():
                        async with use.fetching:
                            await self._fetch(digest)
                except OSError as error:
                    problem = f"its files cannot be unpacked in {self._cache.folder}: {error}"
                    raise EnvSetupFailed(problem) from None
            yield

    def _release(self, digest: str) -> None:
        self._uses[digest].users -= 1
        if not self._uses[digest].users:
            self._uses.pop(digest).pin.close()

    async def _fetch(self, digest: str) -> None:
        folder = self._cache.folder / digest
        if folder.is_dir():
            return
        bundle = await persistently(self._store.read_code, digest)
        if bundle is None:
            raise EnvSetupFailed("the head no longer has its files; start it again")
        async with self._cache.open_draft(f"{digest}-{self._holder}") as draft:
            try:
                (await off_loop(unpack, bundle, draft)).rename(folder)
            except OSError:
                if not folder.is_dir():  # If it exists, another node on this machine unpacked it first.
                    raise
        del bundle
        return_free_memory()
        self._nursery.start_soon(self._cache.tidy)
