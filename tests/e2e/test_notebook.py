"""A real IPython kernel, whose thread already runs an asyncio loop."""

import os
import sys

from jupyter_client import KernelManager

from tests.clusters import is_alive
from tests.runtime.ingress.support import until

DEFINE = """
import asyncio, os, pathlib
import actors, runtime

class Tally(actors.Actor, loop="asyncio"):
    total = 0

    async def add(self, by: int) -> int:
        self.total += by
        return self.total

    async def hang(self) -> None:
        try:
            pathlib.Path("hanging").touch()
            await asyncio.sleep(600)
        finally:
            self.total = -1

cluster = runtime.sync.connect()
tally = cluster.spawn(Tally, name="tally")
"""

AWAIT = """
async with runtime.connect() as other:
    total = await (await other.lookup(Tally, "tally")).add(1)
"""


def test_cells_share_a_connection_and_an_interrupt_cancels_the_call(shared_cluster, tmp_path):
    environment = os.environ | {
        "RUNTIME_HOME": str(shared_cluster.home.path),
        "IPYTHONDIR": str(tmp_path / ".ipython"),
    }
    manager = KernelManager(connection_file=str(tmp_path / ".kernel.json"), ip="127.0.0.1")
    manager.kernel_spec.argv[0] = sys.executable
    manager.start_kernel(cwd=tmp_path, env=environment)
    client = manager.blocking_client()

    def value_of(expression, after=""):
        reply = client.execute(after, user_expressions={"it": expression}, reply=True, timeout=60)["content"]
        assert reply["status"] == "ok", "\n".join(reply.get("traceback", ()))
        result = reply["user_expressions"]["it"]
        assert result["status"] == "ok", "\n".join(result["traceback"])
        return result["data"]["text/plain"]

    try:
        client.start_channels()
        client.wait_for_ready(60)
        assert value_of("tally.add(2)", DEFINE) == "2"
        assert value_of("total", AWAIT) == "3"
        client.execute("tally.hang()", stop_on_error=False)
        until((tmp_path / "hanging").exists, 60)
        manager.interrupt_kernel()
        assert client.get_shell_msg(timeout=60)["content"]["ename"] == "KeyboardInterrupt"
        assert value_of("tally.add(0)") == "-1"
        pid = int(value_of("pid", "pid = actors.sync.info(tally).pid; cluster.close()"))
        until(lambda: not is_alive(pid))
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
