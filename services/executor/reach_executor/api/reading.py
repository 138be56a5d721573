"""Gets, lists and follows tasks."""

import time
from functools import partial

from agentreach.v1 import executor_pb2
from agentreach.wire.errors import ReachError
from agentreach.wire.limits import MAX_POLL_WAIT_MS
from reach_executor.api.lookup import PEER_TIMEOUT_S, PEER_WAIT_MS, Asker, Lookup, Peer
from reach_executor.core import messages
from reach_executor.core.task import AnyEvent, Task
from reach_executor.live import Live
from reach_executor.store import queries

DEFAULT_PAGE = 100
MAX_PAGE = 1_000


class _Wait:
    def __init__(self, wait_ms: int) -> None:
        self._until = time.monotonic() + min(wait_ms, MAX_POLL_WAIT_MS) / 1000

    @property
    def left_s(self) -> float:
        return max(0.0, self._until - time.monotonic())

    @property
    def for_peer_ms(self) -> int:
        return min(PEER_WAIT_MS, int(self.left_s * 1000) + 1)


class Reading:
    def __init__(self, lookup: Lookup) -> None:
        self._lookup = lookup

    async def answer(
        self, request: executor_pb2.GetTaskRequest, asker: Asker
    ) -> Task | executor_pb2.Task:
        task = await self.get(request.task_id, request.wait_ms, asker)
        if not request.whole_output:
            return task
        if not isinstance(task, Task) and task.output_truncated:  # It has just ended at a peer.
            task = await self.get(request.task_id, 0, asker)
        return messages.task_message(task, whole=True) if isinstance(task, Task) else task

    async def get(self, task_id: str, wait_ms: int, asker: Asker) -> Task | executor_pb2.Task:
        wait = _Wait(wait_ms)
        asked_before: set[str] | None = None

        async def ask(peer: Peer) -> executor_pb2.GetTaskResponse:
            request = executor_pb2.GetTaskRequest(task_id=task_id, wait_ms=wait.for_peer_ms)
            return await peer.stub.GetTask(request, metadata=peer.metadata, timeout=PEER_TIMEOUT_S)

        while True:
            found = await self._lookup.visible(task_id, asker)
            if isinstance(found, Live):
                assert found.committed is not None
                if not found.committed.ended_at_us and wait.left_s:
                    await found.wait(wait.left_s, on_any_event=False)
                return found.committed
            if found.task.ended_at_us:
                return await self._lookup.with_output(found.task, asker)
            asked_before = found.task.question_ids if asked_before is None else asked_before
            if not wait.left_s or found.task.question_ids - asked_before:
                return found.task
            answer = await self._lookup.at_owner(found, asker, ask)
            if answer and answer.task.ended_at_ms:
                return answer.task

    async def events(
        self, task_id: str, after: int, wait_ms: int, asker: Asker
    ) -> executor_pb2.ReadEventsResponse:
        wait = _Wait(wait_ms)

        async def ask(peer: Peer) -> executor_pb2.ReadEventsResponse:
            request = executor_pb2.ReadEventsRequest(
                task_id=task_id, after_sequence=after, wait_ms=wait.for_peer_ms
            )
            metadata = peer.metadata
            return await peer.stub.ReadEvents(request, metadata=metadata, timeout=PEER_TIMEOUT_S)

        while True:
            found = await self._lookup.visible(task_id, asker)
            task = found.committed if isinstance(found, Live) else found.task
            assert task is not None
            if after > task.sequence:
                message = f"task {task_id} has {task.sequence} events, so none follows {after}"
                raise ReachError("INVALID_ARGUMENT", message)
            if after < task.sequence or task.ended_at_us or not wait.left_s:
                events = await self._events_after(found, task, after, asker)
                last = events[-1].sequence if events else after
                finished = bool(task.ended_at_us) and last == task.sequence
                limit = task.handling.max_output_len
                return messages.events_page(events, finished=finished, max_output_len=limit)
            if isinstance(found, Live):
                await found.wait(wait.left_s, on_any_event=True)
            elif (answer := await self._lookup.at_owner(found, asker, ask)) and answer.events:
                return answer

    async def list_tasks(
        self, request: executor_pb2.ListTasksRequest, asker: Asker
    ) -> executor_pb2.ListTasksResponse:
        if "\0" in request.caller + request.skill + request.page_token:
            raise ReachError("INVALID_ARGUMENT", "a filter holds a NUL character")
        limit = min(request.page_size or DEFAULT_PAGE, MAX_PAGE)
        query = partial(
            queries.newest,
            viewer=asker.caller,
            caller=request.caller,
            skill=request.skill,
            state=request.state,
            before_id=request.page_token,
            limit=limit + 1,
        )
        tasks = await self._lookup.read(asker, query)
        return executor_pb2.ListTasksResponse(
            tasks=map(messages.task_message, tasks[:limit]),
            next_page_token=tasks[limit - 1].id if len(tasks) > limit else "",
        )

    async def _events_after(
        self, found: Live | queries.Stored, task: Task, after: int, asker: Asker
    ) -> list[AnyEvent]:
        if after == task.sequence:
            return []
        if isinstance(found, Live) and (events := found.events_after(after)):
            return events
        query = partial(queries.events_after, task_id=task.id, sequence=after)
        # The store can be a moment ahead of `task`, and a cursor must never be.
        stored = await self._lookup.read(asker, query)
        return [event for event in stored if event.sequence <= task.sequence]
