"""What a hosted handler is given. It holds no token: the host acts for it."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future
from inspect import isasyncgen
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from agentreach.wire.errors import ReachError
from reach_agents.host.frames import Frame

if TYPE_CHECKING:
    from agent_reach_sdk import Status

Request = Callable[[Frame], "Future[Frame]"]


class CallError(ReachError):
    """A nested call's error. That the call may be repeated does not mean that its handler may."""


class HostedContext(dict[str, Any]):
    """As a dict, the `context` of `execute`. Its attributes are those of a `TaskContext`."""

    cancelled = False  # A cancelled handler is killed.

    def __init__(self, facts: Frame, tell: Callable[[Frame], None], ask: Request, is_async: bool):
        # The mesh's facts come last, so that a caller cannot assert them.
        super().__init__(facts["context"], agent_name=facts["caller"])
        self.update({key: facts[key] for key in ("task_id", "session_id", "history")})
        vars(self).update(facts)
        self.history = tuple(SimpleNamespace(**turn) for turn in facts["history"])
        self._tell = tell
        self._ask = ask
        self._is_async = is_async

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
        return self.remote("", "invoke_skill", skill, payload, **options)

    def call(self, skill: str, payload: object = None, **options: Any) -> Any:
        """A nested call that returns the result."""
        return self.remote("", "call", skill, payload, **options)

    def forward(self, skill: str, payload: object = None, **options: Any) -> Any:
        return self.remote("", "forward", skill, payload, **options)

    def ask(self, text: str, **options: Any) -> Any:
        return self.remote("", "ask", text, **options)

    def _stream(self, chunks: Any) -> Any:
        """What the SDK's `Handler` calls for a generator."""
        emitted: list[str] = []

        def emit(chunk: str) -> None:
            self.emit(chunk)
            emitted.append(chunk)

        async def drain() -> str:
            async for chunk in chunks:
                emit(chunk)
            return "".join(emitted)

        if isasyncgen(chunks):
            return drain()
        try:
            while True:
                emit(next(chunks))
        except StopIteration as end:
            return "".join(emitted) if end.value is None else end.value

    def remote(self, on: "HostedTask | str", method: str, *args: Any, **options: Any) -> Any:
        target = on if isinstance(on, str) else on.task_id
        frame = {"on": target, "method": method, "args": args, "options": options}

        def outcome(reply: Frame) -> Any:
            task = on if isinstance(on, HostedTask) else HostedTask(self)
            if "task" in reply:
                task.update(**reply["task"])
            if "timeout" in reply:
                raise TimeoutError(reply["timeout"])
            if "error" in reply:
                raise CallError(**reply["error"])
            return reply.get("value", task)

        async def later() -> Any:
            return outcome(await asyncio.wrap_future(self._ask(frame)))

        return later() if self._is_async else outcome(self._ask(frame).result())


class HostedTask:
    """A nested call's task, with the properties of the SDK's `Task` as last heard."""

    task_id: str
    error: ReachError | None

    def __init__(self, context: HostedContext) -> None:
        self._context = context

    def update(self, status: str, error: Frame | None, **properties: Any) -> None:
        vars(self).update(properties)
        self._status = status
        self.error = CallError(**error) if error else None

    @property
    def status(self) -> "Status":
        from agent_reach_sdk import Status  # Late: the SDK is slow to import.

        return Status(self._status)

    def wait_result(self, timeout: float | None = None) -> Any:
        return self._context.remote(self, "wait_result", timeout)

    def whole_result(self, timeout: float | None = None) -> Any:
        return self._context.remote(self, "whole_result", timeout)

    def refresh(self) -> Any:
        return self._context.remote(self, "refresh")

    def cancel(self, reason: str | None = None) -> Any:
        return self._context.remote(self, "cancel", reason)
