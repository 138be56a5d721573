"""Tells metrics, the log and the trace collector what became of tasks. No payload gets there."""

import asyncio
import time
from contextlib import suppress

from reach_executor import metrics
from reach_executor.core import spans
from reach_executor.core.task import Failure, Task
from reach_server import logs, tracing

# Refusals that an operator can do something about.
LOGGED_REASONS = ("UNKNOWN_SKILL", "ROUTE_DENIED", "POLICY_DENIED", "NO_PROVIDER", "TOO_MANY_CALLS")
FLUSH_S = 2.0


class Telemetry:
    def __init__(self, replica_id: str) -> None:
        self._exporter = tracing.Exporter(replica_id) if tracing.is_configured() else None
        self.sampler = self._exporter.samples if self._exporter else None

    def ended(self, task: Task) -> None:
        metrics.task_ended(task)
        if task.may_have_written and task.outcome_unknown:
            _log("outcome_unknown", task, reason=spans.reason_of(task.failure))
        if self._exporter and task.request.sampled:
            self._exporter.export(task.request.trace_id, spans.of_task(task))

    def moved_on(self, task: Task) -> None:
        """After a stretch was added to the task's past."""
        last = task.past[-1]
        if last.attempt and last.outcome != "busy":
            metrics.failed_over(task)
            _log("failover", task, cause=last.outcome, reason=last.reason)

    def refused(self, task: Task, failure: Failure) -> None:
        request = task.request
        metrics.REFUSALS.labels(failure.reason).inc()
        if failure.reason in LOGGED_REASONS:
            logs.frequent_warning(
                "call_refused",
                trace_id=request.trace_id,
                **({"parent_task_id": request.origin.parent_id} if request.origin else {}),
                caller=request.caller.subject,
                skill=task.skill,
                reason=failure.reason,
            )
        if self._exporter and request.sampled and request.parent_span_id:
            span = spans.of_refusal(task, failure, time.time_ns() // 1000)
            self._exporter.export(request.trace_id, [span])

    async def flush(self) -> None:
        if self._exporter:
            with suppress(TimeoutError):
                await asyncio.wait_for(asyncio.to_thread(self._exporter.flush), FLUSH_S)


def _log(event: str, task: Task, **fields: object) -> None:
    if attempt := task.attempt:
        fields |= {"agent_id": attempt.worker[0], "attempt": attempt.number}
    ids = {"trace_id": task.request.trace_id, "task_id": task.id}
    logs.frequent_warning(event, **ids, skill=task.skill, **fields)
