"""The shared values that one process holds, and how it gets and releases them.

A value is a file in memory that has no name, so the kernel frees it when the last process that has it open
or mapped lets go or dies. A worker always gets a value from its node agent. The agent gets it from the
sender's node or from the owner, and keeps it until the owner's block has ended and its own workers are done
with it. A process opens the file of another on its machine. Otherwise it copies the data over their link.
"""

import os
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from dataclasses import field, replace

import trio

import actors
from actors import wire
from actors.basics import dataclass
from actors.wire import tick
from runtime.base import _platform
from runtime.base._errors import SharedValueUnavailable
from runtime.base._settings import Settings
from runtime.client.sharing._files import MemoryFiles, NewFile, open_file
from runtime.services._base import open_unlimited_supervisor, start_service
from runtime.services._sharing import SharingService, Ticket

_TICKET = wire.ValueCodec(Ticket, "ticket")
_CHUNK_BYTES = 4 * 1024**2
_PARALLEL_READS = 3
_SHORTEST_SWEEP_SECONDS, _LONGEST_SWEEP_SECONDS = 0.02, 0.25
_SWEEPS_PER_AGE = 8
"""A young value is looked at more often, so that a loop which shares one after another holds few at once."""
_TRANSIT_SECONDS = 3.0
"""How long a process keeps a value after sending its name, since nobody waits for a result or a tell."""

_RELEASED = "it has been released"
_LOST = (
    "it is lost: its `share` block has ended or its owner has died, and the process that sent it no longer "
    "has it ({}). Keep the block open while the value is needed, or send the value without sharing it"
)


@dataclass(eq=False)
class _Copy:
    ticket: Ticket
    segment: wire.Segment | None = None
    failure: str = _RELEASED
    """Why there is no segment."""
    holds: int = 0
    keep_until: float = 0.0
    settled: trio.Event = field(default_factory=trio.Event)
    """Set once there is a segment or a failure."""
    gauge: object = None


class Holder:
    def __init__(self, endpoint: wire.Endpoint, settings: Settings, node: wire.Address | None) -> None:
        """`node` is the agent of this process's node, which may be the process itself. A client has none."""
        self._endpoint = endpoint
        self._settings = settings
        self._is_agent = node == endpoint.address
        self._agent = None if self._is_agent else node
        self._copies: dict[bytes, _Copy] = {}
        self._blocks: dict[bytes, trio.Event] = {}
        self._unwritten = 0
        """The bytes that have been found room for, but that do not show as used memory yet."""
        self._files = MemoryFiles()
        self._latest_add = 0.0
        self._nursery: trio.Nursery | None = None
        self._changes = wire.ChangeNotifier()
        self._sweeps = wire.ChangeNotifier()

    @property
    def held_bytes(self) -> int:
        return sum(copy.ticket.size for copy in self._copies.values())

    async def serve(self) -> None:
        """Run this holder in a client or a worker. A node agent starts `Sharing` in its own tree instead."""
        async with open_unlimited_supervisor() as supervisor:
            await start_service(supervisor, self._endpoint, Sharing, self)
            await trio.sleep_forever()

    @asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        try:
            async with actors.open_background() as self._nursery:
                self._nursery.start_soon(self._release_unused)
                self._changes.notify()
                yield
        finally:
            self._nursery = None
            self._files.close_spares()
            wire.forget_unused_values()

    @asynccontextmanager
    async def share(self, snapshot: wire.EncodedValue, *, may_forward: bool) -> AsyncIterator[wire.Segment]:
        """Write a new value, and let the nodes that fetch it keep it until the block ends."""
        await self._wait_until_open()
        here, id = self._endpoint.address, bytes.fromhex(self._endpoint.actor_host.new_id())
        ticket = Ticket(id, snapshot.size, here, here, may_forward)
        self._blocks[id] = ended = trio.Event()
        self._add(ticket, self._write, [snapshot])
        del snapshot  # It keeps the original value's buffers alive.
        try:
            async with self.hold(ticket) as segment:
                try:
                    yield segment
                finally:
                    segment.contexts = ()
        finally:
            del self._blocks[id]
            ended.set()

    async def fetch(self, tickets: list[bytes]) -> None:
        """Get these values. They stay until the caller's next checkpoint, and then while they are in use."""
        await self._wait_until_open()
        wanted: list[Ticket] = [_TICKET.decode(each) for each in tickets]
        async with AsyncExitStack() as stack:
            for ticket in wanted:
                wire.local_segments.setdefault(ticket.id, await stack.enter_async_context(self.hold(ticket)))

    @asynccontextmanager
    async def hold(self, ticket: Ticket, *, fetch: bool = True) -> AsyncIterator[wire.Segment]:
        copy = self._copies.get(ticket.id) or (self._add(ticket, self._fetch) if fetch else None)
        if copy is None:
            raise SharedValueUnavailable(ticket.id.hex(), _RELEASED)
        copy.holds += 1
        try:
            if fetch:
                await copy.settled.wait()
            if copy.segment is None or copy.segment.is_closed:
                raise SharedValueUnavailable(ticket.id.hex(), copy.failure)
            yield copy.segment
        finally:
            copy.holds -= 1
            if self._is_agent and not copy.holds:
                self._sweeps.notify()

    def read(self, id: bytes, start: int, length: int) -> bytes:
        segment = copy.segment if (copy := self._copies.get(id)) else None
        if segment is None:
            raise SharedValueUnavailable(id.hex(), _RELEASED)
        return os.pread(segment.fd, max(0, min(length, _CHUNK_BYTES, segment.size - start)), start)

    async def wait_for_end(self, id: bytes) -> None:
        if id in self._blocks:
            await self._blocks[id].wait()

    async def _wait_until_open(self) -> None:
        if self._endpoint.closed:
            raise actors.ActorUnreachable("the cluster", False, wire.ENDPOINT_CLOSED)
        await self._changes.wait_until(lambda: self._nursery)

    def _add(self, ticket: Ticket, obtain: Callable[..., Awaitable[None]], *args: object) -> _Copy:
        assert self._nursery is not None
        self._copies[ticket.id] = copy = _Copy(ticket)
        self._latest_add = trio.current_time()
        if self._agent is None:  # A worker's copy is its agent's file.
            owner, place = ticket.owner, self._endpoint.address.node if self._is_agent else None
            labels = ticket.id.hex(), str(owner.id), owner.node or "", place or ""
            copy.gauge = wire.meters.gauge(lambda: ticket.size, "shared", *labels)
        self._nursery.start_soon(self._keep, copy, obtain, args)
        self._changes.notify()
        return copy

    async def _keep(
        self, copy: _Copy, obtain: Callable[..., Awaitable[None]], args: tuple[object, ...]
    ) -> None:
        """Live one copy's life. It has a task of its own, so that a cancelled caller does not fail others."""
        id = copy.ticket.id
        try:
            async with AsyncExitStack() as until_released:
                await obtain(copy, until_released, *args)
                copy.settled.set()
                if self._is_agent:
                    # If the owner has died, its block has ended too.
                    with suppress(actors.ActorError):
                        await SharingService.at(self._endpoint, copy.ticket.owner).wait_for_end(id)
                await self._sweeps.wait_until(lambda: self._is_unused(copy))
                self._remove(copy)
        except SharedValueUnavailable as error:
            copy.failure = error.reason
        except OSError as error:
            copy.failure = self._no_room(copy.ticket, error.strerror or str(error)).reason
        finally:
            self._remove(copy)
            self._changes.notify()

    def _is_unused(self, copy: _Copy) -> bool:
        segment, now = copy.segment, trio.current_time()
        assert segment is not None
        if segment.was_named and copy.ticket.may_forward:
            segment.was_named, copy.keep_until = False, now + _TRANSIT_SECONDS
        # A worker may be between two tasks that use the value, so it waits for one quiet sweep.
        was_mapped, segment.was_mapped = segment.was_mapped and self._agent is not None, False
        return not was_mapped and not copy.holds and not segment.is_in_use and now >= copy.keep_until

    def _remove(self, copy: _Copy) -> None:
        id = copy.ticket.id
        if self._copies.get(id) is copy:
            del self._copies[id]
        copy.gauge = None
        if copy.segment is not None:
            copy.segment.close()
            if wire.local_segments.get(id) is copy.segment:
                del wire.local_segments[id]
        copy.settled.set()

    async def _release_unused(self) -> None:
        # This polls, because nothing tells us when a program drops a list or a dict.
        while True:
            await self._changes.wait_until(lambda: self._copies or self._files.spares)
            seconds = (trio.current_time() - self._latest_add) / _SWEEPS_PER_AGE
            await tick(min(max(seconds, _SHORTEST_SWEEP_SECONDS), _LONGEST_SWEEP_SECONDS))
            wire.forget_unused_values()
            self._files.close_spares(only_expired=True)
            self._sweeps.notify()

    async def _write(
        self, copy: _Copy, until_released: AsyncExitStack, snapshots: list[wire.EncodedValue]
    ) -> None:
        pieces = snapshots.pop().pieces

        def write_pieces() -> None:
            file.prepare()
            end = 0
            for start, data in pieces:
                file.write(end, bytes(start - end))  # A file that is reused has an earlier value there.
                file.write(start, data)
                end = start + len(data)

        with self._new_file(copy.ticket, until_released) as file:
            if self._endpoint.actor_host.threads:
                await trio.to_thread.run_sync(write_pieces)
            else:
                write_pieces()
        self._adopt(copy, file.fd)
        if self._agent is not None:
            # The agent then serves the value even while this worker is busy, and counts its memory.
            with _reporting_loss(copy.ticket):
                await self._hold_at(self._agent, copy.ticket, until_released)

    async def _fetch(self, copy: _Copy, until_released: AsyncExitStack) -> None:
        ticket = copy.ticket
        limit = self._settings.worker_memory_limit
        if self._is_agent and limit and self.held_bytes > limit:
            raise self._no_room(ticket, "its shared values would pass worker_memory_limit")
        if self._agent is not None:
            with _reporting_loss(ticket):
                return self._adopt(copy, await self._get(self._agent, ticket, until_released, until_released))
        reason = "this process was its last holder"
        for source in dict.fromkeys([ticket.holder, ticket.owner]):
            if source != self._endpoint.address:
                try:
                    async with AsyncExitStack() as until_copied:
                        fd = await self._get(source, ticket, until_copied, until_released)
                    return self._adopt(copy, fd)
                except _NoRoom:
                    raise
                except actors.ActorError as error:
                    reason = _summary(error)
        raise SharedValueUnavailable(ticket.id.hex(), _LOST.format(reason))

    async def _hold_at(self, source: wire.Address, ticket: Ticket, stack: AsyncExitStack) -> tuple[int, int]:
        service = SharingService.at(self._endpoint, source)
        with wire.unwrap_actor_errors():
            stream = service.hold(ticket, source == self._agent)
            async for pid, fd in await stack.enter_async_context(stream):
                return pid, fd
        raise SharedValueUnavailable(ticket.id.hex(), _RELEASED)

    async def _get(
        self, source: wire.Address, ticket: Ticket, holding: AsyncExitStack, until_released: AsyncExitStack
    ) -> int:
        """Return the descriptor of a file that has the value."""
        pid, their_fd = await self._hold_at(source, ticket, holding)
        is_local = wire.parse_url(source.url)[0] == wire.parse_url(self._endpoint.address.url)[0]
        may_open = is_local and self._settings.shared_memory
        if may_open and (fd := open_file(pid, their_fd, ticket)) is not None:
            until_released.callback(os.close, fd)
            return fd
        service = SharingService.at(self._endpoint, source)
        step = min(_CHUNK_BYTES, self._settings.max_message_size // 2)
        starts = iter(range(0, ticket.size, step))
        errors: list[Exception] = []

        async def copy_chunks() -> None:
            try:
                for start in starts:
                    file.write(start, await service.read(ticket.id, start, step))
            except (actors.ActorError, OSError) as error:
                errors.append(error)
                nursery.cancel_scope.cancel()

        with self._new_file(ticket, until_released) as file:
            if self._endpoint.actor_host.threads and wire.suits_huge_pages(ticket.size):
                await trio.to_thread.run_sync(file.prepare)
            async with wire.open_nursery() as nursery:
                for _ in range(_PARALLEL_READS):
                    nursery.start_soon(copy_chunks)
            if errors:
                raise errors[0]
        return file.fd

    @contextmanager
    def _new_file(self, ticket: Ticket, until_released: AsyncExitStack) -> Iterator[NewFile]:
        if (spare := self._files.take_spare(ticket)) is None:
            threshold = self._settings.memory_threshold
            for used, size in _platform.memory_levels():
                if ticket.size > (free := int(size * threshold) - used - self._unwritten):
                    raise self._no_room(ticket, f"only {max(free, 0) / 1024**2:,.0f} MiB are free")
        self._unwritten += ticket.size
        try:
            with self._files.filling(ticket, spare, until_released) as file:
                yield file
        finally:
            self._unwritten -= ticket.size

    def _adopt(self, copy: _Copy, fd: int) -> None:
        endpoint, ticket = self._endpoint, copy.ticket
        onward = _TICKET.encode(replace(ticket, holder=self._agent or endpoint.address))
        contexts = (endpoint, endpoint.actor_host) if ticket.may_forward else ()
        copy.segment = wire.Segment(ticket.id, fd, ticket.size, onward, contexts)
        if not self._is_agent:
            wire.local_segments.setdefault(ticket.id, copy.segment)

    def _no_room(self, ticket: Ticket, why: str) -> "_NoRoom":
        node = self._endpoint.address.node
        return _NoRoom(
            ticket.id.hex(),
            f"{f'node {node}' if node else 'this machine'} has too little memory for its "
            f"{ticket.size / 1024**2:,.0f} MiB ({why}). Share less at a time, or use a larger machine",
        )


class _NoRoom(SharedValueUnavailable):
    """This process has no room for the value, so there is no point in asking another holder."""


class Sharing(SharingService, concurrency=1_000_000, grace=0):
    """Runs a `Holder`, and offers its values to other processes."""

    def __init__(self, holder: Holder) -> None:
        self._holder = holder

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        async with self._holder.open():
            yield

    @actors.stream
    async def hold(self, ticket: Ticket, fetch: bool) -> AsyncIterator[tuple[int, int]]:
        async with self._holder.hold(ticket, fetch=fetch) as segment:
            yield os.getpid(), segment.fd
            await trio.sleep_forever()

    async def read(self, id: bytes, start: int, length: int) -> bytes:
        return self._holder.read(id, start, length)

    async def wait_for_end(self, id: bytes) -> None:
        await self._holder.wait_for_end(id)


@contextmanager
def _reporting_loss(ticket: Ticket) -> Iterator[None]:
    try:
        yield
    except SharedValueUnavailable:
        raise
    except actors.ActorError as error:
        raise SharedValueUnavailable(ticket.id.hex(), f"its node did not provide it: {error}") from error


def _summary(error: actors.ActorError) -> str:
    if isinstance(error, actors.ActorDied):
        return f"{error.actor} is dead: {error.cause}"
    if isinstance(error, actors.ActorUnreachable):
        return f"{error.actor} is unreachable: {error.reason}"
    return _RELEASED if isinstance(error, SharedValueUnavailable) else str(error)
