"""Reading a body and sending a request again change nothing of what the caller meant."""

from contextlib import suppress

import pytest

from agentreach.v1 import common_pb2
from agentreach.v1 import executor_pb2 as executor
from agentreach.wire.errors import ReachError
from reach_gateway.mesh import Mesh
from reach_gateway.rest.reading import MAX_ITEMS, fill, members_of
from tests.gateway.client import assert_problem, send
from tests.support.stage import Stage


@pytest.mark.parametrize(
    ("asked", "times"),
    [
        (executor.AnswerRequest(task_id="t", question_id="q"), 2),
        (executor.AnswerRequest(task_id="t"), 1),
        (executor.DecideRequest(task_id="t", approve=True), 1),
        (executor.CancelTaskRequest(task_id="t"), 2),
    ],
)
async def test_a_lost_reply_never_settles_the_next_question_or_approval(asked, times):
    sent = []

    class LosesOneReply(Mesh):
        async def _send(self, request, token, timeout_s):
            sent.append(request)
            if len(sent) == 1:
                raise ReachError("UNAVAILABLE", "it hung up", retryable=True)

    with suppress(ReachError):
        await LosesOneReply(None).call(asked, "token")
    assert len(sent) == times


def test_a_label_keeps_the_text_that_it_was_written_in():
    agent = common_pb2.Agent()
    fill(agent, members_of('{"metadata": {"release": 1.10, "team": "\\u5e93", "on": true}}'))
    assert dict(agent.metadata) == {"release": "1.10", "team": "库", "on": "true"}


def test_an_endless_list_is_refused_before_it_is_filled():
    request = executor.SubmitRequest()
    with pytest.raises(ReachError, match=f"'files'.*{MAX_ITEMS}"):
        fill(request, members_of('{"files": [' + "{}," * MAX_ITEMS + "{}]}"))
    assert not request.files


def test_documents_are_read_as_json_and_only_for_an_operator(mesh):
    def apply(body, token, **headers):
        path = "/v1/documents?dry_run=true"
        return send(mesh["gateway"].address, "POST", path, body, token, **headers)

    skill = {"name": "rain", "description": "🌧"}
    answer = apply({"skill": skill}, mesh.admin_token, **{"Content-Type": "application/json"})
    assert answer.body["changes"][0]["after"] == skill
    with Stage(mesh) as stage:
        assert_problem(apply(b"not: [parsed", stage.caller.token), 403, "PERMISSION_DENIED")
