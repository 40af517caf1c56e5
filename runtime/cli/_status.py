"""`runtime status`."""

import dataclasses
import json
import sys

import click
import trio

from runtime.base._resources import Resources, show_amount
from runtime.base._text import first_line
from runtime.base._waiting import first_of
from runtime.cli._help import examples
from runtime.cli._options import address_option, json_option
from runtime.cli._output import say, say_json, table
from runtime.cli._signals import run, wait_for_signal
from runtime.client._connect import connect
from runtime.model._needs import Labels
from runtime.model._providers import INSTANCE_LABEL, NODE_TYPE_LABEL
from runtime.model._status import DeploymentStatus, NodeStatus, Status, shape_of_demand

_WATCH_SECONDS = 1.0


@click.command(epilog=examples("runtime status", "runtime status --watch", "runtime status --json"))
@address_option
@json_option
@click.option("--watch", is_flag=True, help="Show it again each time it changes, until Ctrl-C.")
def status(address: str | None, as_json: bool, watch: bool) -> None:
    """Show the nodes, the deployments and the work that is waiting."""
    run(_watch if watch else _status, address, as_json)


async def _status(address: str | None, as_json: bool) -> None:
    async with connect(address) as cluster:
        found = await cluster.status()
    if as_json:
        say_json(found)
    else:
        say(*describe_status(found))


async def _watch(address: str | None, as_json: bool) -> None:
    async def follow() -> None:
        shown = None
        while True:
            found = await cluster.status()
            lines = [json.dumps(dataclasses.asdict(found))] if as_json else [*describe_status(found), ""]
            if lines != shown:
                if sys.stdout.isatty() and not as_json:
                    click.clear()
                say(*lines)
                shown = lines
            await trio.sleep(_WATCH_SECONDS)

    async with connect(address) as cluster:
        await first_of(follow, wait_for_signal)


def describe_status(status: Status) -> list[str]:
    lines = table(
        ("Head", f"{status.head.address} (pid {status.head.pid})"),
        ("HTTP", status.http_url),
        ("In use", _show_usage(status.used, status.resources) or "no resources"),
    )
    replicas = [
        (
            each.name,
            replica.id[:6],
            replica.state,
            replica.version,
            replica.pid,
            replica.node,
            replica.ongoing,
        )
        for each in status.deployments
        for replica in each.replicas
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
        (
            ("NODE", "STATE", "PID", "HTTP", "IN USE", "TYPE", "LABELS", "NOTE"),
            [*map(_node_row, status.nodes)],
        ),
        (("PENDING NODE", "TYPE", "LAUNCHED"), pending),
        (("FAILED NODE", "TYPE", "WHEN", "REASON"), failed),
        (("DEPLOYMENT", "STATE", "REPLICAS", "ROUTE", "NOTE"), [*map(_deployment_row, status.deployments)]),
        (("REPLICA OF", "ID", "STATE", "VERSION", "PID", "NODE", "ONGOING"), replicas),
        (("WAITING FOR", "COUNT", "VERDICT", "NOTE"), demands),
    ):
        if rows:
            lines += ["", *table(header, *rows)]
    return lines


def _node_row(node: NodeStatus) -> tuple[object, ...]:
    used, node_type = _show_usage(node.used, node.resources), node.labels.get(NODE_TYPE_LABEL)
    return node.id, node.state, node.pid, node.http_url, used, node_type, _show_labels(node.labels), node.note


def _show_usage(used: Resources, totals: Resources) -> str:
    return ", ".join(
        f"{show_amount(name, used.get(name, 0)).removesuffix(' GiB')}/{show_amount(name, total)} {name}"
        for name, total in totals.items()
    )


def _show_labels(labels: Labels) -> str:
    return ", ".join(
        f"{name}={value}" for name, value in labels.items() if name not in (INSTANCE_LABEL, NODE_TYPE_LABEL)
    )


def _deployment_row(deployment: DeploymentStatus) -> tuple[object, ...]:
    running = sum(each.state == "running" for each in deployment.replicas)
    count = f"{running}/{deployment.target}"
    return deployment.name, deployment.state, count, deployment.route, first_line(deployment.note)
