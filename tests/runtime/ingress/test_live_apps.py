"""What the oracle cannot show of WebSockets and uploads: turns, limits, back-pressure, drains and deaths."""

import json
import os
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace

import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

import actors
import runtime
from tests.runtime.ingress.live_apps import (
    MEGABYTE,
    DjangoOnTrio,
    Live,
    LiveOnAsyncio,
    RoutesInItsBody,
    StartsOnAsyncio,
    Wsgi,
)
from tests.runtime.ingress.support import client_for, ingress_log, on_cluster, serving, until

both_loops = pytest.mark.parametrize("route", ["/trio", "/asyncio"])
TOKEN = {"authorization": "Bearer secret"}


@pytest.fixture(scope="module")
def site(shared_cluster, tmp_path_factory):
    journal = tmp_path_factory.mktemp("live") / "journal"
    journal.touch()
    deployments = [
        (partial(Live, journal), {"name": "trio", "route": "/trio"}),
        (partial(LiveOnAsyncio, journal), {"name": "asyncio", "route": "/asyncio"}),
        (partial(Live, journal), {"name": "quick", "route": "/quick", "request_timeout": 0.5}),
        (partial(Live, journal), {"name": "two", "route": "/two", "replicas": 2, "bearer_token": "secret"}),
    ]
    with serving(shared_cluster, *deployments) as status, client_for(status.http_url) as http:

        def deploy(*args, **options):
            on_cluster(shared_cluster, lambda cluster: cluster.deploy(Live, journal, *args, **options))

        yield SimpleNamespace(
            http=http,
            deploy=deploy,
            connect=lambda path, **options: connect(f"ws{status.http_url[4:]}{path}", proxy=None, **options),
            noted=lambda entry: entry in journal.read_text().splitlines(),
        )


def ask(websocket, text="hi"):
    websocket.send(text)
    return json.loads(websocket.recv(20))


def close_code(websocket):
    with pytest.raises(ConnectionClosed):
        websocket.recv(20)
    return websocket.close_code


def refusal(site, path):
    with pytest.raises(InvalidStatus) as refused:
        site.connect(path)
    return refused.value.response


def settled(read):
    """The value of a count once it has stopped rising."""
    before = None
    while (now := read()) != before or not now:
        before = now
        time.sleep(0.15)
    return now


@contextmanager
def posting(site, path, framing):
    with socket.create_connection((site.http.base_url.host, site.http.base_url.port), timeout=20) as raw:
        raw.sendall(f"POST {path} HTTP/1.1\r\nHost: h\r\n{framing}\r\n\r\n".encode())
        yield raw


@both_loops
def test_one_turn_serves_more_sockets_than_max_ongoing_and_still_answers_http(site, route):
    with ExitStack() as stack:
        talkers = [stack.enter_context(site.connect(f"{route}/echo")) for _ in range(12)]
        listeners = [stack.enter_context(site.connect(f"{route}/push")) for _ in range(12)]
        assert [ask(each, str(i))["text"] for i, each in enumerate(talkers)] == list(map(str, range(12)))
        assert site.http.post(f"{route}/open").status_code == 200
        assert {each.recv(20) for each in listeners} == {"news"}


@both_loops
def test_a_client_that_does_not_read_holds_back_the_app(site, route):
    with site.connect(f"{route}/flood", max_size=None, max_queue=1) as websocket:
        assert settled(lambda: site.http.get(f"{route}/state").json()["sent"]) < 30
        assert sum(map(len, websocket)) == 100 * MEGABYTE


@both_loops
def test_an_app_that_does_not_read_holds_back_the_client(site, route):
    sent = []
    with site.connect(f"{route}/sink") as websocket, ThreadPoolExecutor(1) as pool:
        sending = pool.submit(lambda: [sent.append(websocket.send(bytes(MEGABYTE))) for _ in range(60)])
        held_at = settled(lambda: len(sent))
        site.http.post(f"{route}/open")
        sending.result()
    assert held_at < 40
    until(lambda: site.http.get(f"{route}/state").json()["received"] == 60)


def test_an_unread_reply_holds_back_the_app_and_not_its_turn(site):
    with site.http.stream("GET", "/trio/download") as reply:
        assert settled(lambda: site.http.get("/trio/state").json()["sent"]) < 30
        assert sum(map(len, reply.iter_raw())) == 100 * MEGABYTE


def test_a_socket_needs_the_token_and_follows_its_key(site):
    assert refusal(site, "/two/echo").headers["www-authenticate"] == "Bearer"
    for key in "abcd":
        headers = TOKEN | {"x-routing-key": key}
        with site.connect("/two/echo", additional_headers=headers) as websocket:
            seen = ask(websocket)
            assert websocket.response.headers["x-request-id"]
        assert (seen["key"], seen["token"]) == (key, None)
        assert seen["pid"] == site.http.get("/two/state", headers=headers).json()["pid"]


def test_sockets_spread_over_the_replicas_and_get_a_close_code_when_one_dies(site):
    with ExitStack() as stack:
        sockets = [stack.enter_context(site.connect("/two/echo", additional_headers=TOKEN)) for _ in range(8)]
        pids = [ask(each)["pid"] for each in sockets]
        assert 3 <= pids.count(pids[0]) <= 5
        os.kill(pids[0], signal.SIGKILL)
        for each, pid in zip(sockets, pids, strict=True):
            assert close_code(each) == 1011 if pid == pids[0] else ask(each)["pid"] == pid


@pytest.mark.parametrize(
    ("path", "status"),
    [("/nothing", 404), ("/-/ready", 404), ("/quick/undecided", 504), ("/trio/overloaded", 503)],
)
def test_a_handshake_that_fails_gets_the_usual_error(site, path, status):
    response = refusal(site, path)
    assert response.status_code == json.loads(response.body)["status"] == status


def test_request_timeout_spares_an_open_socket_and_ends_a_handler_that_outlives_its_own(site):
    with site.connect("/quick/echo") as websocket:
        with site.connect("/quick/push?tag=deaf"):
            pass
        until(lambda: site.noted("deaf ended"))
        assert ask(websocket)["text"] == "hi"


def test_open_sockets_count_for_autoscaling(site, shared_cluster):
    def scaled():
        status = on_cluster(shared_cluster, lambda cluster: cluster.status())
        return next(each for each in status.deployments if each.name == "scaled")

    site.deploy(name="scaled", route="/scaled", replicas=runtime.Autoscale(1, 2, target=2))
    with ExitStack() as stack:
        for _ in range(12):
            stack.enter_context(site.connect("/scaled/echo"))
        until(lambda: len(scaled().replicas) == 2)


def test_a_rollout_lets_sockets_and_uploads_go_on_and_then_closes_with_1012(site):
    options = {"name": "rolled", "route": "/rolled", "drain_timeout": 3}
    site.deploy("first", **options)
    with (
        site.connect("/rolled/echo?tag=rolled") as talker,
        site.connect("/rolled/push?tag=listener") as listener,
        posting(site, "/rolled/upload", "Content-Length: 2") as upload,
        ThreadPoolExecutor(1) as pool,
    ):
        upload.sendall(b"a")
        rollout = pool.submit(site.deploy, "second", **options)
        until(lambda: all(site.http.get("/rolled/state").json()["label"] == "second" for _ in range(12)))
        assert ask(talker)["label"] == "first"
        upload.sendall(b"b")
        assert upload.recv(1000).endswith(b"\r\n\r\n2")
        assert close_code(talker) == close_code(listener) == 1012
        rollout.result()
    assert all(map(site.noted, ["rolled closed with 1012", "listener ended", "first shut down"]))


def test_a_request_that_outlives_its_client_is_cancelled_at_request_timeout(site):
    with posting(site, "/quick/hang?tag=orphan", "Content-Length: 0"):
        until(lambda: site.noted("orphan started"))
    until(lambda: site.noted("orphan cancelled"))


def test_a_slow_app_gets_504_and_is_cancelled(site):
    assert site.http.post("/quick/hang?tag=slow").status_code == 504
    until(lambda: site.noted("slow cancelled"))


def test_an_upload_may_take_longer_than_request_timeout_but_not_stall(site):
    def slowly():
        for _ in range(20):
            time.sleep(0.04)
            yield b"x"

    assert site.http.post("/quick/upload", content=slowly()).json() == 20
    with posting(site, "/quick/upload?tag=stalled", "Content-Length: 9") as raw:
        assert raw.recv(1000).startswith(b"HTTP/1.1 408")
    until(lambda: site.noted("stalled disconnected"))


def test_stalled_uploads_take_neither_the_turn_nor_the_places(site):
    with ExitStack() as stack:
        for number in range(10):
            stack.enter_context(posting(site, f"/asyncio/upload?tag={number}", "Content-Length: 9"))
        until(lambda: all(site.noted(f"{number} started") for number in range(10)))
        assert site.http.get("/asyncio/state").status_code == 200


def test_a_body_over_the_limit_is_413_however_it_is_framed(site):
    with posting(site, "/trio/upload", f"Content-Length: {65 * MEGABYTE}") as raw:
        assert raw.recv(1000).startswith(b"HTTP/1.1 413")
    assert site.http.post("/trio/upload?tag=huge", content=iter([bytes(MEGABYTE)] * 65)).status_code == 413
    until(lambda: site.noted("huge disconnected"))


@both_loops
def test_an_overload_is_503_unless_the_app_answers_it_itself(site, route):
    for query in "", "?in_group=1":
        reply = site.http.get(f"{route}/overloaded{query}")
        assert (reply.status_code, reply.headers["retry-after"]) == (503, "1")
    reply = site.http.get(f"{route}/handled/")
    assert (reply.status_code, reply.text) == (500, "my own page")


def test_a_route_that_needs_asyncio_logs_the_remedy(site, shared_cluster):
    assert site.http.get("/asyncio/needs-asyncio").status_code == 200
    assert site.http.get("/trio/needs-asyncio").status_code == 500
    until(lambda: 'loop="asyncio"' in ingress_log(shared_cluster))


@pytest.mark.parametrize("cls", [DjangoOnTrio, StartsOnAsyncio])
def test_an_app_that_plainly_needs_asyncio_fails_its_deploy_with_the_remedy(site, shared_cluster, cls):
    with pytest.raises(actors.SpawnFailed, match='loop="asyncio"'):
        on_cluster(shared_cluster, lambda cluster: cluster.deploy(cls, route="/wrong"))


@pytest.mark.parametrize(("cls", "remedy"), [(Wsgi, "WsgiToAsgi"), (RoutesInItsBody, r"\(self.hello\)")])
def test_an_app_that_could_not_answer_fails_its_deploy_with_the_remedy(site, shared_cluster, cls, remedy):
    with pytest.raises(actors.SpawnFailed, match=remedy):
        on_cluster(shared_cluster, lambda cluster: cluster.deploy(cls, route="/wrong"))
