"""Checks what an agent reports, and turns it into an input. Agents are not trusted."""

import re
from itertools import islice

from agentreach.v1 import agent_pb2, common_pb2
from agentreach.wire import jsontext
from agentreach.wire.errors import ReachError
from agentreach.wire.limits import (
    MAX_CHECKPOINT_BYTES,
    MAX_CHUNK_BYTES,
    MAX_PAYLOAD_BYTES,
    MAX_TEXT_CHARS,
    check_size,
)
from reach_executor.core import inputs
from reach_executor.core.task import Failure
from reach_model.outputs import normalized
from reach_model.plan import Handling
from reach_model.schemas import compile_schema

MAX_ERROR_DETAILS = 16
_REASON = re.compile(r"[A-Z][A-Z0-9_]{0,63}")
_REFUSALS = {
    agent_pb2.REFUSAL_BUSY: "is busy",
    agent_pb2.REFUSAL_NOT_RECEIVED: "never received the attempt",
}


def to_input(
    report: agent_pb2.Report, attempt: int, output_schema: str, handling: Handling | None = None
) -> inputs.AboutAttempt:
    kind, sequence = report.WhichOneof("body"), report.sequence
    try:
        if kind == "output_json":
            output = _checked_json("output", report.output_json, MAX_PAYLOAD_BYTES)
            if handling and handling.normalize_output:
                output = normalized(output, compile_schema(output_schema or "true"))
            if output_schema:
                _check_schema(output_schema, output)
            return inputs.Output(attempt, sequence, output)
        if kind == "chunk":
            check_size("chunk", text := report.chunk, MAX_CHUNK_BYTES)
            return inputs.Emitted(attempt, sequence, text)
        if kind == "checkpoint_json":
            saved = _checked_json("checkpoint", report.checkpoint_json, MAX_CHECKPOINT_BYTES)
            return inputs.Checkpoint(attempt, sequence, saved)
    except ReachError as error:
        reason = "TOO_LARGE" if error.reason == "TOO_LARGE" else "INVALID_OUTPUT"
        return inputs.Misbehaved(attempt, sequence, Failure(reason, error.message))
    if kind == "progress":
        fraction = min(report.progress.fraction, 1.0) if report.progress.fraction > 0 else 0.0
        message = report.progress.message[:MAX_TEXT_CHARS]
        return inputs.Progress(attempt, sequence, fraction, message)
    if kind == "retracted":
        return inputs.Retract(attempt, sequence, report.retracted)
    if kind == "error":
        return inputs.Raised(attempt, sequence, _failure(report.error))
    if kind == "refusal":
        why = _REFUSALS.get(report.refusal, "is not taking tasks")
        return inputs.NotStarted(attempt, why, report.refusal == agent_pb2.REFUSAL_BUSY)
    return inputs.Found(attempt)


def _checked_json(what: str, text: str, limit: int) -> str:
    check_size(what, text, limit)
    jsontext.check(text := text or "null", what)
    return text


def _check_schema(schema: str, output: str) -> None:
    if problem := compile_schema(schema).problem(jsontext.loads(output, "output")):
        raise ReachError("INVALID_OUTPUT", f"the output does not fit its schema: {problem}")


def _failure(error: common_pb2.Error) -> Failure:
    details = islice(sorted(error.details.items()), MAX_ERROR_DETAILS)
    return Failure(
        error.reason if _REASON.fullmatch(error.reason) else "SKILL_ERROR",
        error.message[:MAX_TEXT_CHARS] or "the skill failed",
        {name[:64]: value[:MAX_TEXT_CHARS] for name, value in details},
        error.retryable,
        error.retry_after_ms,
    )
