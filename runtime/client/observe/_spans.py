"""OpenTelemetry spans for calls, tasks and requests. Imported only if the `tracing` setting is on."""

import atexit
import logging
import os
import threading
from collections.abc import Callable
from importlib.metadata import entry_points
from time import perf_counter

from opentelemetry import context, trace
from opentelemetry.trace import SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from opentelemetry.util.types import Attributes

import actors
from actors import wire
from actors.wire import CalleeMethod, OutgoingCall, RequestTrace
from runtime.services._tasks import TaskRunnerService

_W3C = TraceContextTextMapPropagator()
_HEADERS = ("traceparent", "tracestate")
_LAST_EXPORT_SECONDS = 1.0


def record_spans() -> None:
    """Start recording spans through this process's tracer provider, even one that is set later."""
    wire.tracing.tracer = _Tracer()


def export_spans(service: str, node: str | None) -> None:
    """Give this process a provider that follows the OTEL_ variables, unless the user's code has set one."""
    if not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
        return
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    ours = Resource.create({"service.name": service, "process.pid": os.getpid(), "actors.node": node or ""})
    provider = TracerProvider(resource=ours.merge(OTELResourceDetector().detect()), shutdown_on_exit=False)
    for name in _exporter_names():
        found = entry_points(group="opentelemetry_traces_exporter", name=name)
        if not found:
            raise ImportError(f"no span exporter named {name!r} is installed")
        provider.add_span_processor(BatchSpanProcessor(found[name].load()()))
    trace.set_tracer_provider(provider)
    atexit.register(_shut_down_in_time, provider.shutdown)


def _shut_down_in_time(shut_down: Callable[[], None]) -> None:
    """The SDK would wait for a silent collector, and retry, for as long as the exporter's timeout allows."""
    thread = threading.Thread(target=shut_down, daemon=True)
    thread.start()
    thread.join(_LAST_EXPORT_SECONDS)
    if thread.is_alive():
        logging.getLogger("runtime").warning("the collector did not take this worker's last spans in time")


def _exporter_names() -> list[str]:
    general_protocol = os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL")
    protocol = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or general_protocol
    otlp = "otlp_proto_grpc" if protocol == "grpc" else "otlp_proto_http"
    names = [name.strip() for name in (os.environ.get("OTEL_TRACES_EXPORTER") or "otlp").split(",")]
    return [otlp if name == "otlp" else name for name in names if name not in ("none", "")]


class _Span:
    def __init__(self, span: trace.Span) -> None:
        self._span = span

    def end(self, outcome: str, error: BaseException | None) -> None:
        span = self._span
        span.set_attribute("actors.outcome", outcome)
        if error is not None and span.is_recording():
            name = error.type_name if isinstance(error, actors.RemoteError) else type(error).__name__
            span.set_attribute("error.type", name)
            span.set_status(StatusCode.ERROR, name)
            # A handler's traceback is recorded only once, in the span where it was raised.
            if not isinstance(error, actors.RemoteError):
                crash = actors.Crashed.from_error(error)
                details = {"type": name, "message": crash.message, "stacktrace": crash.traceback}
                span.add_event("exception", {f"exception.{key}": text for key, text in details.items()})
        span.end()

    def end_serving(self, name: str, status: int) -> None:
        self._span.update_name(name)
        self._span.set_attribute("http.response.status_code", status)
        if status >= 500:
            self._span.set_status(StatusCode.ERROR)
        self._span.end()


class _Tracer:
    def __init__(self) -> None:
        self._tracer = trace.get_tracer("trio-actors")

    def begin_serving(self, headers: dict[bytes, bytes]) -> _Span:
        carrier = {name: headers.get(name.encode(), b"").decode("latin-1") for name in _HEADERS}
        attributes = {"actors.request_id": actors.current_request_id() or ""}
        return self._enter("request", SpanKind.SERVER, carrier, attributes)

    def begin_attempt(self, attempt: OutgoingCall, sent: RequestTrace) -> tuple[_Span | None, RequestTrace]:
        id = wire.request_id_of(sent)
        # Without a current span, the handler's span is the root. So heartbeats and the like make no spans.
        if not trace.get_current_span().get_span_context().is_valid:
            return None, id
        channel = attempt.channel
        # The ingress calls a method by a name such as `http:embed`.
        method = attempt.message.name.rpartition(":")[2] or "app"
        span = self._tracer.start_span(
            f"{wire.metered_name(channel.label, channel.actor_id)}.{method}",
            kind=SpanKind.PRODUCER if attempt.kind == wire.TELL_REQUEST else SpanKind.CLIENT,
            attributes={"actors.request_id": id, "actors.actor": channel.label},
        )
        carrier: dict[str, str] = {}
        _W3C.inject(carrier, trace.set_span_in_context(span))
        return _Span(span), " ".join([id, *(carrier.get(name, "") for name in _HEADERS)])

    def begin_handling(
        self, cls: type, actor: str, method: CalleeMethod, sent: RequestTrace, arrived: float, is_tell: bool
    ) -> _Span | None:
        is_task = issubclass(cls, TaskRunnerService) and method.handler.function.__name__ == "run"
        if wire.is_framework_code(cls) and not is_task:
            return None
        attributes: dict[str, str | float] = {
            "actors.request_id": wire.request_id_of(sent),
            "actors.actor": actor,
            "actors.mailbox_seconds": perf_counter() - arrived,
        }
        carrier = dict(zip(_HEADERS, str(sent).split(" ", 2)[1:], strict=False))
        kind = SpanKind.CONSUMER if is_tell else SpanKind.SERVER
        return self._enter(method.label, kind, carrier, attributes)

    def rename_current(self, name: str) -> None:
        trace.get_current_span().update_name(name)

    def _enter(self, name: str, kind: SpanKind, carrier: dict[str, str], attributes: Attributes) -> _Span:
        parent = _W3C.extract(carrier, context.Context())
        span = self._tracer.start_span(name, parent, kind, attributes)
        context.attach(trace.set_span_in_context(span, parent))
        return _Span(span)
