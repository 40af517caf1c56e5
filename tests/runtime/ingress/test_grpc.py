import importlib
import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import actors
import runtime
from actors.wire import interface_of
from runtime.client.serving._exposing import expose
from tests.clusters import eventually, ingress_pids, open_rig, sigkill, wait_gone
from tests.runtime.ingress.support import client_for, ingress_log, on_cluster, serving, until

HERE = Path(__file__).parent


class Client:
    def __init__(self, process, address):
        self._process = process
        self._address = address

    def begin(self, method, fields, **options):
        call = {"address": self._address, "method": method, "fields": fields, **options}
        print(json.dumps(call), file=self._process.stdin, flush=True)

    def read(self):
        return json.loads(self._process.stdout.readline())

    def finish(self):
        """The remaining answers and the status's code. The rest of the status is kept as `last`."""
        answers = []
        while not isinstance(line := self.read(), dict):
            answers.append(line)
        self.last = line
        return answers, line["code"]

    def call(self, method, fields, **options):
        self.begin(method, fields, **options)
        return self.finish()


@pytest.fixture(scope="module")
def generated(tmp_path_factory):
    folder = tmp_path_factory.mktemp("generated")
    protoc = [
        sys.executable,
        "-m",
        "grpc_tools.protoc",
        f"-I{HERE}",
        f"--python_out={folder}",
        "greeter.proto",
    ]
    subprocess.run(protoc, check=True)
    return folder


@pytest.fixture(scope="module")
def greeter(generated):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(generated)
        yield importlib.import_module("tests.runtime.ingress.greeter")


@pytest.fixture(scope="module")
def status(shared_cluster, greeter):
    with serving(
        shared_cluster,
        (greeter.Greeter, {"grpc": True, "route": "/greeter"}),
        (greeter.Vault, {"grpc": True, "bearer_token": "sesame"}),
    ) as status:
        yield status


@pytest.fixture(scope="module")
def client(status, generated):
    with subprocess.Popen(
        [sys.executable, HERE / "grpc_client.py"],
        env=os.environ | {"PYTHONPATH": str(generated)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        yield Client(process, status.grpc_address)


@pytest.fixture(scope="module")
def http(status):
    with client_for(status.http_url) as http:
        yield http


def wait_traced(http, entry):
    until(lambda: entry in http.post("/greeter/trace").json())


def test_every_node_answers_on_loopback(client, status, shared_cluster):
    async def ask_cluster(cluster):
        return cluster.grpc_address

    assert on_cluster(shared_cluster, ask_cluster) == status.grpc_address
    for node in status.nodes:
        assert node.grpc_address.startswith("127.0.0.1:")
        answer = client.call("demo.Greeter/Greet", {"name": "Zoë"}, address=node.grpc_address)
        assert answer == (["hello Zoë"], "OK")


def test_metadata_and_request_ids(client):
    metadata = {"greeting": "hej", "x-request-id": "mine-2"}
    assert client.call("demo.Greeter/Greet", {"name": "du"}, metadata=metadata) == (["hej du"], "OK")
    assert client.last["x-request-id"] == "mine-2"


@pytest.mark.parametrize("value", [bytes(range(256)), "é".encode(), b"\xe9", b"text"])
def test_binary_metadata_keeps_its_bytes(client, value):
    answer = client.call("demo.Greeter/Greet", {"then": "show bytes"}, metadata={"seal-bin": value.hex()})
    assert answer == ([value.hex()], "OK")


def test_streams_and_batches(client):
    assert client.call("demo.Greeter/Spell", {"name": "abc" * 40}) == (list("abc" * 40), "OK")
    assert client.call("demo.Greeter/Spell", {}) == ([], "OK")
    assert client.call("demo.Greeter/Shout", {"name": "abc"}) == (["ABC"], "OK")


@pytest.mark.parametrize(
    ("then", "code"),
    [
        ("raise", "INTERNAL"),
        ("mistype", "INTERNAL"),
        ("overload", "UNAVAILABLE"),
        ("404", "NOT_FOUND"),
        ("403", "PERMISSION_DENIED"),
        ("418", "FAILED_PRECONDITION"),
    ],
)
def test_status_codes(client, then, code):
    assert client.call("demo.Greeter/Greet", {"then": then}) == ([], code)
    assert "hunter2" not in client.last["details"] and client.last["x-request-id"]


def test_a_long_message_does_not_spoil_its_status(client):
    assert client.call("demo.Greeter/Greet", {"name": "🙂\n" * 5000, "then": "404"}) == ([], "NOT_FOUND")
    assert client.last["details"].startswith("🙂\n🙂")


def test_a_malformed_message_and_an_unknown_method(client):
    assert client.call("demo.Greeter/Greet", {}, raw="ffffff") == ([], "INVALID_ARGUMENT")
    assert client.call("demo.Greeter/Collect", {}) == ([], "UNIMPLEMENTED")


def test_a_stream_that_fails_does_not_end_well(client):
    assert client.call("demo.Greeter/Spell", {"name": "ab", "then": "raise"}) == (["a", "b"], "INTERNAL")


def test_a_deadline_cancels_the_handler(client, http):
    answer = client.call("demo.Greeter/Greet", {"name": "late", "then": "hang"}, timeout=1)
    assert answer == ([], "DEADLINE_EXCEEDED")
    wait_traced(http, "late cancelled")


def test_cancelling_a_stream_cancels_its_producer(client, http):
    assert client.call("demo.Greeter/Spell", {"name": "c", "then": "hang"}, take=1) == (["c"], "CANCELLED")
    wait_traced(http, "c cancelled")


def test_a_bearer_token(client):
    for metadata in ({}, {"authorization": "Bearer barley"}):
        assert client.call("demo.Vault/Open", {}, metadata=metadata) == ([], "UNAUTHENTICATED")
    assert client.call("demo.Vault/Open", {}, metadata={"authorization": "Bearer sesame"}) == (["gold"], "OK")


def test_health_checks(client):
    for service in ("", "demo.Greeter"):
        assert client.call("grpc.health.v1.Health/Check", {"service": service}) == (["SERVING"], "OK")
    assert client.call("grpc.health.v1.Health/Check", {"service": "demo.Other"}) == ([], "NOT_FOUND")


def test_a_health_watch_follows_the_deployment(client, shared_cluster, greeter):
    async def undeploy_and_deploy(cluster):
        await cluster.undeploy("Vault")
        await cluster.deploy(greeter.Vault, grpc=True, bearer_token="sesame")

    client.begin("grpc.health.v1.Health/Watch", {"service": "demo.Vault"}, take=3)
    assert client.read() == "SERVING"
    on_cluster(shared_cluster, undeploy_and_deploy)
    assert client.finish() == (["SERVICE_UNKNOWN", "SERVING"], "CANCELLED")


def test_a_stream_whose_replica_is_killed_is_aborted(client, http):
    pid = http.post("/greeter/pid").json()
    client.begin("demo.Greeter/Spell", {"name": "k", "then": "hang"})
    assert client.read() == "k"
    sigkill(pid)
    assert client.finish() == ([], "ABORTED")
    assert client.call("demo.Greeter/Greet", {"name": "again"}) == (["hello again"], "OK")


async def test_the_port_survives_the_ingresses_and_a_stop_ends_watches(client, greeter, tmp_path, no_leaks):
    count = 2 if sys.platform == "linux" else 1
    async with open_rig(tmp_path, {"CPU": 1}, ingress_processes=count) as rig, rig.connect() as cluster:
        await cluster.deploy(greeter.Vault, grpc=True)

        def opens():
            return client.call("demo.Vault/Open", {}, address=cluster.grpc_address) == (["gold"], "OK")

        assert opens()
        ingresses = await ingress_pids(cluster)
        assert len(ingresses) == count
        for ingress in ingresses:
            ports = {each.laddr.port for each in psutil.Process(ingress).net_connections() if not each.raddr}
            assert int(cluster.grpc_address.rpartition(":")[2]) in ports
            sigkill(ingress)
        await wait_gone(*ingresses)
        await eventually(opens)

        client.begin("grpc.health.v1.Health/Watch", {}, address=cluster.grpc_address)
        assert client.read() == "SERVING"
        rig.nodes[0].terminate()
        assert client.finish() == (["NOT_SERVING"], "OK")
        assert await rig.nodes[0].wait() == 0


async def test_a_stopping_node_cuts_a_stream_at_its_drain_timeout(client, greeter, tmp_path, no_leaks):
    async with open_rig(tmp_path, {"CPU": 1}) as rig, rig.connect() as cluster:
        await cluster.deploy(greeter.Greeter, grpc=True, drain_timeout=0.1)
        forwarded = {"address": cluster.grpc_address, "metadata": {"x-forwarded-for": "203.0.113.7"}}
        client.begin("demo.Greeter/Spell", {"name": "a", "then": "hang"}, **forwarded)
        assert client.read() == "a"
        rig.nodes[0].terminate()
        assert client.finish() == ([], "ABORTED")
        assert "the node stopped" in client.last["details"]
        assert await rig.nodes[0].wait() == 0
        assert "203.0.113.7" in ingress_log(rig)


def test_one_method_has_one_deployment(status, shared_cluster, greeter):
    with pytest.raises(actors.NameTaken, match="demo.Vault/Open"):
        on_cluster(shared_cluster, lambda cluster: cluster.deploy(greeter.Vault, name="other", grpc=True))


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("Greeter/Greet", "start the name with the .proto file's package"),
        ("demo.Greeter/Wave", "are Greet, Spell"),
        ("demo.Greeter/Spell", "@actors.stream"),
        ("demo.Greeter/Collect", "an async iterator"),
        ("demo.Greeter/Greet", "must take one argument"),
    ],
)
def test_a_method_is_checked_against_the_service(greeter, name, advice):
    class Wrong(actors.Actor):
        @runtime.grpc_method(name)
        async def method(self, first, second): ...

    with pytest.raises(ValueError, match=advice):
        expose(interface_of(Wrong), None, grpc=True)
