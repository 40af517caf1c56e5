import threading
from concurrent.futures import Future

import pytest
import trio

from tests.clusters import eventually, ingress_pids, open_rig


@pytest.fixture(autouse=True)
def runtime_home(tmp_path, monkeypatch):
    """No test sees the cluster of whoever runs the tests."""
    home = tmp_path / "runtime-home"
    monkeypatch.setenv("RUNTIME_HOME", str(home))
    for name in "ADDRESS", "TOKEN", "TLS_CA", "TLS_CERT", "TLS_KEY":
        monkeypatch.delenv(f"RUNTIME_{name}", raising=False)
    return home


@pytest.fixture(scope="session")
def shared_cluster(tmp_path_factory):
    """One cluster of two nodes, for the tests that break neither. It is run from a thread."""
    started, finished = Future(), threading.Event()

    async def run():
        path = tmp_path_factory.mktemp("shared-cluster")
        async with open_rig(path, {"CPU": 4, "left": 100}, {"CPU": 4, "right": 100}) as rig:
            # Their processes would otherwise look like the first test's leaks.
            async with rig.connect() as connected:

                async def both_ingresses_run():
                    return len(await ingress_pids(connected)) == 2

                await eventually(both_ingresses_run)
            started.set_result(rig)
            await trio.to_thread.run_sync(finished.wait)

    def main():
        try:
            trio.run(run)
        except BaseException as error:
            started.set_exception(error)

    thread = threading.Thread(target=main)
    thread.start()
    try:
        yield started.result()
    finally:
        finished.set()
        thread.join()


@pytest.fixture
async def cluster(shared_cluster, no_leaks):
    """A connection of this test's own. Its deployments are removed afterwards, and nothing may be left."""
    async with shared_cluster.connect() as connected:
        yield connected
        for deployment in (await connected.status()).deployments:
            await connected.undeploy(deployment.name)
