"""A task of the mesh and its events, as A2A shows them."""

from collections.abc import Iterator, Mapping

from a2a import types
from a2a.types import Artifact, Part, TaskState

from agentreach.v1 import executor_pb2 as mesh
from agentreach.wire import jsontext
from agentreach.wire.errors import ReachError
from reach_gateway.rest.files import download_path
from reach_model.a2a_parts import JSON, part_of

OUTPUT = "output"
_STATES = {
    mesh.TASK_STATE_PENDING: TaskState.TASK_STATE_SUBMITTED,
    mesh.TASK_STATE_RUNNING: TaskState.TASK_STATE_WORKING,
    mesh.TASK_STATE_WAITING_APPROVAL: TaskState.TASK_STATE_AUTH_REQUIRED,
    mesh.TASK_STATE_WAITING_INPUT: TaskState.TASK_STATE_WORKING,  # if its question was answered
    mesh.TASK_STATE_SUCCEEDED: TaskState.TASK_STATE_COMPLETED,
    mesh.TASK_STATE_FAILED: TaskState.TASK_STATE_FAILED,
    mesh.TASK_STATE_CANCELLED: TaskState.TASK_STATE_CANCELED,
}

Update = types.TaskStatusUpdateEvent | types.TaskArtifactUpdateEvent


class Shown:
    """What one client has been told. Chunks grow the artifact that the output then replaces."""

    def __init__(self, task: mesh.Task, base_url: str) -> None:
        self.task = task
        self._base_url = base_url
        self._chunks: list[str] = []
        self._id, self._context_id = task.task_id, task.session_id or task.task_id

    def snapshot(self) -> types.Task:
        task = self.task
        artifacts = [_output([self._result()])] if task.output_json else []
        if self._chunks and not artifacts:
            artifacts.append(_output([Part(text="".join(self._chunks))]))
        return types.Task(
            id=self._id,
            context_id=self._context_id,
            status=self._status(),
            artifacts=[*artifacts, *self._files()],
            metadata={"skill": task.skill, "trace_id": task.trace_id},
        )

    def note(self, event: mesh.Event) -> bool:
        """Returns whether the event took chunks back."""
        before = len(self._chunks)
        if event.HasField("chunk"):
            self._chunks.append(event.chunk)
        elif event.HasField("attempt"):
            self._chunks.clear()
        elif event.retracted:
            del self._chunks[-event.retracted :]
        return len(self._chunks) < before

    def updates(self, event: mesh.Event) -> Iterator[Update]:
        """For an event other than a change of state."""
        if self.note(event):
            yield self._grown(_output([Part(text="".join(self._chunks))]))
        if event.HasField("chunk"):
            yield self._grown(_output([Part(text=event.chunk)]), append=len(self._chunks) > 1)
        elif event.HasField("attempt"):
            yield self._changed(types.TaskStatus(state=TaskState.TASK_STATE_WORKING))
        elif event.HasField("progress"):
            details = {"fraction": event.progress.fraction}
            said = self._said(f"{self._id}-{event.sequence}", event.progress.message, details)
            yield self._changed(types.TaskStatus(state=TaskState.TASK_STATE_WORKING, message=said))

    def become(self, task: mesh.Task) -> Iterator[Update]:
        self.task = task
        if task.output_json:
            result = self._result()
            streamed = bool(self._chunks) and result == Part(text="".join(self._chunks))
            yield self._grown(_output([Part(text="") if streamed else result]), streamed, True)
        if task.ended_at_ms or task.questions:
            yield from (self._grown(file, last=True) for file in self._files())
        yield self._changed(self._status())

    def _result(self) -> Part:
        try:
            return part_of(jsontext.loads(self.task.output_json))
        except ReachError:  # It holds a number that no double can.
            return Part(text=self.task.output_json, media_type=JSON)

    def _files(self) -> Iterator[Artifact]:
        for file in self.task.files:
            part = Part(
                url=self._base_url + download_path(file),
                filename=file.name,
                metadata={"size": file.size, "sha256": file.sha256},
            )
            yield Artifact(artifact_id=f"file:{file.name}", name=file.name, parts=[part])

    def _status(self) -> types.TaskStatus:
        task, state, said = self.task, _STATES[self.task.state], None
        message_id = f"{self._id}-{task.last_sequence}"
        if task.HasField("error"):
            details = {"reason": task.error.reason, "outcome_unknown": task.outcome_unknown}
            said = self._said(message_id, str(ReachError.from_proto(task.error)), details)
        elif task.questions:
            state, question = TaskState.TASK_STATE_INPUT_REQUIRED, task.questions[0]
            asked = {"question_id": question.question_id, "schema_json": question.schema_json}
            said = self._said(question.question_id, question.text, asked)
        elif task.approvals:
            text = f"waiting for a person to approve task {task.approvals[0].task_id}"
            said = self._said(message_id, text, {})
        status = types.TaskStatus(state=state, message=said)
        if task.ended_at_ms:
            status.timestamp.FromMilliseconds(task.ended_at_ms)
        return status

    def _said(self, message_id: str, text: str, metadata: Mapping[str, object]) -> types.Message:
        return types.Message(
            message_id=message_id,
            task_id=self._id,
            context_id=self._context_id,
            role=types.Role.ROLE_AGENT,
            parts=[Part(text=text)],
            metadata=metadata,
        )

    def _changed(self, status: types.TaskStatus) -> Update:
        return types.TaskStatusUpdateEvent(
            task_id=self._id, context_id=self._context_id, status=status
        )

    def _grown(self, artifact: Artifact, append: bool = False, last: bool = False) -> Update:
        return types.TaskArtifactUpdateEvent(
            task_id=self._id,
            context_id=self._context_id,
            artifact=artifact,
            append=append,
            last_chunk=last,
        )


def _output(parts: list[Part]) -> Artifact:
    return Artifact(artifact_id=OUTPUT, name=OUTPUT, parts=parts)
