"""`runtime status` and `runtime tree`."""

from collections.abc import Iterator

import click

from runtime._connect import connect
from runtime._resources import show_resources
from runtime._session import current_session
from runtime._status import DeploymentStatus, NodeStatus, Status
from runtime._survey import Branch, survey
from runtime.cli._options import address_option, json_option
from runtime.cli._output import say, say_json, table
from runtime.cli._signals import run


@click.command()
@address_option
@json_option
def status(address: str | None, as_json: bool) -> None:
    """Show the nodes, the deployments and the work that is waiting."""
    run(_status, address, as_json)


@click.command()
@address_option
@json_option
def tree(address: str | None, as_json: bool) -> None:
    """Show every actor in the cluster, under its supervisor."""
    run(_tree, address, as_json)


async def _status(address: str | None, as_json: bool) -> None:
    async with connect(address) as cluster:
        found = await cluster.status()
    if as_json:
        say_json(found)
    else:
        say(*describe_status(found))


async def _tree(address: str | None, as_json: bool) -> None:
    async with connect(address):
        branches = await survey(current_session())
    if as_json:
        say_json(branches)
    else:
        say(*table(("ACTOR", "STATE", "PID", "RESTARTS", "LAST DEATH"), *_branch_rows(branches, 0)))


def describe_status(status: Status) -> list[str]:
    lines = table(("Head", f"{status.head.address} (pid {status.head.pid})"), ("HTTP", status.http_url))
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
    demands = [(show_resources(each.resources), each.count, each.verdict) for each in status.demands]
    for header, rows in (
        (("NODE", "STATE", "PID", "HTTP", "IN USE"), [*map(_node_row, status.nodes)]),
        (("DEPLOYMENT", "STATE", "REPLICAS", "ROUTE", "NOTE"), [*map(_deployment_row, status.deployments)]),
        (("REPLICA OF", "ID", "STATE", "VERSION", "PID", "NODE", "ONGOING"), replicas),
        (("WAITING FOR", "COUNT", "VERDICT"), demands),
    ):
        if rows:
            lines += ["", *table(header, *rows)]
    return lines


def _node_row(node: NodeStatus) -> tuple[object, ...]:
    used = ", ".join(f"{node.used.get(name, 0):g}/{total:g} {name}" for name, total in node.resources.items())
    return node.id, node.state, node.pid, node.http_url, used


def _deployment_row(deployment: DeploymentStatus) -> tuple[object, ...]:
    running = sum(each.state == "running" for each in deployment.replicas)
    count = f"{running}/{deployment.target}"
    return deployment.name, deployment.state, count, deployment.route, _first_line(deployment.note)


def _branch_rows(branches: list[Branch], depth: int) -> Iterator[tuple[object, ...]]:
    for each in branches:
        label = "  " * depth + each.label
        yield label, each.state, each.pid, each.restarts or None, _first_line(each.last_death)
        yield from _branch_rows(each.children, depth + 1)


def _first_line(text: str | None) -> str:
    return (text or "").partition("\n")[0]
