"""Tests a handler without a mesh. For a real one, use the pytest fixture `reach_mesh`."""

import atexit
import hashlib
import inspect
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any, BinaryIO, cast

from agent_reach_sdk import _blocking
from agent_reach_sdk._attempt import Attempt
from agent_reach_sdk._context import AsyncTaskContext, TaskContext, _Context
from agentreach.v1 import agent_pb2, common_pb2, executor_pb2, files_pb2
from agentreach.v1.executor_pb2 import Command, Reply
from agentreach.wire import jsontext
from agentreach.wire.errors import ReachError
from agentreach.wire.ids import new_id
from agentreach.wire.transfers import Transfers

__all__ = ["AsyncRecordingContext", "ChildCall", "ChildResult", "RecordingContext"]


@dataclass(frozen=True)
class ChildCall:
    skill: str
    payload: Any
    files: Mapping[str, bytes] = field(default_factory=dict)


@dataclass(frozen=True)
class ChildResult:
    """The output of a fake skill that also attaches files."""

    output: Any = None
    files: Mapping[str, bytes] = field(default_factory=dict)


class _FakeStore(Transfers):
    """Keeps files in memory."""

    def __init__(self) -> None:
        self._by_id: dict[str, bytes] = {}

    def put(self, name: str, data: bytes) -> common_pb2.File:
        sha256 = hashlib.sha256(data).hexdigest()
        self._by_id[file_id := new_id()] = data
        return common_pb2.File(name=name, size=len(data), sha256=sha256, file_id=file_id)

    def get(self, file: common_pb2.File) -> bytes:
        if file.file_id not in self._by_id:
            raise ReachError("NOT_FOUND", f"the file {file.name!r} belongs to another context")
        return self._by_id[file.file_id]

    async def _upload(self, source: BinaryIO, name: str) -> common_pb2.File:
        return self.put(name, source.read())

    async def _download(self, file: common_pb2.File, sink: BinaryIO) -> str:
        sink.write(self.get(file))
        return file.sha256


class _FakeMesh:
    """Answers a handler's nested calls and questions, each as a task that has already ended."""

    def __init__(self, skills: Mapping[str, Any], answers: Iterable[Any]) -> None:
        self.store = _FakeStore()
        self.link = SimpleNamespace(
            loop=_blocking.background_loop(), transfers=self.store, call_executor=self._call
        )
        self.attached: dict[str, bytes] = {}
        self.calls: list[ChildCall] = []
        self.questions: list[str] = []
        self._skills = skills
        self._answers = deque(answers)
        self._events: dict[str, list[executor_pb2.Event]] = {}

    async def submit(self, command: Command, size: int) -> executor_pb2.Task:
        request, chunks = command.submit, list[str]()
        task = executor_pb2.Task(task_id=new_id(), skill=request.skill, attempt=1)
        if not request.HasField("question") and request.skill not in self._skills:
            message = f"the handler called {request.skill!r}, which is not among the fake skills"
            raise ReachError("UNKNOWN_SKILL", message)
        try:
            if isinstance(output := await self._output(request, chunks), ChildResult):
                task.files.extend(self.store.put(*each) for each in output.files.items())
                output = output.output
            task.output_json = jsontext.dumps(output, "output")
            task.state = executor_pb2.TASK_STATE_SUCCEEDED
        except ReachError as error:
            task.error.CopyFrom(error.to_proto())
            task.state = executor_pb2.TASK_STATE_FAILED
        end = {"state": task.state, "output_json": task.output_json}
        bodies: list[dict[str, Any]] = [
            {"attempt": {"attempt": 1}},
            *({"chunk": chunk} for chunk in chunks),
            {"state": end | ({"error": task.error} if task.HasField("error") else {})},
        ]
        self._events[task.task_id] = [
            executor_pb2.Event(sequence=sequence, **body) for sequence, body in enumerate(bodies, 1)
        ]
        return task

    async def ask(self, command: Command, size: int = 0) -> Reply:
        events = self._events[command.read.task_id][command.read.after_sequence :]
        return Reply(events=executor_pb2.ReadEventsResponse(events=events, finished=True))

    def folder(self) -> Path:
        return Path(self._scratch.name)

    @cached_property
    def _scratch(self) -> TemporaryDirectory[str]:
        scratch = TemporaryDirectory(prefix="reach-")
        atexit.register(scratch.cleanup)  # A test may read a download after its context is gone.
        return scratch

    async def _call(self, rpc: object, request: object) -> object:
        if isinstance(request, executor_pb2.CancelTaskRequest):
            return executor_pb2.CancelTaskResponse()  # A finished task stays as it is.
        if not isinstance(request, files_pb2.AttachFileRequest):
            raise ReachError("NOT_WAITING", "a fake skill's task has already ended")
        self.attached[request.file.name] = self.store.get(request.file)
        return files_pb2.AttachFileResponse(file=request.file)

    async def _output(self, request: executor_pb2.SubmitRequest, chunks: list[str]) -> Any:
        if request.HasField("question"):
            self.questions.append(request.question.text)
            if not self._answers:
                raise ReachError("NO_ANSWER", f"no answer was given for {request.question.text!r}")
            return self._answers.popleft()
        payload = jsontext.loads(request.payload_json)
        files = {file.name: self.store.get(file) for file in request.files}
        self.calls.append(ChildCall(request.skill, payload, files))
        output = self._skills[request.skill]
        if isinstance(output, ReachError):
            raise output
        if callable(output):
            output = output(**payload)
        if inspect.isawaitable(output):
            output = await output
        if inspect.isgenerator(output):
            chunks.extend(cast(Iterable[str], output))
            return "".join(chunks)
        return output


class _Recording(_Context):
    def __init__(
        self,
        *,
        skills: Mapping[str, Any] | None = None,
        answers: Iterable[Any] = (),
        caller: str = "test-caller",
        context: Mapping[str, Any] | None = None,
        history: Iterable[tuple[Any, Any]] = (),
        files: Mapping[str, bytes] | None = None,
        checkpoint: Any = None,
        attempt: int = 1,
    ) -> None:
        """A fake skill is its output, a ReachError, or a function or generator of the inputs.

        `answers` are given to `ask` in order, and `history` holds (payload, output) pairs.
        """
        task_id = new_id()
        dispatch = agent_pb2.Dispatch(
            caller=caller,
            context_json=jsontext.dumps(dict(context or {})),
            checkpoint_json=jsontext.dumps(checkpoint),
            traceparent=f"00-{task_id}-{task_id[-16:]}-01",
        )
        for payload, output in history:
            dispatch.session_id = "test-session"
            turn = dispatch.history.add(task_id=new_id(), payload_json=jsontext.dumps(payload))
            turn.output_json = jsontext.dumps(output)
        # Only the way to the mesh is replaced, so a handler meets the real checks and limits.
        mesh = _FakeMesh(skills or {}, answers)
        dispatch.files.extend(mesh.store.put(*each) for each in (files or {}).items())
        unused = cast(Any, None)
        super().__init__(Attempt((task_id, attempt), dispatch, unused), cast(Any, mesh), unused)
        self._line = cast(Any, mesh)
        self.calls = mesh.calls
        self.questions = mesh.questions
        self.attached = mesh.attached
        self.progress_reports: list[tuple[float, str]] = []
        self.chunks: list[str] = []
        self.checkpoints: list[Any] = []

    def cancel(self) -> None:
        """From now on `cancelled` is true and reporting raises CANCELLED, as in a real cancel."""
        self._attempt.cancelled = True

    def _report(self, report: agent_pb2.Report, size: int, own_chunk: str | None = None) -> None:
        self._attempt.check_live()
        match report.WhichOneof("body"):
            case "progress":
                self.progress_reports.append((report.progress.fraction, report.progress.message))
            case "checkpoint_json":
                self.checkpoints.append(jsontext.loads(report.checkpoint_json))
            case "chunk":
                self.chunks.append(report.chunk)
            case "retracted":
                del self.chunks[len(self.chunks) - report.retracted :]


class RecordingContext(_Recording, TaskContext):
    """Pass it as `ctx` to a `def` handler, then read what the handler did.

    It has `progress_reports`, `chunks`, `checkpoints`, `calls`, `questions` and `attached`.
    """


class AsyncRecordingContext(_Recording, AsyncTaskContext):
    """The same for an `async def` handler."""
