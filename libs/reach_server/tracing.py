"""Exports finished spans by OTLP, as the standard OTEL_* variables say.

OpenTelemetry is imported only where an endpoint is set.
"""

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING

from agentreach.v1.trace_pb2 import Span
from agentreach.wire.errors import ReachError

if TYPE_CHECKING:
    from opentelemetry.sdk.trace.export import SpanExporter

_ATTRIBUTES = (
    "task_id",
    "parent_task_id",
    "skill",
    "caller",
    "attempt",
    "agent_id",
    "rule",
    "outcome",
    "outcome_unknown",
)


def _setting(name: str) -> str:
    specific, general = (f"OTEL_EXPORTER_OTLP_{part}{name}" for part in ("TRACES_", ""))
    return os.environ.get(specific) or os.environ.get(general, "")


def is_configured() -> bool:
    disabled = os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true"
    unwanted = os.environ.get("OTEL_TRACES_EXPORTER", "").lower() == "none"
    return bool(_setting("ENDPOINT")) and not (disabled or unwanted)


def _otlp_exporter() -> SpanExporter:
    protocol = _setting("PROTOCOL").lower() or "http/protobuf"
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        return over_grpc.OTLPSpanExporter()
    if protocol == "http/protobuf":
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

        return over_http.OTLPSpanExporter()
    message = f"OTEL_EXPORTER_OTLP_PROTOCOL must be http/protobuf or grpc, not {protocol!r}"
    raise ReachError("INVALID_ARGUMENT", message)


class Exporter:
    """Sends from a thread, and drops spans rather than wait for a slow collector."""

    def __init__(self, replica_id: str) -> None:
        from opentelemetry.sdk.resources import OTELResourceDetector, Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
        from opentelemetry.sdk.util.instrumentation import InstrumentationScope

        ours = Resource.create({"service.name": "agent-reach", "service.instance.id": replica_id})
        self._resource = ours.merge(OTELResourceDetector().detect())
        self._scope = InstrumentationScope("agent-reach")
        self._sampler = TracerProvider(shutdown_on_exit=False).sampler
        self._processor = BatchSpanProcessor(_otlp_exporter())

    def samples(self, trace_id: str) -> bool:
        """For a trace that begins in the mesh."""
        decision = self._sampler.should_sample(None, int(trace_id, 16), "").decision
        return decision.name == "RECORD_AND_SAMPLE"

    def export(self, trace_id: str, spans: Iterable[Span]) -> None:
        # A tracer would make ids of its own, and agents have already been told these.
        from opentelemetry.sdk.trace import ReadableSpan
        from opentelemetry.trace import SpanContext, SpanKind, Status, StatusCode, TraceFlags

        kinds = {"task": SpanKind.SERVER, "attempt": SpanKind.CLIENT}

        def context(span_id: str) -> SpanContext:
            flags = TraceFlags(TraceFlags.SAMPLED)
            return SpanContext(int(trace_id, 16), int(span_id, 16), False, flags)

        for span in spans:
            attributes = {
                f"reach.{name}": value for name in _ATTRIBUTES if (value := getattr(span, name))
            }
            status = Status()
            if span.error_reason:
                attributes["error.type"] = span.error_reason
                status = Status(StatusCode.ERROR, span.error_reason)
            finished = ReadableSpan(
                # The name in a refused call is whatever its caller asked for.
                "refused call" if span.outcome == "refused" else f"{span.kind} {span.skill}",
                context(span.span_id),
                context(span.parent_span_id) if span.parent_span_id else None,
                self._resource,
                attributes,
                kind=kinds.get(span.kind, SpanKind.INTERNAL),
                status=status,
                start_time=span.started_at_us * 1000,
                end_time=span.ended_at_us * 1000,
                instrumentation_scope=self._scope,
            )
            self._processor.on_end(finished)

    def flush(self) -> None:
        """Blocks for as long as the collector takes."""
        self._processor.force_flush()
