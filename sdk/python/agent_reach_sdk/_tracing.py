"""Joins the program's OpenTelemetry traces. Check that `API in sys.modules` before each use."""

# A program that has not imported this has no spans, and must not pay for the import.
API = "opentelemetry.trace"


def current_traceparent() -> str | None:
    from opentelemetry.trace import get_current_span

    span = get_current_span().get_span_context()
    if not span.is_valid:
        return None
    return f"00-{span.trace_id:032x}-{span.span_id:016x}-{span.trace_flags:02x}"


def enter(traceparent: str) -> None:
    """Makes this span the current one of a handler's task or thread, until the next replaces it."""
    from opentelemetry import context
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    context.attach(TraceContextTextMapPropagator().extract({"traceparent": traceparent}))
