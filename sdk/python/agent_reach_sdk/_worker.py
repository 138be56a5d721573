"""Runs what the executors dispatch, at most once, and holds each attempt until it is settled."""

import asyncio
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import partial

from agent_reach_sdk import _tracing
from agent_reach_sdk._attempt import AttachStream, Attempt, Key, Outcome
from agent_reach_sdk._blocking import Threads
from agent_reach_sdk._calls import Calls
from agent_reach_sdk._context import AsyncTaskContext, TaskContext
from agent_reach_sdk._handlers import Handler
from agent_reach_sdk._slots import Slots
from agentreach.v1 import agent_pb2
from agentreach.v1.agent_pb2 import AttemptRef, Dispatch, Report
from agentreach.v1.executor_pb2 import AttachResponse

SPARE_THREADS = 256  # kept idle when max_concurrency does not say how many are needed
REMEMBERED_ATTEMPTS = 20_000  # of each kind; a stray message is seconds late at most


class _Recent:
    """A set that keeps at least its newest REMEMBERED_ATTEMPTS keys, and at most twice that."""

    def __init__(self) -> None:
        self._new: set[Key] = set()
        self._old: set[Key] = set()

    def __contains__(self, key: Key) -> bool:
        return key in self._new or key in self._old

    def add(self, key: Key) -> None:
        if len(self._new) >= REMEMBERED_ATTEMPTS:
            self._old, self._new = self._new, set()
        self._new.add(key)


class Worker:
    def __init__(self, handlers: Mapping[str, Handler], calls: Calls, max_concurrency: int) -> None:
        self.streams: list[AttachStream] = []
        self.held: dict[Key, Attempt] = {}
        self.running: set[Attempt] = set()  # with those that are cancelled but have not stopped
        self.refused_at = 0.0
        self._handlers = handlers
        self._calls = calls
        self._loop = calls.link.loop
        self._slots = Slots(max_concurrency)
        self._threads = Threads(max_concurrency or SPARE_THREADS)
        self._accepting = False
        self._ran = _Recent()
        self._never_run = _Recent()

    def accept(self, accepting: bool) -> None:
        self._accepting = accepting
        if accepting:
            self._slots.announce_room()

    def receive(self, stream: AttachStream, response: AttachResponse) -> None:
        held = self.held
        for ack in response.acks:
            key = (ack.task_id, ack.attempt)
            if (attempt := held.get(key)) is not None:
                attempt.acknowledge(ack.sequence)
                if attempt.ended and not attempt.unacked:
                    del held[key]
        for dispatch in response.dispatches:
            self._start(stream, dispatch)
        for recall in response.recalls:
            self._recall(stream, (recall.task_id, recall.attempt))
        for cancel in response.cancels:
            self._cancel(stream, (cancel.task_id, cancel.attempt))

    def stream_ended(self, stream: AttachStream) -> None:
        self.streams = [other for other in self.streams if other is not stream]
        self._slots.refused.discard(stream)
        for attempt in (*self.held.values(), *self.running):
            if attempt.stream is stream:
                attempt.stream = None

    def orphans(self) -> list[AttemptRef]:
        return [
            AttemptRef(task_id=task_id, attempt=number)
            for (task_id, number), attempt in self.held.items()
            if attempt.stream is None
        ]

    def abandon(self) -> None:
        """Stops what still runs. The mesh treats it as it would the loss of the process."""
        for attempt in self.running:
            attempt.cancel()
        self.held.clear()
        self._threads.close()

    def _start(self, stream: AttachStream, dispatch: Dispatch) -> None:
        key = (dispatch.task_id, dispatch.attempt)
        if key in self.held or key in self._ran or key in self._never_run:
            return self._recall(stream, key)
        handler = self._handlers.get(dispatch.skill)
        if handler is None or not self._accepting:
            return self._refuse(stream, key, agent_pb2.REFUSAL_UNAVAILABLE)
        if self._slots.free <= 0:
            return self._refuse(stream, key, agent_pb2.REFUSAL_BUSY)
        attempt = Attempt(key, dispatch, stream)
        if handler.is_async:
            attempt.task = self._loop.create_task(self._run_async(handler, attempt))
        else:
            try:
                self._threads.start(partial(self._run_in_thread, handler, attempt))
            except RuntimeError:  # The system has no more threads to give.
                return self._refuse(stream, key, agent_pb2.REFUSAL_BUSY)
        self._slots.free -= 1
        self.held[key] = attempt
        self.running.add(attempt)
        self._ran.add(key)
        return None

    def _recall(self, stream: AttachStream, key: Key) -> None:
        if key in self.held:
            self.held[key].move_to(stream)
        # One that ran and is settled gets no answer: a refusal would let a write run again.
        elif key not in self._ran:
            self._refuse(stream, key, agent_pb2.REFUSAL_NOT_RECEIVED)

    def _cancel(self, stream: AttachStream, key: Key) -> None:
        """The mesh compensates a write only once it has heard that the attempt is over."""
        if (attempt := self.held.pop(key, None)) is not None:
            if attempt.ended and attempt.stream is None and attempt.unacked:
                stream.outgoing.put(*attempt.unacked[-1])  # Its result may never have arrived.
            attempt.cancel()
        elif key not in self._ran:
            self._never_run.add(key)
            stream.outgoing.put(Report(task_id=key[0], attempt=key[1], stopped=True))

    def _refuse(self, stream: AttachStream, key: Key, refusal: agent_pb2.Refusal.ValueType) -> None:
        self._never_run.add(key)
        self.refused_at = time.monotonic()
        if refusal != agent_pb2.REFUSAL_NOT_RECEIVED:
            self._slots.refused.add(stream)
        stream.outgoing.put(Report(task_id=key[0], attempt=key[1], refusal=refusal))

    async def _run_async(self, handler: Handler, attempt: Attempt) -> None:
        attempt.started = True
        try:
            if attempt.cancelled:
                raise asyncio.CancelledError
            ctx = None
            if handler.takes_context:
                ctx = AsyncTaskContext(attempt, self._calls, self._slots)
            if _tracing.API in sys.modules:
                _tracing.enter(attempt.dispatch.traceparent)
            outcome = attempt.succeeded(await handler.call(ctx, attempt.dispatch.payload_json))
        except (Exception, asyncio.CancelledError, SystemExit, BaseExceptionGroup) as error:
            outcome = attempt.failed(error)
        attempt.task = None
        self._finish(attempt, outcome)

    def _run_in_thread(self, handler: Handler, attempt: Attempt) -> None:
        try:
            attempt.check_live()
            ctx = TaskContext(attempt, self._calls, self._slots) if handler.takes_context else None
            if _tracing.API in sys.modules:
                _tracing.enter(attempt.dispatch.traceparent)
            outcome = attempt.succeeded(handler.call(ctx, attempt.dispatch.payload_json))
        except BaseException as error:
            outcome = attempt.failed(error)
        with suppress(RuntimeError):  # The agent's loop has ended meanwhile.
            self._loop.call_soon_threadsafe(self._finish_thread, attempt, outcome)

    def _finish_thread(self, attempt: Attempt, outcome: Outcome | None) -> None:
        self._threads.job_ended()
        self._finish(attempt, outcome)

    def _finish(self, attempt: Attempt, outcome: Outcome | None) -> None:
        if outcome is not None and not attempt.cancelled:
            attempt.report(*outcome)
        elif self.streams:  # Sent once, for the audit record and for a rollback.
            report, size = outcome or (Report(stopped=True), 0)
            attempt.number(report)
            (attempt.stream or self.streams[-1]).outgoing.put(report, size)
        attempt.ended = True
        if attempt.scratch is not None:
            self._loop.run_in_executor(None, attempt.scratch.cleanup)
        self.running.remove(attempt)
        self._slots.release(attempt)
        if attempt.waiters:
            attempt.wake()
