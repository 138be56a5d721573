"""The batched stream: many commands and replies in each message."""

import asyncio
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from agentreach.v1 import executor_pb2
from agentreach.wire.batcher import Batcher
from agentreach.wire.errors import ReachError
from agentreach.wire.tasks import first_to_end
from reach_executor.api.lookup import Asker
from reach_executor.api.reading import Reading
from reach_executor.api.submitting import SHUTTING_DOWN, Submitting
from reach_executor.core import messages
from reach_executor.core.task import Task
from reach_executor.journal import Journal
from reach_model.identity import Caller
from reach_server.rpc import Stream, as_reach_error, current_token

CONCURRENT_READS = 16
MAX_WAITING_COMMANDS = 50_000

SessionStream = Stream[executor_pb2.SessionRequest, executor_pb2.SessionResponse]
_Answer = Task | executor_pb2.Task | executor_pb2.ReadEventsResponse | ReachError


class Session:
    def __init__(
        self,
        stream: SessionStream,
        caller: Caller,
        submitting: Submitting,
        reading: Reading,
        journal: Journal,
    ) -> None:
        self._stream = stream
        self._submitting = submitting
        self._reading = reading
        self._journal = journal
        self._asker = Asker(caller, current_token.get(), self._turn)
        self._replies: Batcher[tuple[int, _Answer]] = Batcher()
        self._reads = asyncio.Semaphore(CONCURRENT_READS)
        self._waiting: set[asyncio.Task[None]] = set()
        self._unanswered = 0
        self._all_answered = asyncio.Event()
        self._closed = False

    async def run(self) -> None:
        try:
            await first_to_end(self._read(), self._replies.run(self._write))
        finally:
            self._closed = True
            for waiting in self._waiting:
                waiting.cancel()

    async def _read(self) -> None:
        caller, submit_at_once = self._asker.caller, self._submitting.submit_at_once
        async for request in self._stream:
            if self._submitting.draining:
                raise SHUTTING_DOWN.with_traceback(None)
            self._unanswered += len(request.commands)
            for command in request.commands:
                if not command.HasField("submit"):
                    self._spawn(command.id, self._answer(command))
                elif not submit_at_once(command.submit, caller, partial(self._submitted, command)):
                    self._submitted(command, None)
            await self._replies.room()
            if not self._journal.problem:
                await self._journal.room()
        # The client has no more commands, but may still want their replies.
        while self._unanswered:
            self._all_answered.clear()
            await self._all_answered.wait()

    def _submitted(self, command: executor_pb2.Command, outcome: Task | ReachError | None) -> None:
        if outcome is not None:
            self._reply(command.id, outcome)
        elif not self._closed:
            self._spawn(command.id, self._submitting.submit(command.submit, self._asker))

    async def _answer(self, command: executor_pb2.Command) -> _Answer:
        if command.HasField("get"):
            return await self._reading.answer(command.get, self._asker)
        if command.HasField("read"):
            read = command.read
            after = read.after_sequence
            return await self._reading.events(read.task_id, after, read.wait_ms, self._asker)
        raise ReachError("INVALID_ARGUMENT", "the command is empty, or newer than this executor")

    def _spawn(self, command_id: int, work: Coroutine[Any, Any, _Answer]) -> None:
        async def reply() -> None:
            try:
                self._reply(command_id, await work)
            except Exception as error:
                self._reply(command_id, as_reach_error(error, "Session"))

        if len(self._waiting) >= MAX_WAITING_COMMANDS:
            work.close()
            message = f"this session already has {MAX_WAITING_COMMANDS:,} commands waiting"
            self._reply(command_id, ReachError("OVERLOADED", message, retryable=True))
            return
        waiting = asyncio.create_task(reply())
        self._waiting.add(waiting)
        waiting.add_done_callback(self._waiting.discard)

    def _reply(self, command_id: int, answer: _Answer) -> None:
        if isinstance(answer, Task):
            size = len(answer.output_json)
        else:
            size = len(answer.message) if isinstance(answer, ReachError) else answer.ByteSize()
        self._replies.put((command_id, answer), size)

    async def _write(self, replies: list[tuple[int, _Answer]]) -> None:
        response = executor_pb2.SessionResponse()
        add = response.replies.add
        for command_id, answer in replies:
            if isinstance(answer, Task):
                add(id=command_id, task=messages.task_fields(answer))
            elif isinstance(answer, ReachError):
                add(id=command_id, error=answer.to_proto())
            elif isinstance(answer, executor_pb2.Task):
                add(id=command_id, task=answer)
            else:
                add(id=command_id, events=answer)
        await self._stream.write(response)
        self._unanswered -= len(replies)
        if not self._unanswered:
            self._all_answered.set()

    @asynccontextmanager
    async def _turn(self) -> AsyncIterator[None]:
        """Nothing more is loaded for a client that is not reading its replies."""
        async with self._reads:
            await self._replies.room()
            yield
