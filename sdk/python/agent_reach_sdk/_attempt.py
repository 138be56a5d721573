"""One attempt that this process holds, and the reports that it owes."""

import asyncio
from tempfile import TemporaryDirectory
from typing import Any

from agent_reach_sdk._commands import brief
from agent_reach_sdk._link import log
from agent_reach_sdk._streams import Stream
from agentreach.v1.agent_pb2 import Dispatch, Report
from agentreach.v1.common_pb2 import Error
from agentreach.v1.executor_pb2 import AttachRequest
from agentreach.wire import jsontext
from agentreach.wire.errors import CallError, ReachError
from agentreach.wire.limits import MAX_PAYLOAD_BYTES, MAX_TIMEOUT_MS, MIB, check_size

REPORT_OVERHEAD_BYTES = 256
# Unacknowledged reports of one attempt: a handler waits at the first, and fails at the second.
BACKLOG_BYTES = 4 * MIB
MAX_BACKLOG_BYTES = 64 * MIB
MAX_ERROR_DETAILS = 16

Key = tuple[str, int]
AttachStream = Stream[Report | AttachRequest]
Outcome = tuple[Report, int]


class Attempt:
    """Belongs to the loop. A handler's thread only reads it, and adds to `made_bytes`."""

    __slots__ = (
        "acked_bytes",
        "cancelled",
        "dispatch",
        "ended",
        "has_slot",
        "key",
        "made_bytes",
        "nested_waits",
        "scratch",
        "sequence",
        "started",
        "stream",
        "task",
        "unacked",
        "waiters",
    )

    def __init__(self, key: Key, dispatch: Dispatch, stream: AttachStream) -> None:
        self.key = key
        self.dispatch = dispatch
        self.stream: AttachStream | None = stream  # None while it is an orphan
        self.task: asyncio.Task[None] | None = None
        self.unacked: list[Outcome] = []
        self.waiters: list[asyncio.Future[Any]] = []
        self.sequence = self.made_bytes = self.acked_bytes = self.nested_waits = 0
        self.started = self.ended = self.cancelled = False
        self.has_slot = True
        self.scratch: TemporaryDirectory[str] | None = None  # for its downloads

    def report(self, report: Report, size: int) -> None:
        if self.ended or self.cancelled:
            return
        self.number(report)
        self.unacked.append((report, size))
        if self.stream is not None:
            self.stream.outgoing.put(report, size)

    def number(self, report: Report) -> None:
        report.task_id, report.attempt = self.key
        report.sequence = self.sequence = self.sequence + 1

    def acknowledge(self, sequence: int) -> None:
        if self.ended and sequence >= self.sequence:
            self.unacked.clear()
        elif (count := len(self.unacked) - max(self.sequence - sequence, 0)) > 0:
            self.acked_bytes += sum(size for _, size in self.unacked[:count])
            del self.unacked[:count]
        if self.waiters:
            self.wake()

    def move_to(self, stream: AttachStream) -> None:
        self.stream = stream
        stream.outgoing.put(Report(task_id=self.key[0], attempt=self.key[1], running=True))
        for report, size in self.unacked:
            stream.outgoing.put(report, size)

    def cancel(self) -> None:
        self.cancelled = True
        self.unacked.clear()
        # A task cancelled before its first step would skip its clean-up; it sees the flag instead.
        if self.task is not None and self.started:
            self.task.cancel()
        self.wake()

    def changed(self) -> asyncio.Future[None]:
        """Done at the next acknowledgement or cancel, or when it gets its slot back."""
        self.waiters = [waiter for waiter in self.waiters if not waiter.done()]
        self.waiters.append(waiter := asyncio.get_running_loop().create_future())
        return waiter

    def wake(self) -> None:
        waiters, self.waiters = self.waiters, []
        for waiter in waiters:
            if not waiter.done():
                waiter.set_result(None)

    async def drain(self) -> None:
        while self.made_bytes - self.acked_bytes > BACKLOG_BYTES:
            self.check_live()
            await self.changed()

    def check_live(self) -> None:
        if self.cancelled:
            raise ReachError("CANCELLED", f"this attempt at task {self.key[0]} was cancelled")
        if self.ended:
            raise ReachError("STALE_ATTEMPT", f"the handler of task {self.key[0]} has returned")

    def succeeded(self, output: object) -> Outcome | None:
        try:
            text = jsontext.dumps(output, "output")
            check_size("output", text, MAX_PAYLOAD_BYTES)
        except Exception as error:  # A value's own serializer may raise anything.
            if not isinstance(error, ReachError):
                return self.failed(ReachError("INVALID_OUTPUT", _describe(error)))
            reason = "TOO_LARGE" if error.reason == "TOO_LARGE" else "INVALID_OUTPUT"
            return self.failed(ReachError(reason, error.message))
        return Report(output_json=text), len(text)

    def failed(self, error: BaseException) -> Outcome | None:
        """None for a handler that stopped because it was told to."""
        if isinstance(error, ReachError):
            if self.cancelled and error.reason == "CANCELLED":
                return None
            try:
                return Report(error=_declared(error)), 0
            except Exception:  # Its fields can hold anything; it is then an exception like others.
                pass
        elif self.cancelled and isinstance(error, asyncio.CancelledError):
            return None
        log.error("skill %s failed in task %s", self.dispatch.skill, self.key[0], exc_info=error)
        details = {"type": brief(type(error).__name__)}
        return Report(
            error=Error(reason="SKILL_ERROR", message=_describe(error), details=details)
        ), 0


def _declared(error: ReachError) -> Error:
    details = list(error.details_from_handler.items())[:MAX_ERROR_DETAILS]
    # That a nested call may be repeated does not mean that the handler around it may.
    own = not isinstance(error, CallError)
    return Error(
        reason=brief(error.reason),
        message=brief(error.message),
        details={brief(key): brief(value) for key, value in details},
        retryable=own and bool(error.retryable),
        retry_after_ms=min(max(int(error.retry_after_ms), 0), MAX_TIMEOUT_MS) if own else 0,
    )


def _describe(error: BaseException) -> str:
    try:
        return brief(f"{type(error).__name__}: {error}".removesuffix(": "))
    except Exception:
        return type(error).__name__
