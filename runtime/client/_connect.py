"""Getting a `Cluster` by connecting to a running one."""

import logging
import os
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress

import trio

import actors
from actors import wire
from actors.wire import Address, Network, Tls
from runtime.base._addresses import host_facing
from runtime.base._errors import HeadDown, NoCluster, NoLeadingHead
from runtime.base._home import Home
from runtime.base._platform import raise_descriptor_limit
from runtime.base._public import public
from runtime.base._settings import limits_of
from runtime.base._tls import (
    TlsFiles,
    choose_tls,
    exposure_warning,
    for_client,
    load_tls,
    tls_from_environment,
)
from runtime.base._waiting import persistently
from runtime.client._cluster import Cluster
from runtime.client._console import Console
from runtime.client.code._guard import check_not_loading_script
from runtime.client.session._session import (
    ClusterSession,
    open_session,
    reach_head,
    simulated_session,
    worker_session,
)
from runtime.model._jobs import ATTEMPT_VARIABLE
from runtime.services._base import start_service
from runtime.services._cluster_info import ClusterInfoService


@public
@wire.from_any_loop
@asynccontextmanager
async def connect(
    address: str | None = None, *, token: str | None = None, tls: TlsFiles | None = None
) -> AsyncIterator[Cluster]:
    """Connect to a running cluster for the length of an `async with` block.

    `address` is a head's URL, or several with commas. It defaults to RUNTIME_ADDRESS, and then to the cluster
    that was started from RUNTIME_HOME. `token` and `tls` default to RUNTIME_TOKEN and RUNTIME_TLS_CA, and
    then to those in RUNTIME_HOME. Raises `NoCluster` if no head answers, and `actors.Unauthorized` if the
    token is wrong or missing. Actors that are spawned in the block end with it, unless they are detached.

        async with runtime.connect() as cluster:
            counter = await cluster.spawn(Counter)
    """
    check_not_loading_script()
    if (session := simulated_session()) is not None and address in (None, session.head.url):
        endpoint = session.endpoint
        async with open_client(
            session.head, token or endpoint.token, "simulated", endpoint.network
        ) as cluster:
            yield cluster
        return
    head, heads = _find_heads(address)
    loaded = load_tls(
        for_client(choose_tls(head.url, tls or tls_from_environment(), Home.default().tls_files))
    )
    try:
        host = await host_facing(head.url)
    except OSError as error:
        raise NoCluster(head.url, False, str(error)) from None
    async with AsyncExitStack() as stack:
        try:
            opening = open_client(head, find_token(token), host, tls=loaded, heads=heads)
            cluster = await stack.enter_async_context(opening)
        except NoCluster as error:
            if _has_local_nodes(head.url) and not isinstance(error, NoLeadingHead):
                raise HeadDown(head.url, False, error.reason) from None
            raise
        # In a worker or a job, the node has already given this warning.
        is_outside = worker_session() is None and ATTEMPT_VARIABLE not in os.environ
        if is_outside and (warning := exposure_warning(host, secure=loaded is not None)):
            logging.getLogger("runtime").warning("this client is %s", warning)
        yield cluster


@asynccontextmanager
async def open_client(
    head: Address,
    token: str | None,
    host: str,
    network: Network | None = None,
    tls: Tls | None = None,
    heads: wire.GroupView | None = None,
) -> AsyncIterator[Cluster]:
    raise_descriptor_limit()  # A client has a connection to each worker that it calls.
    attempt = os.environ.get(ATTEMPT_VARIABLE)
    id = f"{attempt}-{wire.current_actor_host().new_id()}" if attempt else None
    # Dial even without a token, so that "no cluster" can be told apart from "no token".
    async with wire.open_endpoint(
        token or "none", host=host, network=network, id=id, witness=head, tls=tls
    ) as endpoint:
        endpoint.leaders.adopt(heads)
        try:
            await reach_head(endpoint, head)
        except actors.Unauthorized as error:
            if token is None and not isinstance(error, wire.WrongRelease):
                raise missing_token(head.url) from None
            raise
        introduction = await ClusterInfoService.at(endpoint, head).introduce(endpoint.address)
        settings = introduction.settings
        endpoint.limits = limits_of(settings)
        # Spans go to the script's own provider. A script without OpenTelemetry has none, so skip the import.
        if settings.tracing and "opentelemetry.trace" in sys.modules:
            from runtime.client.observe._spans import record_spans

            record_spans()
        async with (
            wire.open_shielded_nursery() as nursery,
            open_session(endpoint, head, settings, introduction.http_url, endpoint.address) as session,
        ):
            session.grpc_address = introduction.grpc_address
            nursery.start_soon(_show_output, session)
            nursery.start_soon(_follow_ingress, session, introduction.node)
            async with _owning_actors(session):
                yield Cluster(session)


def find_token(token: str | None = None) -> str | None:
    inherited = session.endpoint.token if (session := worker_session()) else None
    return token or inherited or os.environ.get("RUNTIME_TOKEN", "").strip() or Home.default().read_token()


def missing_token(url: str) -> actors.Unauthorized:
    return actors.Unauthorized(
        f"{url} needs a token; set RUNTIME_TOKEN to what `runtime token` prints on its head"
    )


def _find_heads(address: str | None) -> tuple[Address, wire.GroupView | None]:
    """Return the address to ask, and what this process or this machine knows of its standby heads."""
    if not address and (session := worker_session()):
        return Address(session.head.url), session.endpoint.leaders.view()
    if named := address or os.environ.get("RUNTIME_ADDRESS"):
        wire.split_urls(named)
        return Address(named), None
    home = Home.default()
    url, known = home.head_url(), home.heads()
    if url is None and not known.urls:
        raise NoCluster(str(home.path), False, "none was started from this RUNTIME_HOME")
    url = url or known.urls[0]  # Only nodes have run here.
    known = known.beside(wire.split_urls(url))
    return Address(url), wire.GroupView(known.cluster, tuple(known.urls))


def _has_local_nodes(head_url: str) -> bool:
    """Whether nodes of this head run here. If this home never had a head, its nodes may belong to any."""
    home = Home.default()
    return any(each.role == "node" for each in home.running()) and home.head_url() in (
        *head_url.split(","),
        None,
    )


async def _follow_ingress(session: ClusterSession, node: str | None) -> None:
    # If the head restarts with another token, leave it to the program's own calls to report that.
    with suppress(actors.ActorError):
        while True:
            latest = await persistently(session.cluster_info.reintroduce, node)
            node, session.http_url, session.grpc_address = latest.node, latest.http_url, latest.grpc_address


async def _show_output(session: ClusterSession) -> None:
    async with actors.open_supervisor() as supervisor:
        await start_service(supervisor, session.endpoint, Console)
        await trio.sleep_forever()


@asynccontextmanager
async def _owning_actors(session: ClusterSession) -> AsyncIterator[None]:
    try:
        try:
            yield
        except Exception:
            # Shielded, because a cancellation here would replace the error.
            with trio.move_on_after(session.settings.head_timeout, shield=True):
                await session.stop_owned_actors()
            raise
        await session.stop_owned_actors()
    finally:
        if session.owns_actors:
            await session.finish_even_if_cancelled(session.directory.release, session.owner, False)
