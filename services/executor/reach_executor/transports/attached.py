"""Agents that dial in and keep a stream open."""

import asyncio
import time
from contextlib import suppress
from functools import partial

from agentreach.v1 import agent_pb2, executor_pb2
from agentreach.wire.batcher import Batcher
from agentreach.wire.errors import ReachError
from agentreach.wire.ids import now_ms
from agentreach.wire.limits import MAX_HISTORY_BYTES
from agentreach.wire.tasks import first_to_end
from reach_executor.core import inputs, messages, records, reports
from reach_executor.core.fleet import Fleet
from reach_executor.core.task import Attempt, Task, WorkerId
from reach_executor.engine import Engine
from reach_executor.journal import Journal
from reach_executor.live import Live
from reach_executor.scheduler import Scheduler
from reach_executor.store import chain_queries, queries
from reach_model.identity import Caller
from reach_model.skills import check_name
from reach_server.rpc import Stream
from reach_server.sql import Database

# Lets an agent whose stream only blinked keep an attempt that would otherwise move on.
RECONNECT_MS = 300
# An acknowledgement waits this long for a dispatch to travel with, which saves a message a task.
ACK_DELAY_S = 0.02
UNAVAILABLE_MS = 500  # an agent that refused for another reason than load is left alone this long
MAX_STRAYS = 1_000  # looked up for one message

AttachStream = Stream[executor_pb2.AttachRequest, executor_pb2.AttachResponse]
# The name of a field of AttachResponse and the values of one element; None asks for a message.
_Item = tuple[str, messages.Fields] | None


class _Link:
    def __init__(self, worker: WorkerId, stream: AttachStream) -> None:
        self.worker = worker
        self.outgoing: Batcher[_Item] = Batcher()
        self._stream = stream
        self._acks: dict[tuple[str, int], int] = {}
        self._ack_timer: asyncio.TimerHandle | None = None

    def send_ref(self, field: str, task_id: str, attempt: int) -> None:
        self.outgoing.put((field, {"task_id": task_id, "attempt": attempt}))

    def acknowledge(self, acks: dict[tuple[str, int], int], *, at_once: bool) -> None:
        self._acks.update(acks)
        if at_once:
            self.outgoing.put(None)
        elif self._ack_timer is None:
            self._ack_timer = asyncio.get_running_loop().call_later(ACK_DELAY_S, self._flush_acks)

    def _flush_acks(self) -> None:
        self._ack_timer = None
        if self._acks:
            self.outgoing.put(None)

    async def write(self, items: list[_Item]) -> None:
        response = executor_pb2.AttachResponse()
        add_ack = response.acks.add
        for (task_id, attempt), sequence in self._acks.items():
            add_ack(task_id=task_id, attempt=attempt, sequence=sequence)
        self._acks.clear()
        for item in items:
            if item is not None:
                getattr(response, item[0]).add(**item[1])
        await self._stream.write(response)


class Attached:
    def __init__(
        self,
        engine: Engine,
        fleet: Fleet,
        scheduler: Scheduler,
        journal: Journal,
        database: Database,
    ) -> None:
        self._engine = engine
        self._fleet = fleet
        self._scheduler = scheduler
        self._journal = journal
        self._database = database
        self._links: dict[WorkerId, _Link] = {}

    def dispatch(self, live: Live, payload_json: str) -> None:
        attempt = live.task.attempt
        assert attempt is not None
        if link := self._links.get(attempt.worker):
            fields = messages.dispatch_fields(live.task, payload_json, now_ms())
            size = len(payload_json) + len(live.task.checkpoint_json)
            size += MAX_HISTORY_BYTES if live.task.history else 0
            link.outgoing.put(("dispatches", fields), size + len(live.task.request.context_json))
        else:
            self._engine.apply(live, inputs.NotStarted(attempt.number, "has disconnected"))

    def abort(self, task_id: str, attempt: Attempt) -> None:
        if link := self._links.get(attempt.worker):
            link.send_ref("cancels", task_id, attempt.number)

    def recall(self, live: Live, grace_ms: int) -> None:
        """Counts the attempt as missing until its agent says that it still has it."""
        if attempt := live.task.running_attempt:
            self._engine.apply(live, inputs.Missing(attempt.number, grace_ms))
            if link := self._links.get(attempt.worker):
                link.send_ref("recalls", live.task.id, attempt.number)

    async def serve(self, stream: AttachStream, caller: Caller) -> None:
        requests = aiter(stream)
        hello = await anext(requests, None)
        if hello is None:
            return
        check_name("instance_id in the first request", hello.instance_id)
        link = _Link((caller.subject, hello.instance_id), stream)

        async def read() -> None:
            await self._receive(link, hello)
            async for request in requests:
                await self._receive(link, request)

        self._connect(link)
        try:
            await first_to_end(read(), link.outgoing.run(link.write))
        finally:
            self._disconnect(link)

    def _connect(self, link: _Link) -> None:
        self._links[link.worker] = link
        worker = self._fleet[link.worker]
        worker.attached, worker.refused_as_busy, worker.down_until_ms = True, False, 0
        link.outgoing.put(None)
        for live in self._engine.slots.running_on(link.worker):
            assert live.task.attempt is not None
            link.send_ref("recalls", live.task.id, live.task.attempt.number)
        self._scheduler.pump_soon()

    def _disconnect(self, link: _Link) -> None:
        if self._links.get(link.worker) is link:
            del self._links[link.worker]
            self._fleet[link.worker].attached = False
            for live in self._engine.slots.running_on(link.worker):
                self.recall(live, RECONNECT_MS)
            self._scheduler.pump_soon()

    async def _receive(self, link: _Link, request: executor_pb2.AttachRequest) -> None:
        engine = self._engine
        if engine.stopped:
            return
        acks: dict[tuple[str, int], int] = {}
        strays: dict[tuple[str, int], agent_pb2.Report | None] = {}
        for report in request.reports:
            task_id, number = key = report.task_id, report.attempt
            live = engine.live.get(task_id)
            attempt = live and live.task.running_attempt
            if not (
                live and attempt and attempt.number == number and attempt.worker == link.worker
            ):
                strays[key] = report
                continue
            happening = reports.to_input(
                report, number, attempt.output_schema_json, attempt.handling
            )
            if isinstance(happening, inputs.Reported):
                acks[key] = max(happening.sequence, attempt.reported)
            elif isinstance(happening, inputs.NotStarted):
                self._note_refusal(link, report)
            engine.apply(live, happening)
        # After the refusals, because the same message may carry both.
        if request.has_room:
            self._fleet[link.worker].refused_as_busy = False
            self._scheduler.pump_soon()
        self._scheduler.pump_if_due()
        if acks:
            # An agent that streams is waiting for room in its buffer.
            at_once = len(request.reports) > 2 * len(acks)
            self._journal.put(partial(link.acknowledge, acks, at_once=at_once))
        for orphan in request.orphans:
            strays.setdefault((orphan.task_id, orphan.attempt), None)
        if strays:
            await self._settle_strays(link, strays)
        elif not request.reports and not request.has_room and not request.instance_id:
            link.outgoing.put(None)
        await self._journal.room()

    def _note_refusal(self, link: _Link, report: agent_pb2.Report) -> None:
        worker = self._fleet[link.worker]
        if report.refusal == agent_pb2.REFUSAL_BUSY:
            worker.refused_as_busy = True
        elif report.refusal != agent_pb2.REFUSAL_NOT_RECEIVED:
            worker.down_until_ms = now_ms() + UNAVAILABLE_MS

    async def _settle_strays(
        self, link: _Link, strays: dict[tuple[str, int], agent_pb2.Report | None]
    ) -> None:
        """Answers for attempts that are not running here, going by what is committed."""
        await self._journal.flush()
        stops: list[tuple[str, int, str]] = []
        for (task_id, number), report in list(strays.items())[:MAX_STRAYS]:
            if report is not None and report.HasField("refusal"):
                continue
            with suppress(ReachError):
                task = await self._committed(task_id)
                attempt = task.attempt if task else None
                is_latest = attempt is not None and attempt.number == number
                if task and is_latest and task.running_attempt:
                    continue  # Its owner will recall it.
                if task and report is not None and (number, link.worker) in task.unsettled:
                    stops += _stop_in(report, task)
                if report is not None and report.stopped:
                    continue
                if report is not None:
                    link.acknowledge({(task_id, number): report.sequence}, at_once=False)
                    if task and attempt and not (is_latest and attempt.answered):
                        self._audit_late(link.worker, task, report)
                link.send_ref("cancels", task_id, number)
        if stops:
            with suppress(ReachError):  # A person can still confirm it.
                await self._database.write(partial(chain_queries.note_stops, stopped=stops))

    async def _committed(self, task_id: str) -> Task | None:
        if live := self._engine.find(task_id):
            return live.committed
        stored = await self._database.read(partial(queries.by_id, task_id=task_id))
        return stored and stored.task

    def _audit_late(self, worker: WorkerId, task: Task, report: agent_pb2.Report) -> None:
        assert task.attempt is not None
        if worker != task.attempt.worker and worker not in task.tried:
            return
        late = reports.to_input(report, report.attempt, "")
        if isinstance(late, inputs.Output | inputs.Raised):
            result = late.output_json if isinstance(late, inputs.Output) else late.failure
            now_us = time.time_ns() // 1000
            record = records.late_result(task, worker[0], report.attempt, result, now_us)
            self._journal.put(record, record.ByteSize())


def _stop_in(report: agent_pb2.Report, task: Task) -> list[tuple[str, int, str]]:
    """A late result also shows that the attempt has stopped."""
    if report.WhichOneof("body") not in ("stopped", "output_json", "error"):
        return []
    late = reports.to_input(report, report.attempt, "", task.handling)
    return [(task.id, report.attempt, late.output_json if isinstance(late, inputs.Output) else "")]
