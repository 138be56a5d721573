"""What a hosted handler is given. It holds no token: the host acts for it.

The SDK is slow to import, so only the methods that need it do so.
"""

import asyncio
import itertools
import os
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine, Generator, Iterator
from concurrent.futures import Future
from contextlib import aclosing
from functools import cached_property
from types import SimpleNamespace
from typing import Any

from agentreach.wire.chunks import emit_all
from agentreach.wire.errors import CallError
from reach_agents.host.frames import Frame, unpack

Request = Callable[[Frame], "Future[Frame]"]
Job = Coroutine[Any, Any, Any]

_next_reader = itertools.count().__next__


class _Line:
    """Each call is written once, as a coroutine. For a `def` handler it blocks instead."""

    def __init__(self, ask: Request, is_async: bool) -> None:
        self.is_async = is_async
        self._ask = ask

    def run(self, job: Job) -> Any:
        if self.is_async:
            return job
        try:
            job.send(None)
        except StopIteration as end:
            return end.value
        raise AssertionError("a blocking call was suspended")

    async def request(self, on: HostedTask | None, method: str, *args: Any, **named: Any) -> Any:
        frame = {"on": on and on.task_id, "method": method, "args": args, "options": named}
        waiting = self._ask(frame)
        reply = await asyncio.wrap_future(waiting) if self.is_async else waiting.result()
        if on and "state" in reply:
            on._state = reply["state"]
        if "error" in reply:
            raise CallError(**reply["error"])
        if "raised" in reply:
            raise unpack(reply["raised"])
        if "task" in reply:
            task_id, state = reply["task"]
            return on if on and on.task_id == task_id else HostedTask(self, task_id, state)
        return unpack(reply["value"])


class HostedContext(dict[str, Any]):
    """As a dict, the `context` of `execute`. Its attributes are those of a `TaskContext`."""

    cancelled = False  # A cancelled handler is killed.
    _files: str
    _attachments: str

    def __init__(self, facts: Frame, tell: Callable[[Frame], None], ask: Request, is_async: bool):
        # The mesh's facts come last, so that a caller cannot assert them.
        super().__init__(facts["context"], agent_name=facts["caller"])
        self.update({key: facts[key] for key in ("task_id", "session_id", "history")})
        vars(self).update(facts)
        self.history = tuple(SimpleNamespace(**turn) for turn in facts["history"])
        self._tell = tell
        self._line = _Line(ask, is_async)

    @cached_property
    def files(self) -> Any:
        return unpack(self._files)

    @cached_property
    def attachments(self) -> Any:
        return unpack(self._attachments)

    def progress(self, fraction: float, message: str = "") -> None:
        self._tell({"report": "progress", "args": [fraction, str(message)]})

    def emit(self, chunk: str) -> None:
        self._tell({"report": "emit", "args": [chunk]})

    def checkpoint(self, state: object) -> None:
        self._tell({"report": "checkpoint", "args": [state]})

    async def drain(self) -> None:
        """Nothing to wait for: here `emit` itself waits while the mesh is behind."""

    def invoke_skill(self, skill: str, payload: object = None, **options: Any) -> Any:
        """A nested call, awaitable in an `async def` handler, as are its task's methods."""
        return self._line.run(self._nested("invoke_skill", skill, payload, options))

    def call(self, skill: str, payload: object = None, **options: Any) -> Any:
        """A nested call that returns the result."""
        return self._line.run(self._nested("call", skill, payload, options))

    def forward(self, skill: str, payload: object = None, **options: Any) -> Any:
        return self._line.run(self._nested("forward", skill, payload, options))

    def stream_skill(self, skill: str, payload: object = None, **options: Any) -> Any:
        child = self.invoke_skill(skill, payload, **{**options, "sync_wait_ms": 0})

        async def events() -> AsyncIterator[Any]:
            async for event in (await child).events():
                yield event

        return events() if self._line.is_async else child.events()

    def ask(self, text: str, *, schema: Any = None, timeout_ms: int | None = None) -> Any:
        from agent_reach_sdk._questions import typed_answer

        def put(wording: str, schema: Any) -> Job:
            return self._line.request(None, "ask", wording, schema=schema, timeout_ms=timeout_ms)

        return self._line.run(typed_answer(put, text, schema))

    def attach(self, source: Any, name: str | None = None) -> Any:
        async def attach() -> Any:
            file = await self._line.request(None, "attach", _source(source), name)
            self.attachments[file.name] = file
            return file

        return self._line.run(attach())

    def download(self, file: Any, to: Any = None) -> Any:
        wanted = file if isinstance(file, str) else _source(file)
        return self._line.run(self._line.request(None, "download", wanted, to and _absolute(to)))

    def _nested(self, method: str, skill: str, payload: object, options: Frame) -> Job:
        if options.get("files") is not None:
            from agent_reach_sdk._files import with_names

            options["files"] = {name: _source(each) for name, each in with_names(options["files"])}
        return self._line.request(None, method, skill, payload, **options)

    def _stream(self, chunks: Generator[str, None, Any] | AsyncGenerator[str]) -> Any:
        """Runs a generator. The host keeps its text, which a forwarded child adds to."""

        async def stream() -> Any:
            await self._line.request(None, "keep_text")
            if isinstance(chunks, AsyncGenerator):
                async with aclosing(chunks):
                    async for chunk in chunks:
                        self.emit(chunk)
            elif (returned := emit_all(chunks, self.emit)) is not None:
                return returned
            return await self._line.request(None, "text")

        return self._line.run(stream())


class HostedTask:
    """A nested call's task, with the properties of the SDK's `Task` as last heard."""

    def __init__(self, line: _Line, task_id: str, state: str) -> None:
        self.task_id = task_id
        self._line = line
        self._state = state

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(unpack(self._state), name)

    def wait_result(self, timeout: float | None = None) -> Any:
        return self._call("wait_result", timeout)

    def whole_result(self, timeout: float | None = None) -> Any:
        return self._call("whole_result", timeout)

    def events(self, after: int = 0) -> Iterator[Any] | AsyncIterator[Any]:
        reader = _next_reader()

        def next_event() -> Any:
            return self._call("next_event", reader, after)

        async def events() -> AsyncIterator[Any]:
            while (event := await next_event()) is not None:
                yield event

        return events() if self._line.is_async else iter(next_event, None)

    def download(self, name: str, to: Any = None) -> Any:
        return self._call("download", name, to and _absolute(to))

    def wait_question(self, timeout: float | None = None) -> Any:
        return self._call("wait_question", timeout)

    def reply(self, answer: object, question: Any = None) -> Any:
        return self._call("reply", answer, question)

    def rollback(self) -> Any:
        return self._call("rollback")

    def resume(self, *, timeout_ms: int | None = None, reason: str | None = None) -> Any:
        return self._call("resume", timeout_ms=timeout_ms, reason=reason)

    def refresh(self) -> Any:
        return self._call("refresh")

    def cancel(self, reason: str | None = None) -> Any:
        return self._call("cancel", reason)

    def _call(self, method: str, *args: Any, **options: Any) -> Any:
        return self._line.run(self._line.request(self, method, *args, **options))


def _absolute(path: Any) -> str:
    """The host opens it, and a handler may have changed its own folder."""
    return os.path.join(os.getcwd(), path)  # noqa: PTH109, PTH118 - keeps a final slash


def _source(source: Any) -> str | Frame:
    from agent_reach_sdk._files import File, to_proto

    if isinstance(source, File):
        return {"file": to_proto(source, source.name).SerializeToString().hex()}
    return _absolute(source)
