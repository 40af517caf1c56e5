"""The access log, and the trace that each kind of failure leaves."""

import json
import shlex
import time
from datetime import datetime

import pytest
import trio

import actors
import runtime
from runtime.client.observe._log_reader import LogReader
from tests.clusters import eventually, open_rig
from tests.runtime.ingress.support import async_client_for

HOSTILE = '/desk/a"\n status=200 \x1b[2J\u2028é%s'
HOSTILE_URL = "/desk/a%22%0A%20status=200%20%1B%5B2J%E2%80%A8%C3%A9%25s?password=hunter2"


class Desk(actors.Actor):
    @runtime.endpoint
    async def serve(self, seconds: float = 0.0, then: str = "") -> int:
        await trio.sleep(seconds)
        if then == "raise":
            raise ValueError("shape mismatch")
        if then.isdigit():
            raise runtime.HTTPError(int(then), "the caller's fault")
        return then or 1


async def read_log(cluster, query):
    session = cluster._session
    passages = await LogReader(session.endpoint, session.head, query).read_to_end()
    return [line for passage in passages for line in passage.lines]


async def lines_about(cluster, query, *ids):
    async def find():
        lines = await read_log(cluster, query)
        found = [[line for line in lines if id in line] for id in ids]
        return all(found) and found

    return await eventually(find)


def as_fields(line):
    when, *pairs = shlex.split(line)
    return {"time": when} | dict(pair.split("=", 1) for pair in pairs)


async def test_a_line_says_where_a_request_went_and_where_its_time_did(cluster):
    await cluster.deploy(Desk, name="desk", route="/desk", version="blue", request_timeout=0.8, max_ongoing=2)
    [deployment] = (await cluster.status()).deployments
    took = {}

    async def post(id, seconds):
        began = time.time()
        await http.post("/desk/serve", json={"seconds": seconds}, headers={"X-Request-Id": id})
        took[id] = time.time() - began

    async with async_client_for(cluster.http_url) as http:
        await post("warming", 0)
        # One runs, one waits in the replica's mailbox, and one waits in the router.
        async with trio.open_nursery() as nursery:
            for number in range(3):
                nursery.start_soon(post, f"queued-{number}", 0.15)
        await post("too-slow", 60)
        for _ in range(100):
            await post("many", 0)
        await http.get(HOSTILE_URL, headers={"X-Request-Id": "hostile"})

    found = await lines_about(cluster, "access", *(f"queued-{n}" for n in range(3)), "too-slow", "hostile")
    assert len((await lines_about(cluster, "access", "request_id=many "))[0]) == 100
    *queued, slow, hostile = [as_fields(line) for [line] in found]
    expected = {"client": "127.0.0.1", "protocol": "http", "method": "POST", "path": "/desk/serve"}
    expected |= {"route": "/desk", "status": "200", "deployment": "desk", "version": deployment.version}
    for fields in queued:
        assert fields.items() >= (expected | {"replica": deployment.replicas[0].id}).items()
        assert abs(datetime.fromisoformat(fields["time"]).timestamp() - time.time()) < 60
        assert float(fields["running_ms"]) >= 150
        assert float(fields["queued_ms"]) + float(fields["running_ms"]) <= took[fields["request_id"]] * 1000
    _, second, third = sorted(float(fields["queued_ms"]) for fields in queued)
    assert second > 50 and third > second + 100
    assert (slow["status"], slow["version"]) == ("504", deployment.version)
    assert float(slow["running_ms"]) > float(slow["queued_ms"])
    assert (hostile["status"], hostile["replica"]) == ("404", "-")
    assert found[-1][0].isprintable() and f"path={json.dumps(HOSTILE)} " in found[-1][0]
    assert "hunter2" not in found[-1][0]


async def test_json_lines(tmp_path, no_leaks):
    async with open_rig(tmp_path, {"CPU": 1}, json_logs=True) as rig, rig.connect() as cluster:
        await cluster.deploy(Desk, name="desk", route="/desk")
        async with async_client_for(cluster.http_url) as http:
            await http.get("/-/ready")
            await http.post("/desk/serve", json={}, headers={"X-Request-Id": "fine"})
            await http.get(HOSTILE_URL, headers={"X-Request-Id": "hostile"})
        await lines_about(cluster, "Ingress", "hostile")
        fine, hostile = map(json.loads, await read_log(cluster, "access"))
        [node] = (await cluster.status()).nodes
    assert fine.items() >= {"request_id": "fine", "status": 200, "route": "/desk", "node": node.id}.items()
    assert fine["running_ms"] > 0 and fine["replica"] and fine["version"]
    assert (hostile["path"], hostile["replica"], hostile["status"]) == (HOSTILE, None, 404)


async def test_failures_are_logged_even_with_no_access_log(tmp_path, no_leaks):
    async with open_rig(tmp_path, {"CPU": 1}, access_log=False) as rig, rig.connect() as cluster:
        desk = await cluster.deploy(Desk, name="desk", route="/desk", request_timeout=0.5)
        async with async_client_for(cluster.http_url) as http:
            for id, body, status in (
                ("refused", {"then": "409"}, 409),
                ("too-slow", {"seconds": 60}, 504),
                ("raised", {"then": "raise"}, 500),
                ("mistyped", {"then": "not a number"}, 500),
            ):
                reply = await http.post("/desk/serve", json=body, headers={"X-Request-Id": id})
                assert reply.status_code == status
        [[timed_out]] = await lines_about(cluster, "Ingress", "too-slow")
        assert "504" in timed_out and await read_log(cluster, "access") == []

        async with cluster.open_pool(Desk) as pool:
            for id, handle in ("by-pool", pool), ("by-handle", desk):
                with actors.use_request_id(id), pytest.raises(ValueError, match="shape mismatch"):
                    await handle.serve(then="raise")
        await lines_about(cluster, "desk", "raised", "mistyped", "by-handle")
        log = await read_log(cluster, "Desk")
        assert log.count("ValueError: shape mismatch") == 2 and "in serve" in "".join(log)
        assert not [line for line in log if "refused" in line or "by-pool" in line]
