"""Spans for a request, its placement, and its calls to the pool and the nodes. No prompt text."""

from collections.abc import Mapping

from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from router.core.books import TurnRecord
from router.core.placement import Choice
from router.telemetry import otlp

_PROPAGATOR = TraceContextTextMapPropagator()


class Trace:
    """One request's spans."""

    def __init__(self, tracer: Tracer, root: Span) -> None:
        self._tracer = tracer
        self._root = root

    def start(self, name: str, parent: Span | None = None, is_call: bool = False) -> Span:
        kind = SpanKind.CLIENT if is_call else SpanKind.INTERNAL
        return self._tracer.start_span(name, set_span_in_context(parent or self._root), kind)

    @staticmethod
    def header_line(span: Span) -> bytes:
        carrier: dict[str, str] = {}
        _PROPAGATOR.inject(carrier, set_span_in_context(span))
        return f"traceparent: {carrier['traceparent']}\r\n".encode() if carrier else b""

    @staticmethod
    def placed(span: Span, choice: Choice) -> None:
        span.set_attribute("kvhome.node", choice.node.name)
        span.set_attribute("kvhome.priced.nodes", [price.node for price in choice.prices])
        span.set_attribute("kvhome.priced.seconds", [price.total for price in choice.prices])

    @staticmethod
    def attempted(span: Span, node: str, status: int, reason: str) -> None:
        span.set_attribute("kvhome.node", node)
        _end(span, status, reason if reason != "cancelled" else "")

    def answered(self, record: TurnRecord) -> None:
        root = self._root
        root.update_name(f"{record.operation} {record.model}".strip())
        root.set_attribute("gen_ai.request.model", record.model)
        root.set_attribute("kvhome.node", record.node)
        root.set_attribute("kvhome.route", record.route)
        if record.cause:
            root.set_attribute("kvhome.break.cause", record.cause)
        if record.repaired:
            root.set_attribute("kvhome.repair.rules", record.repaired)
            root.set_attribute("kvhome.repair.saved_tokens", record.repair_saved_tokens)
            root.set_attribute("kvhome.repair.dry_run", record.repair_dry_run)
        if tokens := record.tokens:
            root.set_attribute("gen_ai.usage.input_tokens", sum(tokens))
            root.set_attribute("gen_ai.usage.output_tokens", record.output_tokens)
            root.set_attribute("gen_ai.usage.cache_read.input_tokens", tokens.cached + tokens.pool)
            root.set_attributes({f"kvhome.tokens.{k}": v for k, v in tokens._asdict().items()})

    def end(self, status: int) -> None:
        _end(self._root, status, "")


class Tracing:
    def __init__(self, endpoint: str | None, replica: str) -> None:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter

        exporter = OTLPSpanExporter(otlp.url(endpoint, "traces"), timeout=otlp.EXPORT_TIMEOUT_S)
        self._provider = TracerProvider(resource=otlp.resource(replica), shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("kvhome")

    def begin(self, headers: Mapping[str, str], method: str, operation: str) -> Trace:
        parent = _PROPAGATOR.extract({"traceparent": headers.get("traceparent", "")})
        attributes = {"http.request.method": method}
        if operation:
            attributes["gen_ai.operation.name"] = operation
        root = self._tracer.start_span(operation or method, parent, SpanKind.SERVER, attributes)
        return Trace(self._tracer, root)

    def close(self) -> None:
        """Blocks while the last spans are sent."""
        self._provider.shutdown()


def _end(span: Span, status: int, reason: str) -> None:
    if status:
        span.set_attribute("http.response.status_code", status)
    if reason or status >= 500:
        span.set_attribute("error.type", reason or str(status))
        span.set_status(StatusCode.ERROR)
    span.end()
