"""Deaths, redeployments and stops, as an HTTP client sees them."""

import os
import sys
from functools import partial
from pathlib import Path

import httpx
import psutil
import pytest
import trio

import runtime
from tests.clusters import eventually, ingress_pids, knock, open_rig, sigkill, wait_gone
from tests.runtime.ingress.cast import Gate, Shop
from tests.runtime.ingress.support import async_client_for, data_of


async def test_a_change_is_in_force_on_every_node_when_deploy_returns(cluster):
    nodes = (await cluster.status()).nodes
    async with async_client_for("") as http:

        async def statuses(path, token="none"):
            headers = {"Authorization": f"Bearer {token}"}
            return {(await http.post(node.http_url + path, headers=headers)).status_code for node in nodes}

        await cluster.deploy(Shop, route="/old")
        assert await statuses("/old/pid") == {200}
        for old, new in ("ab", "bc", "cd"):
            await cluster.deploy(Shop, route="/new", bearer_token=new)
            assert await statuses("/new/pid", old) == {401}
            assert await statuses("/new/pid", new) == {200}
        assert await statuses("/old/pid") == {404}
        await cluster.undeploy("Shop")
        assert await statuses("/new/pid", "d") == {404}
        await cluster.deploy(Shop, route="/old")
        assert await statuses("/old/pid") == {200}


async def test_the_command_line_takes_a_token_from_the_environment(cluster, shared_cluster):
    command = [
        sys.executable,
        "-m",
        "runtime",
        "deploy",
        f"{Shop.__module__}:Shop",
        "--address",
        cluster.address,
    ]
    options = ["--bearer-token-env", "SHOP_TOKEN", "--request-timeout", "0.2"]
    env = os.environ | {"RUNTIME_TOKEN": shared_cluster.token, "SHOP_TOKEN": "sesame\n"}
    await trio.run_process(command + options, env=env, cwd=Path(__file__).parents[3])
    async with async_client_for(cluster.http_url) as http:
        assert (await http.post("/shop/pid")).status_code == 401
        reply = await http.post("/shop/hang", json={"tag": ""}, headers={"Authorization": "Bearer sesame"})
        assert reply.status_code == 504


async def test_a_killed_replica_cuts_its_streams_and_fails_only_what_it_ran(cluster):
    shop = await cluster.deploy(Shop, route="/shop")
    pid, lines, statuses = await shop.pid(), [], []
    async with async_client_for(cluster.http_url) as http, trio.open_nursery() as nursery:

        async def hang():
            statuses.append((await http.post("/shop/hang", json={"tag": "call"})).status_code)

        async def is_hanging():
            return "call started" in await shop.trace()

        nursery.start_soon(hang)
        await eventually(is_hanging)
        async with http.stream("POST", "/shop/say", json={"words": ["a"], "then": "hang"}) as reply:
            sigkill(pid)
            with pytest.raises(httpx.RemoteProtocolError):
                async for line in reply.aiter_lines():
                    lines.append(line)
        replacement = await http.post("/shop/pid")
    first, error = data_of(lines)
    assert (first, error["status"], statuses) == ("a", 502, [502])
    assert replacement.status_code == 200 and replacement.json() != pid


async def test_the_ingress_outlives_its_own_death_and_the_heads(tmp_path, no_leaks):
    async with open_rig(tmp_path, {"CPU": 2}, max_body_size=1000, restart_timeout=1) as rig:
        async with rig.connect() as cluster, async_client_for(cluster.http_url) as http:
            shop = await cluster.deploy(Shop, route="/shop")
            replica, [ingress] = await shop.pid(), await ingress_pids(cluster)

            async def is_cancelled():
                return "orphan cancelled" in await shop.trace()

            async with http.stream("POST", "/shop/say", json={"words": ["a"], "then": "orphan"}) as reply:
                sigkill(ingress)
                with pytest.raises(httpx.TransportError):
                    await reply.aread()
            await wait_gone(ingress)
            # It waits in the backlog of the agent's socket.
            assert (await http.post("/shop/pid")).json() == replica
            await eventually(is_cancelled)

        async with rig.connect() as another:
            [ingress] = await ingress_pids(another)
        await rig.kill_head()
        async with async_client_for(cluster.http_url) as http:
            assert (await http.post("/shop/pid")).json() == replica
            assert (await http.get("/-/ready")).status_code == 200
            assert (await http.post("/unknown")).status_code == 404

        sigkill(ingress)
        await wait_gone(ingress)
        async with async_client_for(cluster.http_url) as http:
            assert (await http.post("/shop/pid")).json() == replica

            sigkill(replica)
            await wait_gone(replica)
            reply = await http.post("/shop/pid")
            assert (reply.status_code, reply.headers["retry-after"]) == (503, "1")
            assert "no replica" in (await http.get("/-/ready")).json()["error"]

            await rig.start_head()

            async def is_back():
                return (await http.post("/shop/pid_again")).is_success

            await eventually(is_back)
            assert (await http.get("/-/ready")).status_code == 200


async def test_the_body_limit(no_leaks):
    async def chunks(count):
        for _ in range(count):
            yield b"x" * 100

    async with (
        runtime.open_cluster(cpus=1, settings=runtime.Settings(max_body_size=1000)) as cluster,
        async_client_for(cluster.http_url) as http,
    ):
        await cluster.deploy(Shop, route="/shop")
        bodies = b"x" * 1001, b"x" * 3_000_000, b"x" * 1000, chunks(11), chunks(10)
        replies = [await http.post("/shop/reverse", content=body) for body in bodies]
        assert [reply.status_code for reply in replies] == [413, 413, 200, 413, 200]


async def test_a_stopping_node_finishes_its_requests(tmp_path, no_leaks):
    async with open_rig(tmp_path, {"CPU": 1, "gate": 1}, {"CPU": 1}) as rig, rig.connect() as cluster:
        gate = await cluster.deploy(Gate, route="/gate", resources={"gate": 1})
        [node] = [each for each in (await cluster.status()).nodes if "gate" not in each.resources]
        answers = []
        async with (
            async_client_for(node.http_url) as http,
            async_client_for(node.http_url) as idle,
            trio.open_nursery() as nursery,
        ):

            async def enter():
                answers.append((await http.post("/gate/enter")).json())

            async def is_stopping():
                return (await idle.get("/-/ready")).status_code == 503

            nursery.start_soon(enter)
            await gate.wait_entered()
            rig.nodes[1].terminate()
            await eventually(is_stopping)
            await gate.open()
        assert answers == ["through"]
        assert await rig.nodes[1].wait() == 0


async def test_two_nodes_cannot_share_a_grpc_port(cluster):
    port = int(cluster.grpc_address.rpartition(":")[2])
    with pytest.raises(runtime.ConfigError, match="--grpc-port"):
        async with runtime.open_cluster(cpus=1, grpc_port=port):
            pass


async def test_an_ingress_starts_with_the_first_route(no_leaks):
    one = runtime.Settings(ingress_processes=1)
    async with (
        runtime.open_cluster(cpus=1, settings=one) as cluster,
        async_client_for(cluster.http_url) as http,
    ):
        await cluster.deploy(Shop, name="private")
        assert await ingress_pids(cluster) == []
        await cluster.deploy(Shop, route="/shop")
        assert len(await ingress_pids(cluster)) == 1
        assert (await http.post("/shop/pid")).status_code == 200


async def test_an_ingress_starts_with_the_first_connection_even_with_no_head(tmp_path, no_leaks):
    async with open_rig(tmp_path, {"CPU": 1}) as rig:
        async with rig.connect() as cluster:
            url = cluster.http_url
        await rig.kill_head()
        async with async_client_for(url) as http:
            assert [(await http.get(path)).status_code for path in ("/-/healthz", "/-/ready")] == [200, 503]
        await rig.start_head()


async def test_the_probe_that_starts_an_ingress_finds_it_ready(no_leaks):
    async with runtime.open_cluster(cpus=1) as cluster, async_client_for(cluster.http_url) as http:
        assert (await http.get("/-/ready")).status_code == 200


async def test_a_deploy_waits_for_an_ingress_that_a_connection_is_starting(tmp_path, no_leaks):
    async with open_rig(tmp_path, {"CPU": 1, "near": 1}, {"CPU": 1}) as rig, rig.connect() as cluster:
        near, far = (await cluster.status()).nodes
        async with async_client_for(near.http_url) as http:
            await http.get("/-/ready")
        [fork_server] = psutil.Process(far.pid).children()
        fork_server.suspend()
        async with trio.open_nursery() as nursery:
            try:
                await knock(far.http_url)
                nursery.start_soon(partial(cluster.deploy, Shop, route="/shop", resources={"near": 1}))
                async with async_client_for(near.http_url) as http:

                    async def is_served():
                        return (await http.post("/shop/pid")).status_code == 200

                    await eventually(is_served)
            finally:
                fork_server.resume()
        assert len(await ingress_pids(cluster)) == 2
