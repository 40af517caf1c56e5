"""gRPC's client and bidirectional streams, and its reflection, with grpcio's client and with grpcurl."""

import importlib
import json
import os
import shutil
import subprocess
import sys
import uuid
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

import actors
import runtime
from actors.wire import interface_of
from runtime.client.serving._exposing import expose
from tests.clusters import sigkill
from tests.manual import ROOT, examples
from tests.runtime.ingress.support import client_for, on_cluster, serving, until
from tests.runtime.ingress.test_grpc import HERE, generated, greeter  # noqa: F401

LISTENERS = ["TrioListener", "AsyncioListener"]
SHOP_PROTO = """syntax = "proto3";
package shop;
import "google/protobuf/timestamp.proto";
service Shop { rpc Echo(Order) returns (Order); }
message Order { google.protobuf.Timestamp due = 1; }
"""
SHOP = """import actors, runtime
from greeter_pb2 import Order

class Shop(actors.Actor):
    @runtime.grpc_method("shop.Shop/Echo")
    async def echo(self, order: Order) -> Order:
        return order
"""


@pytest.fixture(scope="module")
def listeners(greeter):  # noqa: F811
    return importlib.import_module("tests.runtime.ingress.listeners")


@pytest.fixture(scope="module")
def status(shared_cluster, listeners, greeter):  # noqa: F811
    with serving(
        shared_cluster,
        *((getattr(listeners, name), {"grpc": True, "route": f"/{name}"}) for name in LISTENERS),
        (greeter.Vault, {"grpc": True, "bearer_token": "sesame"}),
    ) as status:
        yield status


@pytest.fixture(scope="module")
def http(status):
    with client_for(status.http_url) as http:
        yield http


class Call:
    """Its methods are the functions of streaming_client.py."""

    def __init__(self, process):
        self.id = uuid.uuid4().hex
        self._process = process

    def __getattr__(self, name):
        return partial(self._order, name)

    def _order(self, function, /, **options):
        print(json.dumps([function, self.id, options]), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())


@pytest.fixture(scope="module")
def begin(status, generated):  # noqa: F811
    def begin(listener, method, *messages, **options):
        call = Call(process)
        call.begin(address=status.grpc_address, method=f"/demo.{listener}/{method}", **options)
        for message in messages:
            call.send(**message)
        return call

    command, env = [sys.executable, HERE / "streaming_client.py"], os.environ | {"PYTHONPATH": str(generated)}
    with subprocess.Popen(
        command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        yield begin


def fate_of(http, listener, call, after="started"):
    def latest():
        trace = [each.split()[1] for each in http.post(f"/{listener}/trace").json() if call.id in each]
        return trace and trace[-1] != after and trace[-1]

    return until(latest)


@pytest.mark.parametrize("listener", LISTENERS)
@pytest.mark.parametrize(
    ("method", "messages", "answers", "code"),
    [
        ("Collect", [{"name": "a"}, {}, {"name": "ë" * 500_000}], ["a++" + "ë" * 10], "OK"),
        ("Collect", [], ["nothing"], "OK"),
        ("Collect", [{"name": "a"}, {"then": "raise"}], [], "INTERNAL"),
        ("Collect", [{"name": "a"}, {"raw": "ffffff"}], [], "INVALID_ARGUMENT"),
        ("Chat", [{"name": "a"}, {}, {"name": "b"}], ["A", "", "B"], "OK"),
        ("Chat", [], [], "OK"),
        ("Chat", [{"name": "a"}, {"then": "raise"}], ["A"], "INTERNAL"),
        ("Chat", [{"name": "a"}, {"then": "mistype"}], ["A"], "INTERNAL"),
    ],
)
def test_whole_calls(begin, listener, method, messages, answers, code):
    call = begin(listener, method, *messages)
    call.end()
    assert call.finish() == [answers, code]


@pytest.mark.parametrize("listener", LISTENERS)
def test_a_method_may_answer_before_its_client_has_finished(begin, listener):
    assert begin(listener, "Collect", {"name": "a"}, {"then": "enough"}).finish() == [["a"], "OK"]


@pytest.mark.parametrize("listener", LISTENERS)
def test_chats_take_turns_in_an_actor_with_one_turn(begin, listener):
    calls = [begin(listener, "Chat") for _ in range(3)]
    for word in "ab":
        for call in calls:
            call.send(name=word)
            assert call.read() == word.upper()
    for call in calls:
        call.end()
        assert call.finish() == [[], "OK"]


@pytest.mark.parametrize("listener", LISTENERS)
@pytest.mark.parametrize("method", ["Collect", "Chat"])
def test_a_client_that_cancels_is_not_taken_for_one_that_has_finished(begin, http, listener, method):
    for _ in range(5):
        call = begin(listener, method, {"name": "half"})
        assert fate_of(http, listener, call, after=None) == "started"
        call.cancel()
        assert fate_of(http, listener, call) == "cancelled"
        call.finish()


@pytest.mark.parametrize("listener", LISTENERS)
def test_a_deadline_cancels_the_handler(begin, http, listener):
    call = begin(listener, "Chat", {"then": "hang"}, timeout=0.5)
    assert call.finish() == [[], "DEADLINE_EXCEEDED"]
    assert fate_of(http, listener, call) == "cancelled"


@pytest.mark.parametrize(("listener", "then"), [("TrioListener", "hang"), ("AsyncioListener", "")])
def test_a_side_that_does_not_read_holds_up_the_other(begin, http, listener, then):
    # Either the handler stops reading, or the client never reads its answers. grpcio's buffers take some MB.
    call = begin(listener, "Chat", {"then": then})
    assert call.flood(most=2000) < 1000
    call.cancel()
    assert fate_of(http, listener, call) == "cancelled"
    call.finish()


@pytest.fixture
def grpcurl(status):
    if not shutil.which("grpcurl"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("grpcurl is not on PATH")

    def grpcurl(*words, options=()):
        command = ["grpcurl", "-plaintext", "-max-time", "20", *options, status.grpc_address, *words]
        done = subprocess.run(command, capture_output=True, text=True, env={"PATH": os.environ["PATH"]})
        return done.stdout + done.stderr

    return grpcurl


def deploy_another_project(rig, folder, proto, source, name):
    """Its .proto file has the same name as the one that is already deployed."""
    (folder / "greeter.proto").write_text(proto)
    (folder / "greeter.py").write_text(source)
    env = os.environ | {"RUNTIME_ADDRESS": rig.url, "RUNTIME_TOKEN": rig.token}
    run = partial(subprocess.run, cwd=folder, env=env, check=True)
    run([sys.executable, "-m", "grpc_tools.protoc", "-I.", "--python_out=.", "greeter.proto"])
    run([sys.executable, "-m", "runtime", "deploy", f"greeter.py:{name}", "--grpc"])


def test_reflection_and_streams_with_grpcurl(grpcurl, shared_cluster, tmp_path):
    deploy_another_project(shared_cluster, tmp_path, SHOP_PROTO, SHOP, "Shop")
    services = {"demo.TrioListener", "demo.AsyncioListener", "shop.Shop", "grpc.health.v1.Health"}
    services |= {f"grpc.reflection.{version}.ServerReflection" for version in ("v1", "v1alpha")}
    assert set(grpcurl("list").split()) == services
    token = ["-H", "authorization: Bearer sesame"]
    assert set(grpcurl("list", options=token).split()) == services | {"demo.Vault"}
    described = grpcurl("describe")
    assert all(f"{service} is a service" in described for service in services), described
    assert "rpc Chat ( stream .demo.Question ) returns ( stream .demo.Answer )" in described
    assert "not found" in grpcurl("describe", "demo.Missing").lower()

    questions = ["-d", '{"name": "a"} {"name": "b"}']
    assert json.loads(grpcurl("demo.TrioListener/Collect", options=questions)) == {"text": "a+b"}
    assert (
        "".join(grpcurl("demo.AsyncioListener/Chat", options=questions).split()) == '{"text":"A"}{"text":"B"}'
    )
    order = {"due": "2026-01-05T09:30:00Z"}
    assert json.loads(grpcurl("shop.Shop/Echo", options=["-d", json.dumps(order)])) == order
    assert json.loads(grpcurl("demo.Vault/Open", options=token)) == {"text": "gold"}
    assert json.loads(grpcurl("grpc.health.v1.Health/Check")) == {"status": "SERVING"}
    # grpcurl itself uses v1.
    older = "grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"
    assert "shop.Shop" in grpcurl(older, options=["-d", '{"list_services": ""}'])


def test_the_manuals_example(grpcurl, shared_cluster, tmp_path):
    page = (ROOT / "docs/guides/grpc.md").read_text()
    proto = page.partition("```protobuf")[2].partition("```")[0]
    deploy_another_project(shared_cluster, tmp_path, proto, *examples("guides/grpc.md"), "Greeter")
    output = grpcurl("demo.Greeter/Chat", options=["-d", '{"name": "Ada"} {"name": "Alan"}'])
    assert f"demo.Greeter/Chat\n{output}```" in page


def test_a_replica_that_dies_aborts_its_streams(begin, http):
    call = begin("AsyncioListener", "Chat", {"name": "a"})
    assert call.read() == "A"
    sigkill(http.post("/AsyncioListener/pid").json())
    assert call.finish() == [[], "ABORTED"]
    # This one is sent before there is a new replica, and loses none of its messages.
    call = begin("AsyncioListener", "Collect", {"name": "a"}, {"name": "b"})
    call.end()
    assert call.finish() == [["a+b"], "OK"]


def test_a_stream_outlasts_a_rollout_and_a_silent_one_times_out(begin, http, shared_cluster, listeners):
    def deploy(cluster):
        options = {"grpc": True, "route": "/TrioListener", "request_timeout": 1}
        return cluster.deploy(listeners.TrioListener, version="2", **options)

    def states():
        deployments = on_cluster(shared_cluster, lambda cluster: cluster.status()).deployments
        return [replica.state for each in deployments for replica in each.replicas]

    call = begin("TrioListener", "Chat", {"name": "before"})
    assert call.read() == "BEFORE"
    with ThreadPoolExecutor() as pool:
        rollout = pool.submit(on_cluster, shared_cluster, deploy)
        until(lambda: "draining" in states())
        call.send(name="during")
        call.end()
        assert call.finish() == [["DURING"], "OK"]
        rollout.result()
    silent = begin("TrioListener", "Chat")
    assert silent.finish() == [[], "DEADLINE_EXCEEDED"]
    assert fate_of(http, "TrioListener", silent) == "cancelled"


def test_a_method_that_takes_a_stream_is_checked(greeter):  # noqa: F811
    class Single(actors.Actor):
        @runtime.grpc_method("demo.TrioListener/Collect")
        async def collect(self, question: greeter.Question): ...

    class Blocking(actors.Actor):
        @runtime.grpc_method("demo.TrioListener/Collect")
        @actors.blocking
        def collect(self, questions: AsyncIterator[greeter.Question]): ...

    for cls, advice in (Single, r"write `question: AsyncIterator\[Question\]`"), (Blocking, "async def"):
        with pytest.raises(ValueError, match=advice):
            expose(interface_of(cls), None, grpc=True)
