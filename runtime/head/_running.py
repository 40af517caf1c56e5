"""The two ways in which a head's process runs: as the only head, or as one of several on Postgres."""

import gc
import hashlib
import secrets
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import replace
from typing import Protocol

import trio

import actors
from actors import wire
from actors.basics import dataclass
from runtime.base._home import Home
from runtime.base._settings import limits_of
from runtime.base._waiting import forward_changes, persistently
from runtime.daemon._process import explain_bind_failure
from runtime.head._tree import open_head
from runtime.head.autoscaler._autoscaler import AutoscalerSetup
from runtime.head.dashboard._server import open_dashboard
from runtime.head.leading._candidate import Candidate
from runtime.head.membership._membership import Membership, record_head_restart
from runtime.head.storage._connection import StoreSetup
from runtime.head.storage._key_store_keeper import StoreLauncher
from runtime.head.storage._key_store_launcher import open_store_launcher
from runtime.model._daemons import HeadSpec
from runtime.model._store_url import PostgresUrl
from runtime.services._membership import MembershipService
from runtime.store._head_schema import HEAD_STORE
from runtime.store._lease import HEAD_LEASE, HeadRecord
from runtime.store._opening import open_database
from runtime.store._pool import PostgresPool
from runtime.store._schema import KEY_STORE
from runtime.store._secrets import keyring_of
from runtime.store._sql import Format


@dataclass
class HeadProcess:
    """What lasts as long as the process does."""

    spec: HeadSpec
    token: str
    tls: wire.Tls | None
    reservation: socket.socket
    """Holds the head's port until its first endpoint opens."""
    dashboard: socket.socket
    scaling: AutoscalerSetup

    def __post_init__(self) -> None:
        self._port = self.reservation.getsockname()[1]
        plain = wire.format_url("ws", self.spec.host, self._port)
        self.url = plain if self.tls is None else self.tls.secure_url(plain)
        self._has_reported_restart = not self.spec.restarts

    @asynccontextmanager
    async def listen(self) -> AsyncIterator[wire.Endpoint]:
        self.reservation.close()
        host, is_open = self.spec.host, False
        with wire.use_actor_host(wire.ActorHost(limits=limits_of(self.spec.settings))):
            try:
                async with wire.open_endpoint(self.token, host=host, port=self._port, tls=self.tls) as opened:
                    is_open = True
                    yield opened
            except OSError as error:
                if is_open:
                    raise
                raise explain_bind_failure(host, self._port, "--port", error) from None

    def record_restart(self) -> None:
        if not self._has_reported_restart:
            self._has_reported_restart = True
            record_head_restart(self.url, self.spec.last_exit)

    async def report_restart(self, endpoint: wire.Endpoint, candidate: Candidate) -> None:
        """A standby has no events of its own, so it tells the leader."""
        await candidate.changes.wait_until(candidate.other_leader)
        if not self._has_reported_restart:
            self._has_reported_restart = True
            leader = MembershipService.at(endpoint, wire.Address(candidate.other_leader()))
            with suppress(actors.ActorError):
                await persistently(leader.report_head_restart, self.url, self.spec.last_exit)


class RunningHead(Protocol):
    def other_leader(self) -> str:
        """Return the URL of the head that leads, or nothing if that is this one."""

    async def stays_until_the_end(self) -> bool:
        """This machine is being stopped. Hand over if possible, and say whether this head still leads."""


@dataclass
class _OnlyHead:
    endpoint: wire.Endpoint

    def other_leader(self) -> str:
        return ""

    async def stays_until_the_end(self) -> bool:
        return not await Membership.at(self.endpoint, self.endpoint.address).is_superseded()


@asynccontextmanager
async def open_only_head(process: HeadProcess) -> AsyncIterator[RunningHead]:
    spec, home = process.spec, Home(process.spec.home)
    store = StoreSetup(home.store, keyring_of(home, process.token), syncs=not spec.temporary_home)
    async with (
        process.listen() as endpoint,
        _open_key_store(spec) as keys,
        open_head(endpoint, spec.settings, store, home.logs, process.scaling, keys),
        open_dashboard(endpoint, spec.settings, process.dashboard),
    ):
        process.record_restart()
        yield _OnlyHead(endpoint)


@asynccontextmanager
async def _open_key_store(spec: HeadSpec) -> AsyncIterator[StoreLauncher | PostgresUrl]:
    if spec.store is None:
        async with open_store_launcher(spec) as launcher:
            yield launcher
    else:
        await _prepare(spec.store, KEY_STORE)
        yield spec.store


async def _prepare(store: PostgresUrl, *formats: Format) -> None:
    for format in formats:
        (await trio.to_thread.run_sync(open_database, store, format, abandon_on_cancel=True)).close()


@asynccontextmanager
async def open_candidate(process: HeadProcess) -> AsyncIterator[RunningHead]:
    """The block starts once this head leads or stands by."""
    spec, store, home = process.spec, process.spec.store, Home(process.spec.home)
    assert store is not None
    setup = StoreSetup(store, keyring_of(home, process.token))

    @asynccontextmanager
    async def listen() -> AsyncIterator[wire.Endpoint]:
        gc.collect()  # The last term left cycles, and a standby allocates too little to collect them.
        async with (
            process.listen() as endpoint,
            open_dashboard(endpoint, spec.settings, process.dashboard, candidate.other_dashboards),
            actors.open_background() as nursery,
        ):
            nursery.start_soon(process.report_restart, endpoint, candidate)
            yield endpoint

    @asynccontextmanager
    async def lead(endpoint: wire.Endpoint, epoch: int) -> AsyncIterator[None]:
        async with open_head(endpoint, spec.settings, setup, home.logs, process.scaling, store, epoch):
            process.record_restart()
            yield

    async def invite_to(urls: list[str]) -> None:
        # A provider's own `open` may keep the invitation elsewhere.
        if (provider := process.scaling.provider) is not None and hasattr(provider, "invitation"):
            provider.invitation = replace(provider.invitation, head_url=",".join(urls))

    # A restarted head has made its tables already, and must come up even while Postgres is down.
    if not spec.restarts:
        from runtime.store._backup import bring_head_to_postgres  # Other heads need none of this.

        await _prepare(store, KEY_STORE, HEAD_STORE, HEAD_LEASE)
        await trio.to_thread.run_sync(bring_head_to_postgres, store, home, abandon_on_cancel=True)
    with closing(PostgresPool(store, HEAD_LEASE)) as pool:
        candidate = Candidate(_describe(process), pool.transact, spec.settings.leader_timeout)
        async with actors.open_background() as nursery:
            nursery.start_soon(forward_changes, candidate.changes, lambda: candidate.urls, invite_to)
            async with candidate.running(listen, lead):
                await candidate.changes.wait_until(lambda: candidate.is_settled or spec.restarts)
                yield candidate


def _describe(process: HeadProcess) -> HeadRecord:
    spec = process.spec
    seat = repr((socket.gethostname(), spec.home, process.url))
    scheme = "https" if process.tls else "http"
    return HeadRecord(
        id=secrets.token_hex(16),
        seat=hashlib.sha256(seat.encode()).hexdigest(),
        url=process.url,
        dashboard=wire.format_url(scheme, spec.host, process.dashboard.getsockname()[1]),
        fingerprint=wire.fingerprint_of(process.token).hex(),
        release=wire.RELEASE,
        protocol=wire.PROTOCOL_VERSION,
    )
