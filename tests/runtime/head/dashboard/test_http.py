"""The dashboard's port."""

import ssl
import subprocess
import sys
from contextlib import asynccontextmanager

import httpx
import trio
import trustme

import actors
from actors.wire import Tls, listening_socket, open_endpoint
from runtime import Settings
from runtime.head.dashboard import _routes, _views
from runtime.head.dashboard._server import open_dashboard

VIEWS = "cluster", "tree", "events", "logs?of=head"


def bearer(secret):
    return {"Authorization": f"Bearer {secret}"}


@asynccontextmanager
async def open_bare_dashboard(tls=None):
    """A dashboard with no cluster behind it."""
    with listening_socket("127.0.0.1", 0) as listening:
        async with (
            open_endpoint("token", tls=tls) as endpoint,
            open_dashboard(endpoint, Settings(), listening) as dashboard,
        ):
            yield dashboard


async def test_what_each_secret_gets(admission, shared_cluster):
    async with httpx.AsyncClient(base_url=admission.url, trust_env=False, verify=False, timeout=60) as client:
        page = await client.get("/")
        assert "default-src 'none'" in page.headers["content-security-policy"]
        for path in "/metrics", "/api/job_output", *(f"/api/{view}" for view in VIEWS):
            assert (await client.get(path)).status_code == 401
        assert "# TYPE" in (await client.get("/metrics", headers=bearer(shared_cluster.token))).text

        key = (await client.post("/api/key", headers=bearer(admission.ticket))).text
        assert (await client.post("/api/key", headers=bearer(admission.ticket))).status_code == 401
        client.headers.update(bearer(key))
        for view in VIEWS:
            answer = await client.get(f"/api/{view}")
            assert answer.json() and shared_cluster.token not in answer.text
        for status, answer in (
            (404, await client.get("/api/job_output?id=nothing")),
            (404, await client.get("/%2e%2e/_auth.py")),
            (405, await client.post("/api/cluster", content=b"x" * 100_000)),
            (200, await client.head("/app.js")),
            (403, await client.get("/", headers={"Host": "other.test"})),
            (403, await client.get("/api/cluster", headers={"Origin": "http://other.test"})),
        ):
            assert answer.status_code == status, answer.url
    logs = "".join(path.read_text(errors="replace") for path in shared_cluster.home.logs.glob("head.log"))
    assert logs and not any(secret in logs for secret in (key, admission.ticket, shared_cluster.token))


async def test_no_failure_reaches_the_supervisor(monkeypatch, caplog):
    async def fail(*args):
        raise RuntimeError("a bug")

    async def ask(request):
        async with await trio.open_tcp_stream("127.0.0.1", httpx.URL(url).port) as stream:
            await stream.send_all(request)
            return (await stream.receive_some())[9:12]

    metrics = b"GET /metrics HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer token\r\n\r\n"
    async with open_bare_dashboard() as dashboard:
        url = (await dashboard.admit("127.0.0.1")).url
        assert await ask(b"\x16\x03 not HTTP\r\n\r\n") == b"400"
        assert await ask(b"GET / HTTP/1.1\r\nHost: localhost\r\nHost: other.test\r\n\r\n") == b"400"
        monkeypatch.setattr(_views.Views, "metrics", fail)
        assert await ask(metrics) == b"500"
        monkeypatch.setattr(_routes.Routes, "answer", fail)
        assert await ask(metrics) == b""
        monkeypatch.undo()
        assert await ask(b"GET / HTTP/1.0\r\nHost: localhost\r\n\r\n") == b"200"
        assert (await actors.info(dashboard)).incarnation == 1
        for _ in range(4):  # more than a supervisor's usual budget
            await actors.kill(dashboard)
            await dashboard.admit("127.0.0.1")
        assert await ask(b"GET / HTTP/1.0\r\nHost: localhost\r\n\r\n") == b"200"
    assert caplog.text.count("RuntimeError: a bug") == 2


async def test_a_cluster_with_certificates_serves_https(tmp_path):
    authority = trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    files = [tmp_path / name for name in ("ca", "cert", "key")]
    for file, pem in zip(
        files, (authority.cert_pem, issued.cert_chain_pems[0], issued.private_key_pem), strict=True
    ):
        pem.write_to_path(file)
    trust = ssl.create_default_context(cafile=files[0])
    async with (
        open_bare_dashboard(Tls(*map(str, files))) as dashboard,
        httpx.AsyncClient(trust_env=False, verify=trust) as client,
    ):
        url = (await dashboard.admit("127.0.0.1")).url
        assert url.startswith("https://")
        assert (await client.get(url, headers={"Origin": url})).status_code == 200


def test_the_head_starts_without_the_dashboards_routes():
    script = "import sys, runtime.head.__main__; print(*sorted(sys.modules))"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert [each for each in modules if each.startswith("runtime.head.dashboard.")] == [
        "runtime.head.dashboard._server",
    ]
