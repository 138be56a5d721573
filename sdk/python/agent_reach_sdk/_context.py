"""What a handler is given to report on its task and to make nested calls."""

import asyncio
import threading
from collections.abc import AsyncGenerator, AsyncIterator, Generator, Iterator
from contextlib import aclosing
from functools import cached_property
from pathlib import Path
from typing import Any

from agent_reach_sdk import _blocking, _commands, _files
from agent_reach_sdk._attempt import (
    BACKLOG_BYTES,
    MAX_BACKLOG_BYTES,
    REPORT_OVERHEAD_BYTES,
    Attempt,
)
from agent_reach_sdk._calls import Calls
from agent_reach_sdk._commands import DEFAULT_SYNC_WAIT_MS, Context
from agent_reach_sdk._events import Event, Turn
from agent_reach_sdk._files import File, Files, Source, StrPath
from agent_reach_sdk._handles import AsyncTask, Task
from agent_reach_sdk._nested import NestedLine
from agent_reach_sdk._questions import typed_answer
from agent_reach_sdk._slots import Slots
from agent_reach_sdk._transcript import Transcript
from agentreach.v1 import agent_pb2, executor_pb2, files_pb2
from agentreach.v1.agent_pb2 import Report
from agentreach.v1.files_pb2_grpc import FileServiceStub
from agentreach.wire import jsontext
from agentreach.wire.chunks import emit_all
from agentreach.wire.errors import ReachError
from agentreach.wire.limits import MAX_CHECKPOINT_BYTES, MAX_CHUNK_BYTES, check_size

_counting = threading.Lock()  # A handler may share its context among threads.


class _Context:
    def __init__(self, attempt: Attempt, calls: Calls, slots: Slots) -> None:
        self._attempt = attempt
        self._calls = calls
        self._slots = slots

    @property
    def task_id(self) -> str:
        """The same in every attempt: use it to make a side effect happen once."""
        return self._attempt.key[0]

    @property
    def attempt(self) -> int:
        return self._attempt.key[1]

    @property
    def caller(self) -> str:
        """The authenticated caller."""
        return self._attempt.dispatch.caller

    @property
    def origin(self) -> str:
        """Who started the outermost call."""
        return self._attempt.dispatch.origin or self.caller

    @cached_property
    def context(self) -> dict[str, Any]:
        """What the caller asserts; the mesh does not vouch for it."""
        context: dict[str, Any] = jsontext.loads(self._attempt.dispatch.context_json or "{}")
        return context

    @property
    def traceparent(self) -> str:
        return self._attempt.dispatch.traceparent

    @property
    def trace_id(self) -> str:
        return self.traceparent[3:35]

    @cached_property
    def last_checkpoint(self) -> Any:
        """What an earlier attempt last saved, or None."""
        return jsontext.loads(self._attempt.dispatch.checkpoint_json or "null")

    @property
    def session_id(self) -> str | None:
        """The caller's name for the conversation. Different callers may use the same."""
        return self._attempt.dispatch.session_id or None

    @cached_property
    def history(self) -> tuple[Turn, ...]:
        """The conversation's earlier turns, oldest first."""
        return tuple(
            Turn(turn.task_id, jsontext.loads(turn.payload_json), jsontext.loads(turn.output_json))
            for turn in self._attempt.dispatch.history
        )

    @cached_property
    def files(self) -> dict[str, File]:
        """What the caller passed, by name."""
        return _files.by_name(self._attempt.dispatch.files)

    @cached_property
    def attachments(self) -> dict[str, File]:
        """What this attempt and earlier ones have attached, by name."""
        return _files.by_name(self._attempt.dispatch.attachments)

    @property
    def cancelled(self) -> bool:
        return self._attempt.cancelled

    def progress(self, fraction: float, message: str = "") -> None:
        """Tells watchers how far the task is, from 0 to 1."""
        try:
            fraction = min(1.0, max(0.0, float(fraction)))
        except TypeError, ValueError:
            problem = f"progress takes a number from 0 to 1 first, not {fraction!r:.80}"
            raise ReachError("INVALID_ARGUMENT", problem) from None
        message = _commands.brief(message)
        progress = agent_pb2.Progress(fraction=fraction, message=message)
        self._report(Report(progress=progress), len(message))

    def emit(self, chunk: str) -> None:
        """Streams a piece of output, such as a token, to watchers."""
        try:
            if not isinstance(chunk, str):
                raise TypeError(f"it is a {type(chunk).__name__}")
            check_size("chunk", chunk, MAX_CHUNK_BYTES)
            report = Report(chunk=chunk)
        except (TypeError, ValueError) as error:
            raise ReachError("INVALID_ARGUMENT", f"a chunk must be text: {error}") from None
        self._report(report, len(chunk), chunk)

    def checkpoint(self, state: object) -> None:
        """Saves where a later attempt would start from. It does not wait for the commit."""
        text = jsontext.dumps(state, "checkpoint")
        check_size("checkpoint", text, MAX_CHECKPOINT_BYTES)
        self._report(Report(checkpoint_json=text), len(text))

    def _report(self, report: Report, size: int, own_chunk: str | None = None) -> None:
        attempt, loop = self._attempt, self._calls.link.loop
        attempt.check_live()
        size += REPORT_OVERHEAD_BYTES
        on_loop = asyncio._get_running_loop() is loop
        backlog = attempt.made_bytes - attempt.acked_bytes
        if on_loop and backlog > MAX_BACKLOG_BYTES:
            raise ReachError(
                "OVERLOADED",
                f"over {MAX_BACKLOG_BYTES:,} bytes of events are waiting for the mesh; "
                "call `await ctx.drain()` between them",
            )
        if not on_loop and backlog > BACKLOG_BYTES:
            _blocking.run(loop, attempt.drain())
        with _counting:
            attempt.made_bytes += size
        if on_loop:
            self._deliver(report, size, own_chunk)
        else:
            loop.call_soon_threadsafe(self._deliver, report, size, own_chunk)

    def _deliver(self, report: Report, size: int, own_chunk: str | None) -> None:
        self._attempt.report(report, size)
        if own_chunk is not None:
            self._transcript.note(own_chunk)

    @cached_property
    def _transcript(self) -> Transcript:
        return Transcript(self._attempt, self._report)

    @cached_property
    def _line(self) -> NestedLine:
        return NestedLine(self._attempt, self._calls, self._slots)

    async def _submit(
        self, *arguments: Any, session_id: str | None, files: Files
    ) -> executor_pb2.Task:
        token = self._attempt.dispatch.dispatch_token
        arguments += (None, token, session_id)
        command, size = _commands.submit(*arguments)
        if files is not None:
            self._attempt.check_live()
            command.submit.files.extend(await _files.references(self._calls.link, files))
        return await self._line.submit(command, size)

    async def _attach(self, source: Source, name: str | None) -> File:
        self._attempt.check_live()
        link, token = self._calls.link, self._attempt.dispatch.dispatch_token
        with _files.as_call():
            request = files_pb2.AttachFileRequest(
                dispatch_token=token, file=await _files.reference(link, source, name)
            )
            self._attempt.check_live()
            answer = await link.call_executor(lambda to: FileServiceStub(to).AttachFile, request)
        self.attachments[answer.file.name] = file = _files.from_proto(answer.file)
        return file

    async def _download(self, file: str | File, to: StrPath | None) -> Path:
        self._attempt.check_live()
        return await _files.download(self._calls.link, file, self.files, to or self._line.folder())

    async def _ask(self, text: str, schema: Any, timeout_ms: int | None) -> Any:
        async def put(wording: str, schema: Any) -> Any:
            schema_json = "" if schema is None else jsontext.dumps(schema, "schema")
            token = self._attempt.dispatch.dispatch_token
            question = _commands.question(wording, schema_json, timeout_ms, token)
            return await AsyncTask(self._line, await self._line.submit(*question)).wait_result()

        return await typed_answer(put, text, schema)


class TaskContext(_Context):
    """For a `def` handler. Once the task is cancelled, every call here raises CANCELLED."""

    def invoke_skill(
        self,
        skill: str,
        payload: object = None,
        *,
        context: Context = None,
        timeout_ms: int | None = None,
        idempotency_key: str | None = None,
        reason: str | None = None,
        version: str | None = None,
        sync_wait_ms: int = DEFAULT_SYNC_WAIT_MS,
        session_id: str | None = None,
        files: Files = None,
    ) -> Task:
        """A nested call. A later attempt that repeats it gets the same child task."""
        submit = self._submit(
            skill,
            payload,
            context,
            timeout_ms,
            idempotency_key,
            reason,
            version,
            sync_wait_ms,
            session_id=session_id,
            files=files,
        )
        task = _blocking.run(self._calls.link.loop, submit)
        return Task(self._line, task)

    def stream_skill(self, skill: str, payload: object = None, **options: Any) -> Iterator[Event]:
        """Takes the arguments of invoke_skill, and yields the child's events from the first."""
        return self.invoke_skill(skill, payload, **{**options, "sync_wait_ms": 0}).events()

    def forward(self, skill: str, payload: object = None, **options: Any) -> Any:
        """Calls a skill, streams its chunks as this task's own, and returns its output.

        If the child starts over or fails, its chunks are taken back.
        """
        child = self.invoke_skill(skill, payload, **{**options, "sync_wait_ms": 0})
        forwarding = self._transcript.forward(AsyncTask(self._line, child._task))
        return _blocking.run(self._calls.link.loop, forwarding)

    def ask(self, text: str, *, schema: Any = None, timeout_ms: int | None = None) -> Any:
        """Waits for the caller's answer, holding no slot. A later attempt gets the same one.

        `schema` is a JSON Schema as a dict, or a type, which the answer then has. Raises
        NO_ANSWER after `timeout_ms`, by default a day.
        """
        return _blocking.run(self._calls.link.loop, self._ask(text, schema, timeout_ms))

    def attach(self, source: Source, name: str | None = None) -> File:
        """Adds a path, or a File that this agent may read, to the task's files.

        It takes the place of one of the same name, even from an earlier attempt.
        """
        return _blocking.run(self._calls.link.loop, self._attach(source, name))

    def download(self, file: str | File, to: StrPath | None = None) -> Path:
        """Saves one of `files`, by default in a folder that goes when the handler returns."""
        return _blocking.run(self._calls.link.loop, self._download(file, to))

    def _stream(self, chunks: Generator[str, None, Any]) -> Any:
        self._transcript.keep_all = True
        if (returned := emit_all(chunks, self.emit)) is not None:
            return returned
        return _blocking.run(self._calls.link.loop, self._transcript.text())


class AsyncTaskContext(_Context):
    """For an `async def` handler, which is cancelled when its task is."""

    async def invoke_skill(
        self,
        skill: str,
        payload: object = None,
        *,
        context: Context = None,
        timeout_ms: int | None = None,
        idempotency_key: str | None = None,
        reason: str | None = None,
        version: str | None = None,
        sync_wait_ms: int = DEFAULT_SYNC_WAIT_MS,
        session_id: str | None = None,
        files: Files = None,
    ) -> AsyncTask:
        """A nested call. A later attempt that repeats it gets the same child task."""
        task = await self._submit(
            skill,
            payload,
            context,
            timeout_ms,
            idempotency_key,
            reason,
            version,
            sync_wait_ms,
            session_id=session_id,
            files=files,
        )
        return AsyncTask(self._line, task)

    async def stream_skill(
        self, skill: str, payload: object = None, **options: Any
    ) -> AsyncIterator[Event]:
        child = await self.invoke_skill(skill, payload, **{**options, "sync_wait_ms": 0})
        async for event in child.events():
            yield event

    async def forward(self, skill: str, payload: object = None, **options: Any) -> Any:
        child = await self.invoke_skill(skill, payload, **{**options, "sync_wait_ms": 0})
        return await self._transcript.forward(child)

    async def ask(self, text: str, *, schema: Any = None, timeout_ms: int | None = None) -> Any:
        return await self._ask(text, schema, timeout_ms)

    async def attach(self, source: Source, name: str | None = None) -> File:
        return await self._attach(source, name)

    async def download(self, file: str | File, to: StrPath | None = None) -> Path:
        return await self._download(file, to)

    async def _stream(self, chunks: AsyncGenerator[str]) -> str:
        self._transcript.keep_all = True
        async with aclosing(chunks):
            async for chunk in chunks:
                self.emit(chunk)
                await asyncio.sleep(0)  # The chunk goes out even if the generator never waits.
                await self.drain()
        return await self._transcript.text()

    async def drain(self) -> None:
        """Waits while the mesh is far behind with this handler's events."""
        await self._attempt.drain()
