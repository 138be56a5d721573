"""Agents that the executor calls over gRPC or HTTP."""

import json
import socket
import threading
from urllib.parse import unquote

import grpc
import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from agentreach.wire.limits import MAX_PAYLOAD_BYTES
from tests.support.agents import grpc_endpoint, http_endpoint
from tests.support.client import refused
from tests.support.stage import READ, WRITE, name, state

PAYLOAD = '{"n": 9007199254740993, "text": "华南 🌧️"}'
SSE = {"Content-Type": "text/event-stream"}


@pytest.fixture
def closed_port():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


def test_a_grpc_endpoint_streams_and_can_check_that_the_mesh_is_calling(stage):
    tokens = []

    def execute(dispatch, context):
        tokens.append(dispatch.dispatch_token)
        yield {"progress": {"fraction": 0.5}}
        yield {"chunk": "a"}
        yield {"output_json": dispatch.payload_json}

    stage.allow()
    agent = stage.endpoint(grpc_endpoint(execute))
    task = stage.submit(payload_json=PAYLOAD)
    events = stage.events(task)
    assert [event.WhichOneof("body") for event in events] == [
        "attempt",
        "progress",
        "chunk",
        "state",
    ]
    assert events[-1].state.output_json == PAYLOAD

    keys = {r.dispatch_key.key_id: r.dispatch_key.ed25519 for r in agent.Discover().replicas}
    key = Ed25519PublicKey.from_public_bytes(keys[jwt.get_unverified_header(tokens[0])["kid"]])
    assert (
        jwt.decode(tokens[0], jwt.Key.load(key, "EdDSA"), audience=agent.subject)["task_id"]
        == task.task_id
    )
    with refused("UNAUTHENTICATED"):
        agent.using(tokens[0]).GetTask(task_id=task.task_id)


def test_cancel_reaches_a_grpc_endpoint(stage):
    started, stopped = threading.Event(), threading.Event()

    def execute(dispatch, context):
        context.add_callback(stopped.set)
        started.set()
        stopped.wait(30)
        yield from ()

    stage.allow()
    stage.endpoint(grpc_endpoint(execute))
    task = stage.submit()
    assert started.wait(30)
    stage.caller.CancelTask(task_id=task.task_id)
    assert stopped.wait(20)


def test_a_grpc_write_that_breaks_off_is_unknown(stage):
    def execute(dispatch, context):
        context.abort(grpc.StatusCode.UNAVAILABLE, "going down")
        yield

    stage.allow()
    stage.endpoint(grpc_endpoint(execute), scope=WRITE)
    ended = stage.ended(stage.submit())
    assert (ended.error.reason, ended.attempt) == ("OUTCOME_UNKNOWN", 1)


def test_an_http_endpoint_gets_the_payload_as_its_body_and_details_in_headers(stage):
    seen = []
    stage.skill = name("技能")
    stage.allow()
    stage.endpoint(http_endpoint(lambda headers, body: seen.append(headers) or (200, body)))
    context = {"note": "一\r\nInjected: yes"}
    task = stage.submit(payload_json=PAYLOAD, context_json=json.dumps(context, indent=1))
    assert stage.ended(task).output_json == PAYLOAD
    [headers] = seen
    assert (headers["Reach-Task-Id"], headers["Reach-Attempt"]) == (task.task_id, "1")
    assert unquote(headers["Reach-Skill"]) == stage.skill
    assert headers["Reach-Caller"] == stage.caller.subject
    assert json.loads(headers["Reach-Context"]) == context
    assert "Injected" not in headers


def test_an_http_endpoint_streams_events_and_resumes_from_its_checkpoint(stage):
    def respond(headers, body):
        if "Reach-Checkpoint" not in headers:
            return 200, 'event: checkpoint\ndata: {"row": 3}\n\n', SSE
        return (
            200,
            ': ping\r\n\r\nevent: progress\r\ndata: {"fraction": 0.5, "message": "半"}\r\n\r\n'
            "event: chunk\ndata: one\ndata:  two\n\n"
            f"event: output\ndata: {headers['Reach-Checkpoint']}\n\n",
            SSE,
        )

    stage.allow()
    stage.endpoint(http_endpoint(respond))
    progress, chunk, last = stage.events(stage.submit())[-3:]
    assert (progress.progress.message, chunk.chunk) == ("半", "one\n two")
    assert json.loads(last.state.output_json) == {"row": 3}


@pytest.mark.parametrize(
    ("answer", "reason", "unknown"),
    [
        ((503, "overloaded"), "OUTCOME_UNKNOWN", True),
        ((400, "no such region"), "SKILL_ERROR", False),
        ((409, '{"reason": "NO_STOCK", "message": "none"}'), "NO_STOCK", False),
        ((307, "", {"Location": "/elsewhere"}), "INVALID_OUTPUT", True),
        ((200, "<html>"), "INVALID_OUTPUT", True),
        ((200, b'"\xff"'), "INVALID_OUTPUT", True),
        ((200, b" " * (MAX_PAYLOAD_BYTES + 1)), "TOO_LARGE", True),
    ],
    ids=["5xx", "4xx", "own reason", "redirect", "not JSON", "not UTF-8", "too large"],
)
def test_an_http_write_is_sent_once_whatever_the_answer(stage, answer, reason, unknown):
    calls = []
    stage.allow()
    stage.endpoint(http_endpoint(lambda *_: calls.append(1) or answer), scope=WRITE)
    ended = stage.ended(stage.submit())
    assert (ended.error.reason, ended.outcome_unknown, len(calls)) == (reason, unknown, 1)


@pytest.mark.parametrize(("scope", "status"), [(READ, 500), (WRITE, 429)])
def test_an_http_call_is_repeated_when_that_is_safe(stage, scope, status):
    answers = iter([(status, ""), (200, "1")])
    stage.allow()
    stage.endpoint(http_endpoint(lambda *_: next(answers)), scope=scope)
    assert stage.ended(stage.submit()).output_json == "1"


@pytest.mark.parametrize("scheme", ["http", "grpc"])
def test_a_write_to_a_dead_endpoint_moves_on_unseen(stage, closed_port, scheme):
    stage.allow(fallback_action="return_error")
    dead = stage.endpoint(f"{scheme}://127.0.0.1:{closed_port}", scope=WRITE)
    task = stage.submit()
    assert task.agent_id == dead.subject
    stage.endpoint(http_endpoint(lambda *_: (204, "")), scope=WRITE)
    assert stage.ended(task).output_json == "null"


def test_a_name_that_resolves_to_the_mesh_itself_is_never_called(stage):
    stage.allow()
    port = stage.mesh["audit"].metrics_address.rpartition(":")[2]
    stage.endpoint(f"http://localhost:{port}/metrics")
    task = stage.submit()
    assert "mesh's own" in stage.audited(task_id=task.task_id, kind="attempt")[0].detail
    stage.caller.CancelTask(task_id=task.task_id)


def test_an_endpoint_never_runs_more_than_its_limit(stage):
    slots, overruns = threading.Semaphore(2), []

    def respond(headers, body):
        if not slots.acquire(blocking=False):
            overruns.append(1)
        threading.Event().wait(0.02)
        slots.release()
        return 200, "1"

    stage.allow()
    stage.endpoint(http_endpoint(respond), max_concurrency=2)
    tasks = [stage.submit() for _ in range(20)]
    assert {state(stage.ended(task)) for task in tasks} == {"succeeded"}
    assert not overruns
