"""The supervision tree of the key store's process, which a simulation also runs."""

import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace

import actors
from actors.wire import ActorHost, Address, Network, Tls, open_endpoint, use_actor_host
from runtime.base._settings import Settings, limits_of
from runtime.services._base import start_service
from runtime.store._actors import SqliteKeyStore, SqliteSetup


@asynccontextmanager
async def open_key_store(
    setup: SqliteSetup,
    settings: Settings,
    token: str,
    *,
    host: str = "127.0.0.1",
    tls: Tls | None = None,
    network: Network | None = None,
    threads: bool = True,
) -> AsyncIterator[Address]:
    # A state must still load after the cluster's limit has been lowered.
    limits = replace(limits_of(settings), max_message_size=sys.maxsize)
    with use_actor_host(ActorHost(limits=limits, threads=threads)):
        async with (
            open_endpoint(token, host=host, tls=tls, network=network) as endpoint,
            actors.open_supervisor() as supervisor,
        ):
            await start_service(supervisor, endpoint, SqliteKeyStore, setup, settings.max_message_size)
            yield endpoint.address
