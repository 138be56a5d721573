"""A2A's operations as RPCs of the mesh. Nothing outlives a request, so any replica answers."""

import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import aclosing, contextmanager
from typing import Any, NoReturn

from a2a import types
from a2a.server.context import ServerCallContext
from a2a.server.events import Event
from a2a.server.request_handlers import RequestHandler
from a2a.utils import errors
from a2a.utils.proto_utils import validate_proto_required_fields
from starlette.requests import Request

from agentreach.v1 import common_pb2, executor_pb2
from agentreach.v1.executor_pb2 import Task
from agentreach.wire import jsontext
from agentreach.wire.errors import CODES, ReachError
from agentreach.wire.limits import MAX_SYNC_WAIT_MS, check_file_names
from reach_gateway.a2a.inputs import answer_of, payload_of
from reach_gateway.a2a.showing import Shown
from reach_gateway.mesh import Mesh
from reach_gateway.rest.files import store
from reach_model.a2a_parts import restored

_BY_REASON: dict[str, type[errors.A2AError]] = {
    "NOT_FOUND": errors.TaskNotFoundError,
    "NOT_WAITING": errors.UnsupportedOperationError,
    "UNKNOWN_SKILL": errors.InvalidParamsError,
    "IDEMPOTENCY_CONFLICT": errors.InvalidParamsError,
}
_BY_CODE: dict[str, type[errors.A2AError]] = {
    "INVALID_ARGUMENT": errors.InvalidParamsError,
    "PERMISSION_DENIED": errors.InvalidRequestError,
    "UNAUTHENTICATED": errors.InvalidRequestError,
}


@contextmanager
def _as_a2a_errors() -> Iterator[None]:
    try:
        yield
    except ReachError as error:
        by_code = _BY_CODE.get(CODES.get(error.reason, ""), errors.InternalError)
        details = {**error.details, "reason": error.reason}
        raise _BY_REASON.get(error.reason, by_code)(str(error), details) from None


class Handler(RequestHandler):
    def __init__(self, mesh: Mesh, token: str, http: Request, base_url: str) -> None:
        self._mesh = mesh
        self._token = token
        self._http = http
        self._base_url = base_url

    async def on_message_send(
        self, params: types.SendMessageRequest, context: ServerCallContext
    ) -> types.Task:
        blocking = not params.configuration.return_immediately
        with _as_a2a_errors():
            task = await self._send(params, MAX_SYNC_WAIT_MS if blocking else 0)
            return (await self._show(await self._settled(task) if blocking else task)).snapshot()

    async def on_message_send_stream(
        self, params: types.SendMessageRequest, context: ServerCallContext
    ) -> AsyncGenerator[Event]:
        with _as_a2a_errors():
            shown = await self._show(await self._send(params, 0))
            yield shown.snapshot()
            if not (shown.task.ended_at_ms or shown.task.questions):
                async for update in self._follow(shown):
                    yield update

    async def on_subscribe_to_task(
        self, params: types.SubscribeToTaskRequest, context: ServerCallContext
    ) -> AsyncGenerator[Event]:
        with _as_a2a_errors():
            shown = await self._show(await self._get(params.id))
            if shown.task.ended_at_ms:
                raise errors.UnsupportedOperationError("the task has ended; GetTask has its result")
            yield shown.snapshot()
            async for update in self._follow(shown):
                yield update

    async def on_get_task(
        self, params: types.GetTaskRequest, context: ServerCallContext
    ) -> types.Task:
        with _as_a2a_errors():
            return (await self._show(await self._get(params.id))).snapshot()

    async def on_cancel_task(
        self, params: types.CancelTaskRequest, context: ServerCallContext
    ) -> types.Task:
        with _as_a2a_errors():
            task = await self._task(executor_pb2.CancelTaskRequest(task_id=params.id))
        if task.state != executor_pb2.TASK_STATE_CANCELLED:
            raise errors.TaskNotCancelableError("the task has ended already")
        return Shown(task, self._base_url).snapshot()

    async def on_list_tasks(self, params: Any, context: ServerCallContext) -> NoReturn:
        raise errors.UnsupportedOperationError("list tasks with GET /v1/tasks")

    async def on_get_extended_agent_card(self, params: Any, context: ServerCallContext) -> NoReturn:
        raise errors.UnsupportedOperationError("the card is already the caller's own")

    async def _no_push(self, params: Any, context: ServerCallContext) -> NoReturn:
        raise errors.PushNotificationNotSupportedError

    on_create_task_push_notification_config = on_get_task_push_notification_config = _no_push
    on_list_task_push_notification_configs = on_delete_task_push_notification_config = _no_push

    async def _send(self, params: types.SendMessageRequest, wait_ms: int) -> Task:
        validate_proto_required_fields(params)
        message = params.message
        if params.configuration.HasField("task_push_notification_config"):
            raise errors.PushNotificationNotSupportedError
        if any(part.WhichOneof("content") in ("url", None) for part in message.parts):
            problem = "a part must hold text, data or raw bytes; the gateway fetches no URL"
            raise errors.ContentTypeNotSupportedError(problem)
        hints = {
            name: value
            for metadata in (params.metadata, message.metadata)
            for name, value in metadata.fields.items()
        }
        skill, question_id = (
            hints[name].string_value if name in hints else "" for name in ("skill", "question_id")
        )
        if message.task_id:
            return await self._answer(message, question_id)
        asserted = restored(hints["context"]) if "context" in hints else {}
        if not isinstance(asserted, dict):
            raise ReachError("INVALID_ARGUMENT", "`context` in the metadata must be an object")
        found = await self._mesh.describe(self._skill_name(skill), self._token)
        request = executor_pb2.SubmitRequest(
            skill=found.name,
            payload_json=jsontext.dumps(payload_of(message, found.input_schema_json)),
            context_json=jsontext.dumps(asserted | {"a2a_message_id": message.message_id}),
            idempotency_key=message.message_id,
            # Not random, because a message that is sent again must be the same request.
            session_id=message.context_id
            or str(uuid.uuid5(uuid.NAMESPACE_OID, message.message_id)),
            traceparent=self._http.headers.get("traceparent", ""),
            files=await self._upload([part for part in message.parts if part.HasField("raw")]),
            wait_ms=wait_ms,
        )
        return await self._mesh.submit(request, self._token)

    def _skill_name(self, hint: str) -> str:
        name: str = self._http.path_params.get("skill", hint)
        if not name:
            raise ReachError(
                "INVALID_ARGUMENT", "name a skill as `skill` in the message's metadata"
            )
        if hint not in ("", name):
            raise ReachError("INVALID_ARGUMENT", f"this URL is for {name!r}, not {hint[:256]!r}")
        return name

    async def _upload(self, parts: list[types.Part]) -> list[common_pb2.File]:
        async def whole(data: bytes) -> AsyncIterator[bytes]:
            yield data

        names = [part.filename or f"file-{number}" for number, part in enumerate(parts, 1)]
        check_file_names(names)
        return [
            await store(self._mesh, self._token, name, len(part.raw), whole(part.raw))
            for name, part in zip(names, parts, strict=True)
        ]

    async def _answer(self, message: types.Message, question_id: str) -> Task:
        task = await self._get(message.task_id)
        if message.context_id not in ("", task.session_id or task.task_id):
            raise ReachError("INVALID_ARGUMENT", "the task is in another context")
        asked = [each for each in task.questions if question_id in ("", each.question_id)]
        if await self._is_resend(message, "-", "null"):  # by its id alone; no question is "-"
            return await self._get(task.task_id)
        if not asked and question_id:
            # The schema is gone, so both readings of the text are tried.
            for schema_json in ("true", "false"):
                answer_json = jsontext.dumps(answer_of(message, schema_json))
                if await self._is_resend(message, question_id, answer_json):
                    return task
        question = asked[0] if asked else _not_waiting()
        task = await self._task(
            executor_pb2.AnswerRequest(
                task_id=task.task_id,
                question_id=question.question_id,
                idempotency_key=message.message_id,
                answer_json=jsontext.dumps(answer_of(message, question.schema_json)),
            )
        )
        if question in task.questions:
            task.questions.remove(question)
        return task

    async def _is_resend(self, message: types.Message, closed_id: str, answer_json: str) -> bool:
        """The executor takes an answer to a question that is not open only if it has had it."""
        request = executor_pb2.AnswerRequest(
            task_id=message.task_id,
            question_id=closed_id,
            answer_json=answer_json,
            idempotency_key=message.message_id,
        )
        try:
            await self._task(request)
        except ReachError as error:
            if error.reason != "NOT_WAITING":
                raise
            return False
        return True

    async def _settled(self, task: Task) -> Task:
        """Waits until it ends or needs somebody, or the client has gone."""
        async with aclosing(self._pages(task, task.last_sequence)) as pages:
            while not (task.ended_at_ms or task.questions or task.approvals):
                page = await anext(pages)
                if page.finished or any(event.HasField("state") for event in page.events):
                    task = await self._get(task.task_id)
                if await self._http.is_disconnected():
                    raise ReachError("CANCELLED", "the client hung up")
        return task

    async def _show(self, task: Task) -> Shown:
        """An unfinished task has all its chunks so far, so that a reconnect loses none."""
        shown = Shown(task, self._base_url)
        if task.ended_at_ms or not task.last_sequence:
            return shown
        async with aclosing(self._pages(task, 0)) as pages:
            async for page in pages:
                for event in page.events:
                    shown.note(event)
                    if event.sequence >= task.last_sequence:
                        return shown
        return shown

    async def _follow(self, shown: Shown) -> AsyncGenerator[Event]:
        async with aclosing(self._pages(shown.task, shown.task.last_sequence)) as pages:
            async for page in pages:
                for event in page.events:
                    for update in shown.updates(event):
                        yield update
                    if not event.HasField("state"):
                        continue
                    # The event lacks the files. If the task is further on, later events say so.
                    task = await self._get(shown.task.task_id)
                    if task.state == event.state.state:
                        for update in shown.become(task):
                            yield update
                        if task.ended_at_ms or task.questions:
                            return

    def _pages(self, task: Task, after: int) -> AsyncGenerator[executor_pb2.ReadEventsResponse]:
        return self._mesh.pages(task.task_id, after, self._token)

    async def _get(self, task_id: str) -> Task:
        return await self._task(executor_pb2.GetTaskRequest(task_id=task_id))

    async def _task(self, request: Any) -> Task:
        return await self._mesh.task(request, self._token)


def _not_waiting() -> NoReturn:
    raise ReachError(
        "NOT_WAITING", "the task is not waiting for this; leave taskId out for a new one"
    )
