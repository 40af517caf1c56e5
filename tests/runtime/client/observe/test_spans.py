import http.server
import json
import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import pytest
import trio
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind, StatusCode

import actors
from actors.wire import tracing
from runtime.client.observe._spans import record_spans
from tests.clusters import eventually, open_rig
from tests.runtime.client.observe.cast import Front, Leaf

TRACE, PARENT = "ab" * 16, "cd" * 8


@pytest.fixture
def spans(monkeypatch):
    provider, exporter = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr("opentelemetry.trace.get_tracer_provider", lambda: provider)
    monkeypatch.setattr(tracing, "tracer", None)
    record_spans()
    return exporter.get_finished_spans


async def test_an_error_over_two_hops(spans):
    async with actors.open_supervisor() as supervisor:
        front = await supervisor.spawn(Front, await supervisor.spawn(Leaf))
        with actors.use_request_id("r1"), pytest.raises(ZeroDivisionError):
            await front.fail()
        handler, attempt, root = spans()
        assert await front.ids() != ["r1"] * 6
    assert [(each.name, each.kind) for each in (root, attempt, handler)] == [
        ("Front.fail", SpanKind.SERVER),
        ("Leaf.fail", SpanKind.CLIENT),
        ("Leaf.fail", SpanKind.SERVER),
    ]
    assert (root.parent, attempt.parent.span_id) == (None, root.context.span_id)
    assert handler.parent.span_id == attempt.context.span_id
    assert {(each.status.status_code, each.attributes["actors.request_id"]) for each in spans()[:3]} == {
        (StatusCode.ERROR, "r1")
    }
    assert "return 1 / by" in handler.events[0].attributes["exception.stacktrace"]
    later = spans()[3:]
    assert len(later) == 11 and len({each.context.trace_id for each in later} - {root.context.trace_id}) == 1
    assert {each.kind for each in later if each.name == "Leaf.note"} == {SpanKind.PRODUCER, SpanKind.CONSUMER}


@pytest.fixture
def received(monkeypatch):
    """An OTLP receiver for the workers, and the spans that it has had."""
    spans = []

    class Receiver(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            batch = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["content-length"])))
            spans.extend(
                span for each in batch.resource_spans for scope in each.scope_spans for span in scope.spans
            )
            self.send_response(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Receiver) as server:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "100")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        thread = threading.Thread(target=server.serve_forever, args=(0.05,))
        thread.start()
        yield spans
        server.shutdown()
        thread.join()


async def test_a_cluster_with_tracing_and_json_logs(received, tmp_path, monkeypatch, no_leaks):
    monkeypatch.setattr(tracing, "tracer", None)
    async with open_rig(tmp_path, {"CPU": 1}, tracing=True, json_logs=True) as rig, rig.connect() as cluster:
        async with actors.open_supervisor() as supervisor:
            await cluster.deploy(Front, await supervisor.spawn(Leaf), name="front", route="/front")
        async with httpx.AsyncClient(base_url=cluster.http_url, trust_env=False, timeout=60) as client:
            headers = {"traceparent": f"00-{TRACE}-{PARENT}-01", "x-request-id": "r9"}
            assert (await client.post("/front/task_id", headers=headers)).json() == "r9"
            assert (await client.post("/front/fail", headers={"x-request-id": "r10"})).status_code == 500

        def path():
            children = {each.parent_span_id.hex(): each for each in received if each.trace_id.hex() == TRACE}
            names, parent = [], PARENT
            while parent in children:
                names.append(children[parent].name)
                parent = children[parent].span_id.hex()
            return len(names) == 5 and names

        assert await eventually(path) == [
            "http front",
            "front.task_id",
            "Front.task_id",
            "Tasks.run",
            "task_id",
        ]

        def logged():
            lines = [line for log in rig.home.logs.glob("*.log") for line in log.read_text().splitlines()]
            return {(each["actor"], each["request_id"]) for each in map(json.loads, filter(is_record, lines))}

        await eventually(lambda: ("Ingress", "r10") in logged())
        assert "head" in dict(logged())


def is_record(line):
    return line.endswith("}") and '"logger"' in line


async def make_spans_and_stop(home, monkeypatch, port, protocol):
    """Only a worker's last export can send these spans. Returns what the workers have logged."""
    monkeypatch.setattr(tracing, "tracer", None)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{port}")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", protocol)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "600")
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "600000")
    for name in "NO_PROXY", "no_proxy":
        monkeypatch.setenv(name, "127.0.0.1")
    async with open_rig(home, {"CPU": 1}, tracing=True) as rig, rig.connect() as cluster:
        leaf = await cluster.spawn(Leaf)
        await leaf.note()
        await actors.stop(leaf)
    return "".join([await trio.Path(log).read_text() for log in rig.home.logs.glob("*.log")])


async def test_spans_can_go_by_grpc(tmp_path, monkeypatch, no_leaks):
    if not os.environ.get("CI"):
        pytest.importorskip("opentelemetry.exporter.otlp.proto.grpc")
    names = []

    class Collector(trace_service_pb2_grpc.TraceServiceServicer):
        def Export(self, batch, context):
            scopes = [scope for each in batch.resource_spans for scope in each.scope_spans]
            names.extend(span.name for scope in scopes for span in scope.spans)
            return ExportTraceServiceResponse()

    with ThreadPoolExecutor(1) as pool:
        server = grpc.server(pool)
        trace_service_pb2_grpc.add_TraceServiceServicer_to_server(Collector(), server)
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            await make_spans_and_stop(tmp_path, monkeypatch, port, "grpc")
        finally:
            server.stop(None).wait()
    assert "Leaf.note" in names


async def test_a_stopping_worker_gives_up_on_a_silent_collector(tmp_path, monkeypatch, no_leaks):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        logs = await make_spans_and_stop(tmp_path, monkeypatch, silent.getsockname()[1], "http/protobuf")
    assert "the collector did not take this worker's last spans" in logs
