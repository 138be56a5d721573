"""A caller with many calls open, whose submits share a stream to the executor."""

import json
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait

import pytest

from reach_gateway.sessions import BUSY_FROM, MAX_BATCHED_BYTES
from tests.gateway.client import assert_problem, send
from tests.support.stage import Stage

CALLS = 4 * BUSY_FROM


@pytest.fixture
def stage(mesh):
    """`CALLS` calls are waiting for the agent."""

    def post(path, body, token=None):
        return send(mesh["gateway"].address, "POST", path, body, token or staged.caller.token)

    def call(payload, **fields):
        body = {"skill": staged.skill, "payload": payload, "wait_ms": 20_000}
        return pool.submit(post, "/v1/tasks", body | fields)

    with Stage(mesh) as staged, ThreadPoolExecutor(CALLS + 1) as pool:
        staged.allow()
        staged.agent, staged.post, staged.call = staged.attach(), post, call
        staged.calls = [call({"n": number}) for number in range(CALLS)]
        staged.dispatches = [staged.agent.next() for _ in range(CALLS)]
        yield staged


def echo(stage, dispatch):
    stage.agent.finish(dispatch, json.loads(dispatch.payload_json))


def test_each_call_gets_its_own_answer(stage):
    assert_problem(stage.call({}, timeout_ms=2**32 - 1).result(), 413, "TOO_LARGE")
    large = {"text": "x" * MAX_BATCHED_BYTES}
    alone = stage.call(large)
    echo(stage, stage.agent.next())
    assert alone.result().body["output"] == large
    for dispatch in reversed(stage.dispatches):
        echo(stage, dispatch)
    outputs = [call.result().body["output"] for call in stage.calls]
    assert outputs == [{"n": number} for number in range(CALLS)]


def test_a_call_that_its_stream_drops_is_not_passed_off_as_refused(stage):
    stage.post("/v1/tokens/revoke", {"subject": stage.caller.subject}, stage.mesh.admin_token)
    dropped, _ = wait(stage.calls, 15, FIRST_COMPLETED)
    answer = dropped.pop().result()
    assert_problem(answer, 401, "UNAUTHENTICATED", "may have been accepted")
    assert answer.body["details"]["idempotency_key"]
    for dispatch in stage.dispatches:
        echo(stage, dispatch)
