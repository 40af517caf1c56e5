"""Clients that send too much, send it wrapped, stall, or come in too great a number."""

import gzip
import resource
import socket
import time
import zlib
from contextlib import ExitStack
from http.client import HTTPConnection
from urllib.parse import urlsplit

import httpx
import psutil
import pytest

import actors
import runtime
from runtime.ingress._budget import BodyBudget
from runtime.model.serving._ingress_loads import IngressLoads
from tests.clusters import ingress_pids, rig_in_thread
from tests.runtime.ingress.support import client_for, ingress_log, on_cluster, serving, until

MAX_BODY, MAX_CONNECTIONS = 1_000_000, 40
TEXT = b"0123456789" * 50_000
GZIP, FORM = {"Content-Encoding": "gzip"}, {"Content-Type": "application/x-www-form-urlencoded"}
MULTIPART = b'--B\r\nContent-Disposition: form-data; name="data"\r\n\r\nabc\r\n--B--\r\n'


class Depot(actors.Actor, concurrency=8):
    @runtime.endpoint
    async def echo(self, data: bytes) -> bytes:
        assert "content-encoding" not in runtime.current_request().headers or data == b"plain"
        return data

    @runtime.endpoint
    async def double(self, n: int) -> int:
        return 2 * n

    @runtime.endpoint
    async def fetch(self, size: int) -> bytes:
        return bytes(size)

    @runtime.endpoint
    async def client(self) -> str | None:
        return runtime.current_request().client

    @runtime.asgi
    def app(self):
        return self._describe

    async def _describe(self, scope, receive, send):
        assert scope["type"] == "http"
        seen = scope["client"][0], runtime.current_request().client, scope["scheme"]
        body = (await receive())["body"] or " ".join(seen).encode()
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": body})


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    limits = {"max_body_size": MAX_BODY, "max_connections": MAX_CONNECTIONS, "keep_alive_timeout": 30}
    home = tmp_path_factory.mktemp("limits")
    with rig_in_thread(home, {"CPU": 2}, trusted_proxies=["127.0.0.2", "10.0.0.0/8"], **limits) as rig:
        yield rig


@pytest.fixture(scope="module")
def url(rig):
    hasty = {"name": "hasty", "route": "/hasty", "request_timeout": 1}
    with serving(rig, (Depot, {"route": "/depot"}), (Depot, hasty)) as status:
        yield status.http_url


@pytest.fixture(scope="module")
def ingress(rig, url):
    return psutil.Process(*on_cluster(rig, ingress_pids))


@pytest.fixture
def http(url):
    with client_for(url) as client:
        yield client


def connect(url):
    return socket.create_connection((urlsplit(url).hostname, urlsplit(url).port), timeout=20)


def status_of(url, path="/depot/x"):
    with client_for(url) as client:
        try:
            return client.get(path).status_code
        except httpx.TransportError:
            return None


@pytest.mark.parametrize(
    ("method", "headers", "body", "expected"),
    [
        ("double", GZIP, gzip.compress(b'{"n": 2}'), b"4"),
        ("echo", GZIP, gzip.compress(TEXT), TEXT),
        ("echo", GZIP, gzip.compress(TEXT) + gzip.compress(b"!"), TEXT + b"!"),
        ("echo", GZIP, gzip.compress(bytes(MAX_BODY)), bytes(MAX_BODY)),
        ("echo", {"Content-Encoding": "Deflate"}, zlib.compress(TEXT), TEXT),
        ("echo", {"Content-Encoding": "identity"}, b"plain", b"plain"),
        ("echo", GZIP, gzip.compress(bytes(MAX_BODY + 1)), 413),
        ("echo", GZIP, gzip.compress(TEXT)[:-4], 422),
        ("echo", GZIP, gzip.compress(TEXT) + b"more", 422),
        ("echo", GZIP, TEXT, 422),
        ("echo", {"Content-Encoding": "br"}, b"abc", 415),
        ("echo", {"Content-Encoding": "gzip, gzip"}, gzip.compress(gzip.compress(b"abc")), 415),
        ("echo", {"Content-Type": "multipart/form-data; boundary=B"}, MULTIPART, 415),
        ("double", FORM, b"n=2", 415),
        ("double", FORM, b'{"n": 2}', b"4"),
        ("double", FORM, b'{"n": ', 422),
        ("echo", FORM, b"n=2", b"n=2"),
        ("app", GZIP, b"not even gzip", b"not even gzip"),
        ("app", {"Content-Type": "multipart/form-data; boundary=B"}, MULTIPART, MULTIPART),
    ],
    ids=lambda value: f"{len(value)} bytes" if isinstance(value, bytes) else str(value),
)
def test_a_wrapped_body_is_unwrapped_or_refused(http, method, headers, body, expected):
    reply = http.post(f"/depot/{method}", content=body, headers=headers)
    assert (reply.content if reply.status_code == 200 else reply.status_code) == expected


@pytest.mark.parametrize(
    ("peer", "client", "scheme"), [("127.0.0.2", "203.0.113.7", "https"), ("127.0.0.1", "127.0.0.1", "http")]
)
def test_only_a_trusted_proxy_names_the_client(rig, url, peer, client, scheme):
    headers = {"X-Forwarded-For": "198.51.100.1, 203.0.113.7, 10.1.2.3", "X-Forwarded-Proto": "https"}
    headers["X-Request-Id"] = f"from-{peer}"
    with httpx.Client(transport=httpx.HTTPTransport(local_address=peer), headers=headers) as http:
        assert http.post(f"{url}/depot/client").json() == client
        assert http.get(f"{url}/depot/app").text == f"{client} {client} {scheme}"

    def logged():
        text = "".join(path.read_text() for path in rig.home.logs.rglob("*access*") if path.is_file())
        return [line for line in text.splitlines() if f"from-{peer}" in line]

    assert all(client in line.replace(f"from-{peer}", "") for line in until(logged))


def test_connections_past_the_limit_are_told_so(rig, url):
    with ExitStack() as stack:
        held = [stack.enter_context(client_for(url)) for _ in range(MAX_CONNECTIONS)]
        assert {each.get("/depot/x").status_code for each in held} == {200}
        with client_for(url) as extra:
            reply = extra.get("/depot/x")
        assert (reply.status_code, reply.headers["retry-after"], reply.headers["connection"]) == (
            503,
            "1",
            "close",
        )
        assert (status_of(url, "/-/ready"), status_of(url, "/-/healthz")) == (503, 200)
        assert held[0].get("/depot/x").status_code == 200
        held[0].close()
        until(lambda: status_of(url) == 200)
    until(lambda: "raise max_connections" in ingress_log(rig))


def test_running_out_of_descriptors_is_logged_and_spares_those_already_in(rig, url, http, ingress):
    assert http.get("/depot/x").status_code == 200
    limits = ingress.rlimit(resource.RLIMIT_NOFILE)
    ingress.rlimit(resource.RLIMIT_NOFILE, (ingress.num_fds() + 25, limits[1]))
    try:
        with ExitStack() as stack:
            for _ in range(30):
                stack.enter_context(connect(url))
            until(lambda: "out of file descriptors" in ingress_log(rig))
            assert http.get("/depot/x").status_code == 200
    finally:
        ingress.rlimit(resource.RLIMIT_NOFILE, limits)
    until(lambda: status_of(url) == 200)


def test_a_client_that_reads_nothing_is_dropped_and_a_slow_one_is_not(url, ingress):
    size, address = 30_000_000, urlsplit(url).netloc
    idle, slow = HTTPConnection(address, timeout=20), HTTPConnection(address, timeout=20)
    with ExitStack() as stack:
        for each in idle, slow:
            stack.callback(each.close)
            each.request("POST", "/hasty/fetch", b'{"size": %d}' % size)
        reply, received, port = slow.getresponse(), 0, idle.sock.getsockname()[1]
        deadline = time.monotonic() + 20
        while any(each.raddr and each.raddr.port == port for each in ingress.net_connections()):
            assert time.monotonic() < deadline
            received += len(reply.read(100_000))
            time.sleep(0.05)
        assert received + len(reply.read()) == size


class Client:
    def __init__(self, stalled_since):
        self.stalled_since, self.dropped = lambda: stalled_since, False

    def drop(self):
        self.dropped = True


def test_a_short_budget_drops_the_longest_stalled_and_only_as_many_as_it_must():
    budget, quarter = BodyBudget(1), 2**28
    handled, old_reader, old_upload, reader, upload = clients = [
        Client(each) for each in (None, 1, 2, 9.5, 10)
    ]
    budget.add_upload(handled, quarter)
    budget.add_reply(old_reader, quarter)
    budget.add_upload(old_upload, quarter)
    budget.add_reply(reader, quarter)
    for dropped in [old_reader], [old_reader, old_upload]:
        budget.add_upload(upload, quarter)
        assert budget.make_room(10)
        assert [each for each in clients if each.dropped] == dropped
    budget.add_upload(upload, 1)
    assert not budget.make_room(10) and not budget.is_full_of_replies
    budget.release(upload)
    assert budget.make_room(10)


def test_the_ingresses_of_a_node_draw_on_one_budget():
    loads = IngressLoads(bytearray(IngressLoads.size_for(8)))
    one, other = (BodyBudget(2**26, loads, place) for place in range(2))
    uploads = [Client(10) for _ in range(16)]
    for each in uploads:
        one.add_upload(each, 2**26)
    assert one.make_room(10)
    other.add_upload(Client(None), 1)
    assert not other.make_room(12)
    assert one.make_room(12) and other.make_room(12)
    assert sum(each.dropped for each in uploads) == 1

    for _ in range(5):
        one.add_reply(Client(None), 2**28)
    assert other.is_full_of_replies
    loads.clear(0)  # It has died.
    assert other.make_room(12) and not other.is_full_of_replies


def test_many_replies_fill_the_budget_but_one_never_does():
    budget, readers = BodyBudget(1), [Client(10) for _ in range(5)]
    budget.add_reply(readers[0], 2**31)
    assert not budget.is_full_of_replies
    for each in readers[1:]:
        budget.add_reply(each, 2**28)
    assert budget.is_full_of_replies
    assert budget.make_room(12) and not budget.is_full_of_replies
