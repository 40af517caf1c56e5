"""`runtime status`."""

import dataclasses
import json
import sys
from collections.abc import Iterator
from dataclasses import astuple

import click
import trio

from runtime.base._resources import Resources, show_amount
from runtime.base._text import first_line
from runtime.base._waiting import first_of
from runtime.cli._connecting import with_session
from runtime.cli._options import json_option
from runtime.cli._output import examples, say, say_json, table
from runtime.cli._signals import wait_for_signal
from runtime.client.session._session import ClusterSession
from runtime.model._gangs import show_slots
from runtime.model._needs import Labels
from runtime.model._providers import INSTANCE_LABEL, NODE_TYPE_LABEL
from runtime.model._status import (
    DeploymentStatus,
    NodeStatus,
    ReplicaStatus,
    RequestCounts,
    Status,
    shape_of_demand,
)
from runtime.model.serving._versions import show_share

_WATCH_SECONDS = 1.0


@click.command(epilog=examples("runtime status", "runtime status --watch", "runtime status --json"))
@with_session
@json_option
@click.option("--watch", is_flag=True, help="Show it again each time it changes, until Ctrl-C.")
async def status(session: ClusterSession, as_json: bool, watch: bool) -> None:
    """Show the nodes, the deployments, the reservations and the work that is waiting."""
    if watch:
        await first_of(lambda: _show_changes(session, as_json), wait_for_signal)
    elif as_json:
        say_json(await session.cluster_info.status())
    else:
        say(*describe_status(await session.cluster_info.status()))


async def _show_changes(session: ClusterSession, as_json: bool) -> None:
    shown = None
    while True:
        found = await session.cluster_info.status()
        lines = [json.dumps(dataclasses.asdict(found))] if as_json else [*describe_status(found), ""]
        if lines != shown:
            if sys.stdout.isatty() and not as_json:
                click.clear()
            say(*lines)
            shown = lines
        await trio.sleep(_WATCH_SECONDS)


def describe_status(status: Status) -> list[str]:
    head = status.head
    store = f"{head.store} (pid {head.store_pid})" if head.store_pid else head.store
    lines = table(
        ("Head", f"{status.head.address} (pid {status.head.pid})"),
        *(("Standby", each) for each in head.standbys),
        ("HTTP", status.http_url),
        *([("Store", store)] if store else []),
        *([("gRPC", status.grpc_address)] if status.grpc_address else []),
        ("In use", _show_usage(status.used, status.resources) or "no resources"),
    )
    nodes = [_node_row(each) for each in status.nodes]
    deployments = [_deployment_row(each) for each in status.deployments]
    replicas = [
        (deployment.name, each.id[:6], _replica_state(each), each.version, each.pid, each.node, each.ongoing)
        for deployment in status.deployments
        for each in deployment.replicas
    ]
    requests = [row for each in status.deployments for row in _request_rows(each)]
    backlogs = [(each.name, *astuple(each.backlog)) for each in status.deployments if each.backlog]
    reservations = [
        (
            each.id[:6],
            each.state,
            show_slots(each.slots),
            each.placement,
            ", ".join(dict.fromkeys(each.nodes)),
            f"{sum(map(bool, each.actors))}/{len(each.slots)}",
        )
        for each in status.reservations
    ]
    demands = [(shape_of_demand(each), each.count, each.verdict, each.note) for each in status.demands]
    pending = [
        (each.instance, each.node_type, f"{each.seconds_ago:.0f} s ago") for each in status.pending_nodes
    ]
    failed = [
        (each.instance, each.node_type, f"{each.seconds_ago:.0f} s ago", each.reason)
        for each in status.failed_nodes
    ]
    for header, rows in (
        (("NODE", "STATE", "PID", "RELEASE", "HTTP", "IN USE", "TYPE", "LABELS", "NOTE"), nodes),
        (("PENDING NODE", "TYPE", "LAUNCHED"), pending),
        (("FAILED NODE", "TYPE", "WHEN", "REASON"), failed),
        (("DEPLOYMENT", "STATE", "REPLICAS", "ROUTE", "NOTE"), deployments),
        (("REPLICA OF", "ID", "STATE", "VERSION", "PID", "NODE", "ONGOING"), replicas),
        (("REQUESTS TO", "VERSION", "OK", "CLIENT ERRORS", "SERVER ERRORS", "P50", "P99"), requests),
        (("BACKLOG OF", "TIMERS", "POSTS", "OVERDUE", "FAILING"), backlogs),
        (("RESERVATION", "STATE", "SLOTS", "PLACEMENT", "NODES", "ACTORS"), reservations),
        (("WAITING FOR", "COUNT", "VERDICT", "NOTE"), demands),
    ):
        if rows:
            lines += ["", *table(header, *rows)]
    return lines


def _node_row(node: NodeStatus) -> tuple[object, ...]:
    used, node_type = _show_usage(node.used, node.resources), node.labels.get(NODE_TYPE_LABEL)
    labels = _show_labels(node.labels)
    return node.id, node.state, node.pid, node.release, node.http_url, used, node_type, labels, node.note


def _replica_state(replica: ReplicaStatus) -> str:
    return replica.state if replica.is_answering else "not answering"


def _show_usage(used: Resources, totals: Resources) -> str:
    return ", ".join(
        f"{show_amount(name, used.get(name, 0)).removesuffix(' GiB')}/{show_amount(name, total)} {name}"
        for name, total in totals.items()
    )


def _show_labels(labels: Labels) -> str:
    return ", ".join(
        f"{name}={value}" for name, value in labels.items() if name not in (INSTANCE_LABEL, NODE_TYPE_LABEL)
    )


def _request_rows(deployment: DeploymentStatus) -> Iterator[tuple[object, ...]]:
    by_version = deployment.requests_by_version
    if deployment.requests not in (RequestCounts(), *by_version.values()):
        by_version = by_version | {"(all)": deployment.requests}
    for version, each in by_version.items():
        latencies = (seconds and f"{seconds * 1000:,.1f} ms" for seconds in (each.p50, each.p99))
        yield deployment.name, version, each.ok, each.client_errors, each.server_errors, *latencies


def _deployment_row(deployment: DeploymentStatus) -> tuple[object, ...]:
    running = sum(each.state == "running" for each in deployment.replicas)
    count = f"{running}/{deployment.target}"
    notes = [first_line(deployment.note)]
    if share := deployment.canary_share:
        canary = f"the canary {deployment.canary_version} has {show_share(share)} of the traffic"
        notes.insert(0, f"{canary}, and {deployment.version} has the rest")
    return deployment.name, deployment.state, count, deployment.route, "; ".join(filter(None, notes)) or None
