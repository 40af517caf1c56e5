"""The same app and the same bytes give the same result under uvicorn and behind the ingress."""

import socket
import subprocess
import sys
import uuid
from pathlib import Path

import pytest

from tests.runtime.ingress.oracle import apps, table
from tests.runtime.ingress.oracle.client import ROOT, Client
from tests.runtime.ingress.support import client_for, serving

_RUN_UVICORN = f"""
import socket, sys, uvicorn
config = uvicorn.Config("{apps.__name__}:make", factory=True, root_path="{ROOT}", log_level="critical")
uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])
"""


@pytest.fixture(scope="module")
def servers(shared_cluster):
    deployments = (apps.OnTrio, {"route": "/tri"}), (apps.OnAsyncio, {"route": "/aio"})
    with serving(shared_cluster, *deployments) as status, socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-c", _RUN_UVICORN, str(listener.fileno())]
        with (
            subprocess.Popen(command, pass_fds=[listener.fileno()], cwd=Path(__file__).parents[4]) as uvicorn,
            client_for(f"http://127.0.0.1:{listener.getsockname()[1]}") as plain,
            client_for(status.http_url) as ours,
        ):
            try:
                yield plain, ours
            finally:
                uvicorn.kill()


@pytest.fixture
def clients(servers):
    """uvicorn's client, and then those of the actors on asyncio and on Trio."""
    (plain, ours), case = servers, uuid.uuid4().hex
    return Client(plain, "", case), Client(ours, "/aio", case), Client(ours, "/tri", case)


@pytest.mark.parametrize("name", table.HTTP)
def test_a_request_goes_as_under_uvicorn(clients, name):
    oracle, *ours = clients[:2] if name.startswith("Django") else clients
    reply, events = oracle.play(table.HTTP[name])
    for client in ours:
        our_reply, our_events = client.play(table.HTTP[name])
        assert our_events == events
        assert our_reply == reply


@pytest.mark.parametrize("name", table.SOCKETS)
def test_a_websocket_goes_as_under_uvicorn(clients, name):
    oracle, *ours = clients
    expected = oracle.talk(*table.SOCKETS[name])
    for client in ours:
        assert client.talk(*table.SOCKETS[name]) == expected


@pytest.mark.parametrize("script", ["silent", "fail", "body-first", "bad-header"])
def test_an_app_that_fails_before_it_answers_gets_our_error_page(clients, script):
    (reply, events), *ours = [client.play([table.get(f"/raw/{script}")]) for client in clients]
    assert reply.endswith(b"Internal Server Error") or (script, reply) == ("bad-header", b"")
    for our_reply, our_events in ours:
        assert our_reply.startswith(b"HTTP/1.1 500") and b'"request_id"' in our_reply
        assert our_events == events


@pytest.mark.parametrize("script", ["silent", "fail-early", "send-early"])
def test_an_app_that_fails_in_a_handshake_gets_our_error_page(clients, script):
    (seen, events), *ours = [client.talk(f"/raw/ws-{script}", table.listen) for client in clients]
    for our_seen, our_events in ours:
        assert our_seen["status"] == seen["status"] == 500 and b'"request_id"' in our_seen["body"]
        assert our_events == events


def test_an_error_after_a_whole_reply_leaves_the_connection_open(clients):
    (reply, events), *ours = [
        client.play([table.get("/raw/after-end"), table.Noted("end")]) for client in clients
    ]
    assert reply.count(b"200 OK") == 1
    for our_reply, our_events in ours:
        assert our_reply.startswith(reply) and our_reply.count(b"200 OK") == 2
        assert our_events == events


def test_an_overload_that_django_does_not_handle_is_503(servers):
    plain, ours = servers
    assert plain.get("/django/overloaded/").status_code == 500
    reply = ours.get("/aio/django/overloaded/")
    assert (reply.status_code, reply.headers["retry-after"]) == (503, "1")
