"""The manual's configurations of HAProxy and nginx, in front of a cluster that loses a node under load."""

import os
import re
import shutil
import signal
import socket
import subprocess
from contextlib import ExitStack, contextmanager

import pytest
import trio

import actors
import runtime
from tests.clusters import eventually, open_rig
from tests.manual import examples
from tests.runtime.ingress.support import async_client_for

MISSING = [each for each in ("haproxy", "nginx", "wrk") if not shutil.which(each)]
NGINX = """
daemon off;
master_process off;
pid nginx.pid;
events {{}}
http {{
    access_log off;
    {temporary}
    {site}
}}
"""


class Till(actors.Actor, concurrency=64):
    def __init__(self):
        self._paid = 0

    @runtime.endpoint
    async def pay(self) -> None:
        await trio.sleep(0.01)
        self._paid += 1

    async def paid(self) -> int:
        return self._paid

    @runtime.endpoint
    async def client(self) -> str | None:
        return runtime.current_request().client


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as trial:
        return trial.getsockname()[1]


def from_the_manual(language, nodes, port):
    [text] = examples("guides/load-balancers.md", language)
    for number, node in enumerate(nodes, start=1):
        text = text.replace(f"10.0.0.{number}:8000", node.http_url.removeprefix("http://"))
    return re.sub(r"(bind|listen) :?80\b", rf"\1 127.0.0.1:{port}", text)


@contextmanager
def running(*command, **options):
    with subprocess.Popen(command, text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def start_balancers(stack, folder, nodes):
    ports = {"haproxy": free_port(), "nginx": free_port()}
    (folder / "haproxy.cfg").write_text(from_the_manual("haproxy", nodes, ports["haproxy"]))
    kinds = "client_body", "proxy", "fastcgi", "uwsgi", "scgi"
    temporary = "".join(f"{kind}_temp_path {kind};" for kind in kinds)
    site = from_the_manual("nginx", nodes, ports["nginx"])
    (folder / "nginx.conf").write_text(NGINX.format(temporary=temporary, site=site))
    stack.enter_context(running("haproxy", "-n", "500", "-f", folder / "haproxy.cfg"))
    stack.enter_context(running("nginx", "-p", folder, "-c", "nginx.conf", "-e", "stderr"))
    return [f"http://127.0.0.1:{port}" for port in ports.values()]


async def answers(url):
    try:
        stream = await trio.open_tcp_stream("127.0.0.1", int(url.rpartition(":")[2]))
    except OSError:
        return False
    await stream.aclose()
    return True


@pytest.mark.skipif(bool(MISSING) and not os.environ.get("CI"), reason=f"needs {', '.join(MISSING)}")
async def test_a_node_is_taken_away_under_load_and_no_request_is_lost(tmp_path, no_leaks):
    (script := tmp_path / "post.lua").write_text('wrk.method = "POST"\nwrk.body = "{}"\n')
    async with open_rig(tmp_path / "home", {"CPU": 2}, {"CPU": 2}) as rig, rig.connect() as cluster:
        till = await cluster.deploy(Till, route="/till", replicas=2)
        status = await cluster.status()
        assert len({each.node for each in status.deployments[0].replicas}) == 2
        with ExitStack() as stack:
            loads = []
            for url in start_balancers(stack, tmp_path, status.nodes):
                await eventually(lambda url=url: answers(url))
                async with async_client_for(url) as http:
                    # Loopback is trusted, so the address that the balancer passes on is believed.
                    reply = await http.post("/till/client", headers={"X-Forwarded-For": "203.0.113.7"})
                    assert reply.json() == "203.0.113.7"
                wrk = "wrk", "-t1", "-c8", "-d100s", "--timeout", "30s", "-s", script, f"{url}/till/pay"
                loads.append(stack.enter_context(running(*wrk, stdout=subprocess.PIPE)))

            async def wait_for_more_requests():
                before = await till.paid()

                async def has_more():
                    return await till.paid() > before + 200

                await eventually(has_more)

            await wait_for_more_requests()
            rig.nodes[1].terminate()
            assert await rig.nodes[1].wait() == 0
            await wait_for_more_requests()
            for load in loads:
                load.send_signal(signal.SIGINT)
                report = await trio.to_thread.run_sync(load.stdout.read)
                assert int(re.search(r"(\d+) requests in", report)[1]) > 100
                assert "Non-2xx" not in report and "Socket errors" not in report, report
