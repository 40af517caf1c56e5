"""The head's entry point: it opens its ports, its provider and its tree, and runs until told to stop."""

import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

import trio

import actors
from actors.wire import ActorHost, Endpoint, Tls, open_endpoint, use_actor_host
from runtime.base._home import Home
from runtime.base._settings import limits_of
from runtime.base._tls import load_tls, tls_from_environment
from runtime.daemon._process import DaemonControl, bind_first_free, explain_bind_failure, run_daemon
from runtime.head._tree import open_head
from runtime.head.autoscaler._autoscaler import AutoscalerSetup
from runtime.head.autoscaler._driver import terminate_all
from runtime.head.dashboard._server import open_dashboard
from runtime.head.storage._connection import StoreSetup
from runtime.head.storage._events import record_event
from runtime.head.storage._key_store_keeper import StoreLauncher
from runtime.head.storage._key_store_launcher import open_store_launcher
from runtime.model._cluster_file import parse_scaling
from runtime.model._daemons import DRAIN_SECONDS, HURRY_SECONDS, STOP_SCALING, HeadSpec, Ready
from runtime.model._providers import Invitation, Provider
from runtime.model._store_url import PostgresUrl
from runtime.store._opening import open_database
from runtime.store._schema import KEY_STORE
from runtime.store._secrets import keyring_of

logger = logging.getLogger("runtime")


async def serve_head(spec: HeadSpec, daemon: DaemonControl) -> None:
    home = Home(spec.home)
    policy, provider = parse_scaling(spec.scaling)
    async with _watch_for_stop() as stopping, AsyncExitStack() as stack:
        stack.enter_context(home.lock_head(has_sqlite=spec.store is None))
        stack.enter_context(home.register("head"))
        stack.enter_context(use_actor_host(ActorHost(limits=limits_of(spec.settings))))
        token = home.ensure_token()
        tls = tls_from_environment()
        endpoint = await _listen(stack, spec, token, load_tls(tls))
        url = endpoint.address.url
        listening = stack.enter_context(bind_first_free(spec.host, spec.dashboard_ports, "--dashboard-port"))
        keys = await stack.enter_async_context(_open_key_store(spec))
        if provider is not None:
            await stack.enter_async_context(_open_provider(provider, Invitation(url, token)))
        scaling = AutoscalerSetup(policy, provider, stopping)
        # A private cluster has no next head, so only its keyed state is in Postgres.
        place = home.store if spec.store is None or spec.temporary_home else spec.store
        store = StoreSetup(place, keyring_of(home, token), syncs=not spec.temporary_home)
        await stack.enter_async_context(open_head(endpoint, spec.settings, store, home.logs, scaling, keys))
        await stack.enter_async_context(open_dashboard(endpoint, spec.settings, listening))
        if tls is not None:
            home.set_tls_files(tls)
        home.set_postgres(str(spec.store) if spec.store else None)
        home.set_head_url(url)
        if spec.restarts:
            text = f"the head at {url} died ({spec.last_exit}), and has been restarted"
            record_event("head", "head", text, level="warning")
        daemon.report(Ready(url, listening.getsockname()[1]))
        await daemon.stop_requested.wait()
        stopping.set()
        if provider is not None:
            # The head stays up meanwhile, because the actors on draining nodes may still need it.
            with trio.move_on_after(DRAIN_SECONDS):
                await terminate_all(provider)


@asynccontextmanager
async def _open_key_store(spec: HeadSpec) -> AsyncIterator[StoreLauncher | PostgresUrl]:
    if spec.store is None:
        async with open_store_launcher(spec) as launcher:
            yield launcher
    else:
        (await trio.to_thread.run_sync(open_database, spec.store, KEY_STORE, abandon_on_cancel=True)).close()
        yield spec.store


async def _listen(stack: AsyncExitStack, spec: HeadSpec, token: str, tls: Tls | None) -> Endpoint:
    for port in spec.ports:
        try:
            return await stack.enter_async_context(open_endpoint(token, host=spec.host, port=port, tls=tls))
        except OSError as error:
            failure = explain_bind_failure(spec.host, port, "--port", error)
    raise failure


@asynccontextmanager
async def _watch_for_stop() -> AsyncIterator[trio.Event]:
    stopping = trio.Event()

    async def watch() -> None:
        async for _ in signals:
            stopping.set()

    with trio.open_signal_receiver(STOP_SCALING) as signals:
        async with actors.open_background() as nursery:
            nursery.start_soon(watch)
            yield stopping


@asynccontextmanager
async def _open_provider(provider: Provider, invitation: Invitation) -> AsyncIterator[None]:
    """Terminate the instances when the head is stopped, even by force. If it fails, leave them running."""
    async with provider.open(invitation):
        failed = False
        try:
            yield
        except Exception:
            failed = True
            raise
        finally:
            if not failed:
                with trio.move_on_after(HURRY_SECONDS - 1, shield=True) as scope:
                    await terminate_all(provider)
                if scope.cancelled_caught:
                    logger.warning("instances may be left; the next head adopts them")


def main() -> None:
    run_daemon("head", HeadSpec, serve_head)


if __name__ == "__main__":
    main()
