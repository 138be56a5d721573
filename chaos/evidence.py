"""Reads what the mesh kept of a run: the task store directly, the audit trail through its API."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

import grpc
import psycopg

from agentreach.v1 import audit_pb2, executor_pb2
from agentreach.v1.audit_pb2_grpc import AuditServiceStub
from agentreach.v1.executor_pb2_grpc import ExecutorServiceStub
from agentreach.wire import jsontext
from chaos.cluster import RPC_TIMEOUT_S, Cluster, channel_to
from chaos.history import AuditRecord, Event, History, Outcome, StoredTask, read_notes
from chaos.processes import wait_for
from chaos.readings import crashes
from chaos.skills import CONFIRMATION
from reach_executor.core import task as core
from reach_executor.store.schema import decode_events, decode_task, restore_inputs

SETTLE_S = 60.0
AUDIT_TIMEOUT_S = 600.0


def count(database: str, rows: str) -> int:
    with psycopg.connect(database) as connection:
        [(number,)] = connection.execute(f"SELECT count(*) FROM {rows}")
    return int(number)


def collect(cluster: Cluster) -> History:
    def settled() -> bool:
        _confirm_stops(cluster)
        unfinished = count(cluster.database, "tasks WHERE ended_at_ms = 0")
        return not unfinished and not count(cluster.database, "audit_outbox")

    with suppress(TimeoutError):  # The checker names what is left.
        wait_for("the mesh to settle", settled, SETTLE_S, poll_s=0.5)
    history = read_notes(cluster.directory)
    with psycopg.connect(cluster.database) as connection:
        history.tasks = list(_tasks(connection))
        slots = connection.execute("SELECT name, task_id FROM slots")
        history.held_slots = [f"{name!r} of task {task_id}" for name, task_id in slots]
    cluster.wait_ready()
    with channel_to(cluster.mesh["audit"].address) as channel:
        audit = AuditServiceStub(channel)
        verdict = audit.Verify(audit_pb2.VerifyRequest(), AUDIT_TIMEOUT_S, cluster.admin)
        history.chain_problem = "" if verdict.intact else verdict.problem or "no reason given"
        for page in audit.Export(audit_pb2.ExportRequest(), AUDIT_TIMEOUT_S, cluster.admin):
            history.audit += map(_record, page.records)
    for log in sorted((cluster.directory / "logs").iterdir()):
        history.crashes += crashes(log)
    return history


def _confirm_stops(cluster: Cluster) -> None:
    """Plays the person who is asked whether a write has stopped, as each has by now."""
    with psycopg.connect(cluster.database) as connection:
        query = "SELECT id FROM tasks WHERE skill = %s AND ended_at_ms = 0"
        waiting = connection.execute(query, [CONFIRMATION]).fetchall()
    with channel_to(cluster.mesh["executor"].address) as channel:
        for (task_id,) in waiting:
            request = executor_pb2.DecideRequest(task_id=task_id, approve=True)
            with suppress(grpc.RpcError):  # It is tried again if it still waits.
                ExecutorServiceStub(channel).Decide(request, RPC_TIMEOUT_S, cluster.admin)


def _tasks(connection: psycopg.Connection) -> Iterator[StoredTask]:
    logs: dict[str, list[core.AnyEvent]] = defaultdict(list)
    inputs = {}
    pages = "SELECT task_id, events, inputs FROM task_log ORDER BY task_id, last_sequence"
    for task_id, page, first in connection.execute(pages):
        logs[task_id] += decode_events(page)
        if first:
            inputs[task_id] = first
    for (snapshot,) in connection.execute("SELECT snapshot FROM tasks"):
        task = decode_task(snapshot)
        restore_inputs(task, inputs[task.id])
        events = logs[task.id]
        last = events[-1] if events else None
        outcome = Outcome(
            core.STATE_NAMES[task.state],
            _output(last.output_json) if isinstance(last, core.StateChanged) else None,
            task.failure.reason if task.failure and task.state != core.SUCCEEDED else "",
            task.outcome_unknown,
        )
        attempt = task.attempt.number if task.attempt else 0
        payload = jsontext.loads(task.payload_json)
        operation = payload.get("operation") or payload["task_id"]
        yield StoredTask(task.id, operation, task.skill, attempt, outcome, [*map(_event, events)])


def _event(event: core.AnyEvent) -> Event:
    match event:
        case core.StateChanged():
            return Event(event.sequence, "state", core.STATE_NAMES[event.state])
        case core.AttemptStarted():
            return Event(event.sequence, "attempt", str(event.attempt))
        case core.Chunk():
            return Event(event.sequence, "chunk", event.text)
    return Event(event.sequence, "progress", "")


def _record(record: audit_pb2.Record) -> AuditRecord:
    output = _output(record.output_json)
    outcome = Outcome(record.outcome, output, record.error_reason, record.outcome_unknown)
    return AuditRecord(record.kind, record.task_id, record.attempt, outcome)


def _output(text: str) -> object:
    return jsontext.loads(text or "null")
