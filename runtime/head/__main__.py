"""The head's entry point: it opens its ports, its provider and its tree, and runs until told to stop."""

import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import field

import trio

import actors
from actors.basics import dataclass
from runtime.base._home import Home
from runtime.base._tls import load_tls, tls_from_environment
from runtime.base._waiting import first_of
from runtime.daemon._process import DaemonControl, bind_first_free, run_daemon
from runtime.head._running import HeadProcess, open_candidate, open_only_head
from runtime.head.autoscaler._autoscaler import AutoscalerSetup
from runtime.head.autoscaler._driver import terminate_all
from runtime.model._cluster_file import parse_scaling
from runtime.model._daemons import DRAIN_SECONDS, HURRY_SECONDS, STOP_SCALING, HeadSpec, Ready
from runtime.model._providers import Invitation, Provider

logger = logging.getLogger("runtime")


@dataclass
class _Stop:
    is_deliberate: trio.Event = field(default_factory=trio.Event)
    ends_cluster: bool = False
    """Whether the provider's nodes end with this head. Otherwise the next head adopts them."""


async def serve_head(spec: HeadSpec, daemon: DaemonControl) -> None:
    home = Home(spec.home)
    policy, provider = parse_scaling(spec.scaling)
    # A private cluster has no next head. Only its keyed state outlives it.
    has_standbys = spec.store is not None and not spec.temporary_home
    async with _watch_for_stop(_Stop(ends_cluster=spec.temporary_home)) as stop, AsyncExitStack() as stack:
        stack.enter_context(home.lock_head(has_sqlite=spec.store is None))
        stack.enter_context(home.register("head"))
        tls = tls_from_environment()
        scaling = AutoscalerSetup(policy, provider, trio.Event())
        process = HeadProcess(
            spec,
            home.ensure_token(),
            load_tls(tls),
            stack.enter_context(bind_first_free(spec.host, spec.ports, "--port")),
            stack.enter_context(bind_first_free(spec.host, spec.dashboard_ports, "--dashboard-port")),
            scaling,
        )
        if provider is not None:
            await stack.enter_async_context(
                _open_provider(provider, Invitation(process.url, process.token), stop)
            )
        head = await stack.enter_async_context((open_candidate if has_standbys else open_only_head)(process))
        if tls is not None:
            home.set_tls_files(tls)
        home.set_postgres(str(spec.store) if spec.store else None)
        home.set_head_url(process.url)
        daemon.report(Ready(process.url, process.dashboard.getsockname()[1], leader=head.other_leader()))
        await first_of(daemon.stop_requested.wait, stop.is_deliberate.wait)
        scaling.stopping.set()
        if stop.is_deliberate.is_set():
            # `runtime stop` stops the node first, and its actors need whichever head goes on.
            stop.ends_cluster = await head.stays_until_the_end()
            await daemon.stop_requested.wait()
            # Other heads may have come or gone while the node drained.
            stop.ends_cluster = await head.stays_until_the_end()
        if provider is not None and stop.ends_cluster:
            # The head stays up meanwhile, because the actors on draining nodes may still need it.
            with trio.move_on_after(DRAIN_SECONDS):
                await terminate_all(provider)


@asynccontextmanager
async def _watch_for_stop(stop: _Stop) -> AsyncIterator[_Stop]:
    async def watch() -> None:
        async for _ in signals:
            stop.is_deliberate.set()

    with trio.open_signal_receiver(STOP_SCALING) as signals:
        async with actors.open_background() as nursery:
            nursery.start_soon(watch)
            yield stop


@asynccontextmanager
async def _open_provider(provider: Provider, invitation: Invitation, stop: _Stop) -> AsyncIterator[None]:
    """Terminate the instances if the cluster is stopped, even by force. If the head fails, leave them."""
    async with provider.open(invitation):
        try:
            yield
        except Exception:
            stop.ends_cluster = False
            raise
        finally:
            if stop.ends_cluster:
                with trio.move_on_after(HURRY_SECONDS - 1, shield=True) as scope:
                    await terminate_all(provider)
                if scope.cancelled_caught:
                    logger.warning("instances may be left; the next head adopts them")


def main() -> None:
    run_daemon("head", HeadSpec, serve_head)


if __name__ == "__main__":
    main()
