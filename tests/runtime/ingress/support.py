"""Deployments that a whole module shares, and waiting on them from plain functions."""

import json
import time
from contextlib import contextmanager

import httpx
import trio

from actors.testing import check_process_leaks


def on_cluster(rig, function):
    async def run():
        async with rig.connect() as cluster:
            return await function(cluster)

    return trio.run(run)


@contextmanager
def serving(rig, *deployments):
    """Each is a class and the options of its `deploy`. Gives the cluster's status."""

    async def deploy(cluster):
        async with trio.open_nursery() as nursery:
            for cls, options in deployments:
                nursery.start_soon(lambda cls=cls, options=options: cluster.deploy(cls, **options))
        return await cluster.status()

    async def undeploy(cluster):
        for deployment in (await cluster.status()).deployments:
            await cluster.undeploy(deployment.name)

    with check_process_leaks():
        try:
            yield on_cluster(rig, deploy)
        finally:
            on_cluster(rig, undeploy)


def client_for(url):
    return httpx.Client(base_url=url, trust_env=False, timeout=30)


def async_client_for(url):
    return httpx.AsyncClient(base_url=url, trust_env=False, timeout=30)


def until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return result


def ingress_log(rig):
    return "".join(path.read_text() for path in rig.home.logs.rglob("*") if "ingress" in path.name.lower())


def data_of(lines):
    return [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: ")]
