"""deploy/kubernetes as written, under Kubernetes's own controllers, with each pod in a network namespace."""

import itertools
import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2_grpc import TraceServiceStub

from tests.e2e.shell import RUNTIME, open_shell, wait_until
from tests.kubernetes.control_plane import MANIFESTS, NAMESPACE
from tests.kubernetes.kubelet import keep_syncing
from tests.kubernetes.networked_kubelet import NetworkedKubelet
from tests.kubernetes.sockets import open_tunnel, request_from
from tests.manual import commands_in, examples, matches
from tests.postgres import open_postgres
from tests.storms.hosts import open_namespaces, why_no_namespaces

pytestmark = [
    pytest.mark.xdist_group("kubernetes"),
    pytest.mark.skipif(bool(why_no_namespaces()), reason=why_no_namespaces() or ""),
]

HEADS = ["head-0", "head-1"]
BUDGET = "/apis/policy/v1/namespaces/actors/poddisruptionbudgets/head"
SLICES = "/apis/discovery.k8s.io/v1/namespaces/actors/endpointslices"

TALLY = """
import dataclasses, os
import actors, runtime
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as pb

@dataclasses.dataclass
class Count:
    value: int = 0

class Tally(actors.Actor, keyed=True):
    state: Count

    @runtime.endpoint
    async def add(self) -> list[int]:
        self.state.value += 1
        return [self.state.value, os.getpid()]

class Sink(actors.Actor):
    @runtime.grpc_method("opentelemetry.proto.collector.trace.v1.TraceService/Export")
    async def export(self, request: pb.ExportTraceServiceRequest) -> pb.ExportTraceServiceResponse:
        return pb.ExportTraceServiceResponse(partial_success={"error_message": "heard"})
"""


@pytest.fixture
def site(plane, tmp_path):
    with ExitStack() as stack:
        machine, *hosts = stack.enter_context(open_namespaces(6))
        # There is no kubectl here, so this makes what the manual's commands would make.
        commands = examples("guides/kubernetes.md", "sh")[1]
        secret, key = re.search(r"DATABASE_URL.* secret generic (\S+) --from-file=(\w+)=", commands).groups()
        plane.create_secret(secret, **{key: stack.enter_context(open_postgres(host=machine)).url()})
        config, *names = re.search(r"create configmap (.*)", commands)[1].split(" --from-file=")
        files = {name: (MANIFESTS / name).read_text() for name in names}
        plane.create(f"{NAMESPACE}/configmaps", {"metadata": {"name": config}, "data": files})
        api = open_tunnel(machine, None, ("127.0.0.1", plane.port), listen_at=machine.address)
        kubelet = NetworkedKubelet(plane, tmp_path, machine, hosts, stack.enter_context(api))
        stack.enter_context(keep_syncing(kubelet))
        stack.enter_context(plane.open_controllers(tmp_path))
        yield SimpleNamespace(plane=plane, machine=machine, kubelet=kubelet)


def endpoints(plane, port_name):
    """Where kube-proxy would send a connection to the Service."""
    return sorted(
        (endpoint["addresses"][0], port["port"])
        for each in plane.get(f"{SLICES}?labelSelector=kubernetes.io/service-name=serve")["items"]
        for endpoint in each["endpoints"] or ()
        for port in each["ports"]
        if endpoint["conditions"]["ready"] and port["name"] == port_name
    )


def wait_for_both_heads(site):
    def can_spare_one():
        pods = site.plane.pods()
        assert all(pod["status"]["phase"] != "Failed" for pod in pods.values())
        is_settled = all(name in pods and "deletionTimestamp" not in pods[name]["metadata"] for name in HEADS)
        return is_settled and site.plane.get(BUDGET)["status"]["disruptionsAllowed"] == 1

    wait_until(can_spare_one)


@contextmanager
def open_traffic(site):
    """Yield the replies to requests that go through the Service, to each of its pods in turn."""
    replies, finished = [], threading.Event()

    def send():
        for turn in itertools.count():
            choices = endpoints(site.plane, "http")
            replies.append(request_from(site.machine, *choices[turn % len(choices)], "POST", "/tally/a/add"))
            if finished.wait(0.1):
                return

    with ThreadPoolExecutor(1) as pool:
        sending = pool.submit(send)
        try:
            yield replies
        finally:
            finished.set()
            sending.result()


@contextmanager
def open_laptop(site, folder):
    """Yield a way to run commands on a machine that has only `kubectl port-forward` to each head."""
    with ExitStack() as stack:
        [laptop], shell = stack.enter_context(open_namespaces(1)), stack.enter_context(open_shell(folder))
        tunnels = [open_tunnel(laptop, site.kubelet.hosts[name], ("127.0.0.1", 7420)) for name in HEADS]
        address = ",".join(f"ws://127.0.0.1:{stack.enter_context(each)}" for each in tunnels)
        (shell.folder / "tally.py").write_text(TALLY)
        variables = {"RUNTIME_ADDRESS": address, "RUNTIME_TOKEN": site.plane.cluster_token}
        yield lambda *arguments: shell.launch(*laptop.command(RUNTIME, *arguments), **variables).succeeds()


@pytest.mark.timeout(300)
def test_both_heads_are_evicted_in_turn_and_nothing_is_lost(site, tmp_path):
    plane, kubelet = site.plane, site.kubelet

    def ask(*arguments):
        return json.loads(kubelet.execute("head-0", "runtime", *arguments, "--json"))

    wait_for_both_heads(site)
    [(line, shown)] = commands_in(*examples("guides/kubernetes.md", "console"))
    wait_until(lambda: matches(shown, kubelet.execute("head-0", *line.partition(" -- ")[2].split())))
    for name, kind in itertools.product(HEADS, ["startupProbe", "livenessProbe"]):
        assert kubelet.probe(plane.pods()[name], kind)
    with open_laptop(site, tmp_path / "laptop") as run:
        run("deploy", "tally.py:Tally", "--name", "tally", "--route", "/tally")
        run("deploy", "tally.py:Sink", "--name", "sink", "--grpc")
        run("job", "submit", "--no-wait", "--", "sleep", "1000")
        leader = json.loads(run("status", "--json"))["head"]["address"].removeprefix("ws://").split(".")[0]
    wait_until(lambda: ask("job", "list")[0]["state"] == "running")
    [job], [node] = ask("job", "list"), plane.pods().keys() - set(HEADS)

    wait_until(lambda: len(endpoints(plane, "grpc")) == 3)
    for address in endpoints(plane, "grpc"):
        with (
            open_tunnel(None, site.machine, address) as port,
            grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel,
        ):
            reply = TraceServiceStub(channel).Export(
                ExportTraceServiceRequest(), wait_for_ready=True, timeout=30
            )
            assert reply.partial_success.error_message == "heard"

    with open_traffic(site) as replies:
        for name, other in itertools.permutations(sorted(HEADS, key=lambda each: each != leader)):
            evicted = kubelet.processes[name]
            assert plane.evict(name).status_code == 201
            refusal = plane.evict(other)
            assert refusal.status_code == 429 and "disruption budget" in refusal.text
            assert evicted.wait(90) == 0
            wait_until(lambda: kubelet.processes[name] is not evicted)  # noqa: B023
            wait_for_both_heads(site)

    assert {status for status, _ in replies} == {200}, replies
    counts, pids = zip(*(json.loads(body) for _, body in replies), strict=True)
    assert counts == tuple(range(1, len(replies) + 1))
    assert len(set(pids)) == 1
    assert plane.pods().keys() == {*HEADS, node}
    assert ask("job", "list") == [job]
    assert "new work" in kubelet.execute("head-1", "runtime", "job", "submit", "--", "echo", "new work")
