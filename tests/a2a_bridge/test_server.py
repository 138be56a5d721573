"""The official A2A client calls skills through the gateway."""

import asyncio
import json
import subprocess
import sys
import threading
import uuid
from types import SimpleNamespace
from typing import Literal

import httpx2
import pytest
from a2a import types
from a2a.client import A2ACardResolver, ClientConfig, create_client
from a2a.server.tasks.task_manager import append_artifact_to_task
from a2a.types import Part, TaskState
from a2a.utils import errors
from google.protobuf.json_format import MessageToDict, ParseDict
from google.protobuf.struct_pb2 import Value

from agent_reach_sdk import Agent, ReachError
from tests.support.stage import name

BIG = 2**53 + 1


@pytest.fixture(scope="module")
def served(mesh):
    prefix, caller, go_on = name("team") + "/", name("caller"), threading.Event()
    agent = Agent(name("provider"))

    def skill(function, **fields):
        options = {"scope": "read_only", "allowed_callers": [caller]}
        return agent.skill(prefix + function.__name__, **options, **fields)(function)

    @skill
    def chat(ctx, words: str, times: int = 1):
        """Repeats what it is told."""
        earlier = [turn.payload["words"] for turn in ctx.history]
        return " ".join([*earlier, *[words] * times, ctx.context["a2a_message_id"]])

    def echo(**payload):
        return {"seen": repr(dict(sorted(payload.items()))), "next": payload["id"] + 1}

    numbers = {"id": {"type": "integer"}, "mass": {"type": "number"}}
    skill(echo, input_schema={"type": "object", "properties": numbers, "required": ["id"]})

    @skill
    def story(ctx):
        if ctx.attempt == 1:
            yield "false start"
            raise ReachError("BUSY", "again", retryable=True)
        yield "once "
        assert go_on.wait(60)
        yield "upon"

    @skill
    def report(ctx):
        return [ctx.ask("Quarter?", schema=Literal["Q1", "Q2"]), ctx.ask("Copies?", schema=int)]

    @skill
    def copy(ctx):
        ctx.attach(ctx.files["in.txt"], "out.txt")

    @skill
    def fail():
        raise ReachError("OUT_OF_STOCK", "none left")

    def pay():
        return "paid"

    skill(pay, require_permission=True)
    agent.connect(mesh.address, token=mesh.admin_token)
    agent.register()
    url = f"http://{mesh['gateway'].address}/a2a"
    yield SimpleNamespace(prefix=prefix, url=url, token=mesh.token(caller), go_on=go_on)
    agent.close(drain_timeout=0)


@pytest.fixture
async def http(served):
    headers = {"Authorization": f"Bearer {served.token}"}
    async with httpx2.AsyncClient(headers=headers, timeout=60, trust_env=False) as client:
        yield client


@pytest.fixture
def connect(served, http):
    def to(skill=None, streaming=False):
        url = f"{served.url}/skills/{served.prefix}{skill}" if skill else served.url
        return create_client(url, ClientConfig(httpx_client=http, streaming=streaming))

    return to


def data(value):
    return Part(data=ParseDict(value, Value()))


def request(*parts, **fields):
    parts = [Part(text=each) if isinstance(each, str) else each for each in parts]
    fields.setdefault("message_id", str(uuid.uuid4()))
    return types.SendMessageRequest(message={"role": "ROLE_USER", "parts": parts, **fields})


async def gather(responses, task=None, until=lambda task: False):
    """Folds a stream into its task with the SDK's own rules."""
    async for response in responses:
        if response.HasField("task"):
            task = response.task
        elif response.HasField("status_update"):
            task.status.CopyFrom(response.status_update.status)
        else:
            append_artifact_to_task(task, response.artifact_update)
        if until(task):
            break
    return task


def send(client, *parts, **fields):
    return gather(client.send_message(request(*parts, **fields)))


def text(task):
    return "".join(part.text for artifact in task.artifacts for part in artifact.parts)


def value(task):
    return MessageToDict(task.artifacts[0].parts[0].data)


def test_the_gateway_and_the_command_line_start_without_the_sdk():
    code = "import sys, reach_gateway.app, reach_cli.main; sys.exit('a2a' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


async def test_cards_show_only_what_the_caller_may_use(mesh, served, http):
    url = f"{served.url}/skills/{served.prefix}chat"
    card = await A2ACardResolver(http, url).get_agent_card()
    assert [(s.id, s.description) for s in card.skills] == [
        (f"{served.prefix}chat", "Repeats what it is told.")
    ]
    path, stranger = "/.well-known/agent-card.json", f"Bearer {mesh.token(name('stranger'))}"
    assert (await http.get(url + path, headers={"Authorization": ""})).status_code == 401
    hidden = await http.get(url + path, headers={"Authorization": stranger})
    assert (hidden.status_code, hidden.json()["reason"]) == (404, "UNKNOWN_SKILL")
    assert served.prefix in (await http.get(served.url + path)).text
    everything = await http.get(served.url + path, headers={"Authorization": stranger})
    assert (everything.status_code, served.prefix in everything.text) == (200, False)


async def test_the_metadata_names_a_skill_and_an_unknown_one_is_an_error(served, connect):
    client = await connect()
    task = await send(client, "hi", message_id="m0", metadata={"skill": f"{served.prefix}chat"})
    assert text(task) == "hi m0"
    with pytest.raises(errors.InvalidParamsError, match="UNKNOWN_SKILL"):
        await send(client, "hi", metadata={"skill": name("nothing")})
    with pytest.raises(errors.InvalidParamsError, match="name a skill"):
        await send(client, "hi")


async def test_the_message_id_is_the_key_and_a_context_is_a_conversation(connect):
    client = await connect("chat")
    first, again = [await send(client, "a", message_id="m1") for _ in range(2)]
    assert (first.status.state, text(first)) == (TaskState.TASK_STATE_COMPLETED, "a m1")
    assert again == first == await client.get_task(types.GetTaskRequest(id=first.id))
    with pytest.raises(errors.InvalidParamsError, match="IDEMPOTENCY_CONFLICT"):
        await send(client, "other", message_id="m1")
    parts = ("b", data({"times": 2}))
    second = await send(client, *parts, message_id="m2", context_id=first.context_id)
    assert text(second) == "a b b m2"


async def test_integers_are_restored_and_never_rounded(served, connect, http):
    client = await connect("echo")
    task = await send(client, data({"id": 3, "mass": 6e23, "more": [1, 2.5]}))
    assert value(task) == {"seen": "{'id': 3, 'mass': 6e+23, 'more': [1, 2.5]}", "next": 4}
    with pytest.raises(errors.InvalidParamsError, match=r"data\.id is past 2\^53"):
        await send(client, data({"id": BIG}))
    for part in (Part(text=f'{{"id": {BIG}}}', media_type="application/json"), f'{{"id": {BIG}}}'):
        assert json.loads(text(await send(client, part)))["next"] == BIG + 1
    message = {"messageId": "m", "role": "ROLE_USER", "parts": [{"data": {"id": 1, "mass": BIG}}]}
    body = {"jsonrpc": "2.0", "id": 1, "method": "SendMessage", "params": {"message": message}}
    answer = await http.post(f"{served.url}/skills/{served.prefix}echo", json=body)
    assert "past 2^53" in answer.json()["error"]["message"]
    with pytest.raises(errors.InvalidParamsError, match="send a data part with id, mass"):
        await send(client, "three")


async def test_half_a_surrogate_pair_is_a_clear_error(served, http):
    body = {"jsonrpc": "2.0", "id": "\ud800", "method": "GetTask", "params": {"id": "x"}}
    answer = await http.post(served.url, content=json.dumps(body))
    assert "surrogate" in answer.json()["error"]["message"]


async def test_a_subscriber_misses_no_chunk_and_keeps_none_of_a_failed_attempt(served, connect):
    client = await connect("story", streaming=True)
    first = client.send_message(request("go"))
    task = await gather(first, until=lambda task: text(task) == "once ")
    second = client.subscribe(types.SubscribeToTaskRequest(id=task.id))
    resumed = (await anext(second)).task
    assert text(resumed) == "once "
    served.go_on.set()
    for ended in await asyncio.gather(gather(first, task), gather(second, resumed)):
        assert (ended.status.state, text(ended)) == (TaskState.TASK_STATE_COMPLETED, "once upon")


@pytest.mark.parametrize("streaming", [False, True])
async def test_questions_are_input_required(connect, streaming):
    client = await connect("report", streaming)
    task = await send(client, "go")
    assert task.status.state == TaskState.TASK_STATE_INPUT_REQUIRED
    with pytest.raises(errors.InvalidParamsError, match="does not fit"):
        await send(client, "Q9", task_id=task.id)
    named = {"question_id": task.status.message.metadata["question_id"]}
    for _ in range(2):  # The resend must not answer the second question.
        task = await send(client, "Q2", task_id=task.id, metadata=named)
        assert task.status.message.parts[0].text == "Copies?"
    assert value(await send(client, "3", task_id=task.id)) == ["Q2", 3]
    with pytest.raises(errors.UnsupportedOperationError):
        await send(client, "4", task_id=task.id)


async def test_an_answer_that_is_sent_again_does_not_answer_the_next_question(connect):
    client = await connect("report")
    task = await send(client, "go")
    for _ in range(2):
        task = await send(client, "Q2", task_id=task.id, message_id="first")
        assert task.status.message.parts[0].text == "Copies?"
    for _ in range(2):
        assert value(await send(client, "3", task_id=task.id, message_id="second")) == ["Q2", 3]


async def test_cancel_ends_a_waiting_task_and_others_cannot_see_it(mesh, connect, http):
    client = await connect("report")
    task = await send(client, "go")
    await client.cancel_task(types.CancelTaskRequest(id=task.id))
    task = await client.get_task(types.GetTaskRequest(id=task.id))
    assert task.status.state == TaskState.TASK_STATE_CANCELED
    http.headers["Authorization"] = f"Bearer {mesh.token(name('stranger'))}"
    with pytest.raises(errors.TaskNotFoundError):
        await client.get_task(types.GetTaskRequest(id=task.id))


async def test_an_approval_is_auth_required_and_a_subscriber_sees_the_rest(connect, admin):
    task = await send(await connect("pay"), "go")
    assert task.status.state == TaskState.TASK_STATE_AUTH_REQUIRED
    client = await connect("pay", streaming=True)
    responses = client.subscribe(types.SubscribeToTaskRequest(id=task.id))
    task = (await anext(responses)).task
    admin.Decide(task_id=task.id, approve=True)
    assert text(await gather(responses, task)) == "paid"


async def test_a_failure_has_its_reason_and_cannot_be_cancelled(connect):
    client = await connect("fail")
    task = await send(client, "go")
    assert task.status.state == TaskState.TASK_STATE_FAILED
    assert task.status.message.metadata["reason"] == "OUT_OF_STOCK"
    with pytest.raises(errors.TaskNotCancelableError):
        await client.cancel_task(types.CancelTaskRequest(id=task.id))


async def test_files_come_as_bytes_and_leave_as_links(served, connect, http):
    client = await connect("copy", streaming=True)
    task = await send(client, Part(raw=b"\0bytes", filename="in.txt"))
    [link] = task.artifacts[-1].parts
    assert (link.filename, (await http.get(link.url)).content) == ("out.txt", b"\0bytes")
    with pytest.raises(errors.ContentTypeNotSupportedError):
        await send(client, Part(url=link.url))
