"""The gateway's endpoints, over real HTTP to a real mesh."""

import http.client
import json
from contextlib import closing

import pytest

from agentreach.v1 import common_pb2
from agentreach.wire.errors import CODES
from reach_gateway.messages import MAX_BODY_BYTES
from reach_gateway.problems import status_of
from tests.gateway.client import assert_problem, send
from tests.support.waiting import until

PREVIEW = "/v1/route/preview"


@pytest.fixture
def preview(mesh):
    def post(body, token=mesh.admin_token, **headers):
        return send(mesh["gateway"].address, "POST", PREVIEW, body, token, **headers)

    return post


def test_discovery_needs_no_token(mesh):
    answer = send(mesh["gateway"].address, "GET", "/v1/discovery")
    assert answer.body == {"address": mesh.address, "tls": False}


def test_the_gateway_is_listed_and_its_probe_says_ready(mesh, admin):
    gateway = mesh["gateway"]
    assert ("gateway", gateway.address) in [
        (r.service, r.address) for r in admin.Discover().replicas
    ]
    with closing(http.client.HTTPConnection(gateway.metrics_address, timeout=60)) as probe:
        probe.request("GET", "/readyz")
        assert probe.getresponse().read() == b"ok\n"


def test_preview_says_who_would_run_a_call_or_what_refuses_it(mesh, admin, preview, unique):
    skill, caller, provider = unique("skill"), unique("caller"), unique("provider")
    offered = common_pb2.Skill(name=skill, scope=common_pb2.SCOPE_READ_ONLY)
    agent = common_pb2.Agent(agent_id=provider, skills=[offered])
    admin.using(mesh.token(provider, provides=[skill])).Register(agent=agent)
    condition = f"context.id == {2**53 + 1}"
    route = {"name": caller, "source": caller, "target_skill": skill, "condition": condition}
    admin.apply(json.dumps({"route": route}))
    question = {"source": caller, "skill": skill, "context": {"id": 2**53 + 1}, "payload": None}

    until(lambda: preview(question).body["allowed"])
    allowed = preview(json.dumps(question).encode("utf-8-sig")).body
    assert (allowed["skill"], allowed["rule"], allowed["reason"]) == (skill, caller, None)
    assert [candidate["agent_id"] for candidate in allowed["candidates"]] == [provider]

    refused = preview(question | {"context": {"id": 2**53}})
    assert (refused.status, refused.body["allowed"]) == (200, False)
    assert refused.body["reason"] == "ROUTE_DENIED"


def test_the_router_sees_the_callers_token_and_not_the_gateways(mesh, preview):
    answer = preview({"source": "other", "skill": "x"}, mesh.token("plain"))
    assert_problem(answer, 403, "PERMISSION_DENIED", "'plain'")


@pytest.mark.parametrize("token", [None, "forged", "caf\xe9"])
def test_a_missing_or_bad_token_is_unauthenticated(preview, token):
    answer = preview({"skill": "x"}, token)
    assert_problem(answer, 401, "UNAUTHENTICATED")
    assert answer.headers["WWW-Authenticate"] == "Bearer"


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"{", "truncated"),
        (b"{'skill': 1}", "malformed"),
        (b"[]", "object"),
        (b'{"skill": "\xff"}', "utf-8"),
        (b'{"skill": "\\ud800"}', "half of a surrogate pair"),
        (b'{"skill": "\\ud800", "source": "x"}', "surrogate pair"),
        (b'{"skill": "x", "context": ' + b"[" * 100_000, "body"),
        ({}, "skill"),
        ({"skill": 1}, "skill"),
        ({"skill": "x", "sorce": "y"}, "sorce"),
        ({"skill": "x", "context": [1]}, "context"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_bad_body_is_refused_with_its_cause(preview, body, cause):
    assert_problem(preview(body), 400, "INVALID_ARGUMENT", cause)


def test_a_body_over_the_limit_is_refused_whether_or_not_it_says_so(preview):
    assert_problem(preview(b"", **{"Content-Length": MAX_BODY_BYTES + 1}), 413, "TOO_LARGE")
    assert_problem(preview(iter([b" " * MAX_BODY_BYTES, b" "])), 413, "TOO_LARGE")


def test_a_wrong_path_or_method_is_a_problem_too(mesh):
    assert_problem(send(mesh["gateway"].address, "GET", "/v1/nothing"), 404, "NOT_FOUND")
    wrong_method = send(mesh["gateway"].address, "GET", PREVIEW)
    assert_problem(wrong_method, 405, "INVALID_ARGUMENT")
    assert wrong_method.headers["Allow"] == "POST"


def test_every_reason_has_an_error_status():
    assert all(status_of(reason) >= 400 for reason in [*CODES, "A_HANDLERS_OWN"])
