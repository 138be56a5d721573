"""Callers, agents and operators that speak only HTTP."""

import http.client
import json
import time
from contextlib import closing

import jsonschema_rs
import jwt
import openapi_spec_validator
import pytest

from reach_gateway.mesh import METHODS
from reach_gateway.rest.table import ENDPOINTS
from reach_model.audit_chain import verify_export
from tests.gateway.client import assert_problem, send
from tests.support.agents import http_endpoint
from tests.support.stage import Stage, name
from tests.support.waiting import until

NOT_FOR_HTTP = {
    *("Watch", "GetRevision", "Announce", "VerifyToken", "PutAnchor", "GetAnchor"),
    *("Resolve", "Append", "Session", "Attach", "ReadEvents", "AttachFile", "KeepAlive"),
}


@pytest.fixture(scope="module")
def description(mesh):
    return send(mesh["gateway"].address, "GET", "/openapi.json").body


@pytest.fixture
def stage(mesh, description):
    """Its `http` checks each successful answer against the OpenAPI description."""

    def http(method, path, body=None, *, by=None, **fields):
        headers = fields.pop("headers", {})
        token = (by or staged.caller).metadata[0][1].removeprefix("Bearer ")
        answer = send(
            mesh["gateway"].address, method, path.format(**fields), body, token, **headers
        )
        if answer.status < 300:
            operation = description["paths"][path.partition("?")[0]][method.lower()]
            schema = operation["responses"][str(answer.status)]["content"]["application/json"]
            jsonschema_rs.validate(description | schema["schema"], answer.body)
        return answer

    with Stage(mesh) as staged:
        staged.http = http
        yield staged


def follow(stage, task_id, **headers):
    """Yields the status, then each event's id, name and data."""
    with closing(http.client.HTTPConnection(stage.mesh["gateway"].address, timeout=60)) as client:
        headers["Authorization"] = f"Bearer {stage.caller.token}"
        client.request("GET", f"/v1/tasks/{task_id}/events", headers=headers)
        response = client.getresponse()
        yield response.status
        frame = {}
        for line in response:
            field, _, value = line.decode().rstrip("\n").partition(": ")
            frame[field] = value
            if line == b"\n":
                if "data" in frame:
                    yield int(frame["id"]), frame["event"], json.loads(frame["data"])
                frame = {}


def test_the_description_is_valid_and_covers_every_rpc_that_people_use(description):
    openapi_spec_validator.validate(description)
    served = {each.rpc.DESCRIPTOR.name for group in ENDPOINTS.values() for each in group}
    assert {METHODS[name][1].name for name in METHODS.keys() - served} <= NOT_FOR_HTTP


def test_an_http_service_registers_is_called_and_leaves(stage):
    seen, provider = [], stage.client(name("team/stock"), provides=["*"])
    url = stage.enter_context(
        http_endpoint(lambda headers, body: seen.append(headers) or (200, body))
    )
    agent = {
        "agent_id": provider.subject,
        "agent_name": "库存",
        "capabilities": [{"skill": stage.skill, "scope": "read_only", "allowed_callers": ["*"]}],
        "endpoint": url,
        "status": "active",
        "metadata": {"sla_ms": 5000},
    }
    leases = [stage.http("POST", "/v1/agents", agent, by=provider).body for _ in range(2)]
    [listed] = stage.http("GET", "/v1/agents", by=provider).body["agents"]
    assert (listed["instance_id"], listed["metadata"]) == (
        leases[1]["instance_id"],
        {"sla_ms": "5000"},
    )

    payload = {"n": 2**53 + 1, "text": "华南 🌧️"}
    trace = "4bf92f3577b34da6a3ce929d0e0e4736"
    headers = {"Idempotency-Key": "k", "traceparent": f"00-{trace}-00f067aa0ba902b7-01"}
    call = {"skill": stage.skill, "payload": payload, "wait_ms": 10_000}
    first, again = (stage.http("POST", "/v1/tasks", call, headers=headers) for _ in range(2))
    assert (first.status, first.body["output"], first.body["trace_id"]) == (200, payload, trace)
    assert (again.body, len(seen)) == (first.body, 1)
    assert first.headers["Location"] == f"/v1/tasks/{first.body['task_id']}"
    changed = stage.http("POST", "/v1/tasks", call | {"payload": 1}, headers=headers)
    assert_problem(changed, 409, "IDEMPOTENCY_CONFLICT")

    token = seen[0]["Reach-Dispatch-Token"]
    keys = jwt.PyJWKSet.from_dict(
        send(stage.mesh["gateway"].address, "GET", "/v1/dispatch-keys").body
    )
    key = keys[jwt.get_unverified_header(token)["kid"]]
    assert jwt.decode(token, key, audience=provider.subject)["sub"] == stage.caller.subject

    instance = "/v1/agents/{agent_id}/instances/{instance_id}"
    ids = {"agent_id": provider.subject, "instance_id": listed["instance_id"], "by": provider}
    assert stage.http("POST", f"{instance}/heartbeat", **ids).status == 200
    assert stage.http("DELETE", instance, **ids).status == 200
    assert_problem(stage.http("POST", f"{instance}/heartbeat", **ids), 404, "LEASE_LOST")


def test_events_stream_live_and_resume_from_the_last_id(stage):
    stage.allow()
    link = stage.attach()
    accepted = stage.http("POST", "/v1/tasks", {"skill": stage.skill, "wait_ms": 0})
    task_id, dispatch = accepted.body["task_id"], link.next()
    assert (accepted.status, accepted.body["state"]) == (202, "running")
    with closing(follow(stage, task_id)) as events:
        assert (next(events), next(events)[:2]) == (200, (1, "attempt"))
        link.report(dispatch, chunk="a\n\nevent: forged\r\n")
        assert next(events)[2]["chunk"] == "a\n\nevent: forged\r\n"

    link.report(dispatch, output_json='{\n\n"n": 9007199254740993\r\n}')
    _, (sequence, kind, last) = follow(stage, task_id, **{"Last-Event-ID": "2"})
    assert (sequence, kind, last["state"]["output"]) == (3, "state", {"n": 2**53 + 1})
    assert list(follow(stage, task_id, **{"Last-Event-ID": "3"})) == [204]
    assert next(follow(stage, task_id, **{"Last-Event-ID": "x"})) == 400
    assert next(follow(stage, "0" * 32)) == 404


def test_people_approve_reply_and_cancel(stage):
    stage.allow()
    link = stage.attach(require_permission=True)
    stage.caller = stage.client(name("ada"), kind="human")
    ids = {"task_id": stage.submit({"to": "all"}).task_id}
    assert stage.http("GET", "/v1/approvals").body["approvals"][0]["payload"] == {"to": "all"}
    assert_problem(
        stage.http("POST", "/v1/tasks/{task_id}/reject", {"approve": True}, **ids),
        400,
        "INVALID_ARGUMENT",
    )
    assert stage.http("POST", "/v1/tasks/{task_id}/approve", **ids).body["state"] == "running"

    asked = link.agent.Submit(parent_token=link.next().dispatch_token, question={"text": "Sure?"})
    assert stage.http("GET", "/v1/tasks/{task_id}", **ids).body["questions"][0]["text"] == "Sure?"
    stage.http("POST", "/v1/tasks/{task_id}/reply", {"answer": [1]}, **ids)
    assert stage.ended(asked.task).output_json == "[1]"
    assert stage.http("POST", "/v1/tasks/{task_id}/cancel", **ids).body["state"] == "cancelled"
    [listed] = stage.http("GET", "/v1/tasks?state=cancelled&page_size=5").body["tasks"]
    assert listed["task_id"] == ids["task_id"]
    assert stage.http("GET", "/v1/traces/{id}", id=ids["task_id"]).body["spans"]


def test_an_operator_applies_documents_and_reads_the_audit(stage):
    stage.attach(description="Counts pallets in a warehouse")
    route = f"\ufeffroute:\r\n  name: {stage.skill}\r\n  target_skill: {stage.skill}\r\n".encode()
    assert_problem(stage.http("POST", "/v1/documents", route), 403, "PERMISSION_DENIED")
    broken = stage.http("POST", "/v1/documents", b"route:\n  nam: x", by=stage.admin)
    assert_problem(broken, 400, "INVALID_DOCUMENT", "body:2")
    for path in ("/v1/documents?dry_run=true", "/v1/documents"):
        [change] = stage.http("POST", path, route, by=stage.admin).body["changes"]
        assert change["before"] is None

    assert stage.skill in [
        skill["name"] for skill in stage.http("GET", "/v1/skills").body["skills"]
    ]
    assert stage.http("GET", "/v1/skills/{name}", name=stage.skill).body["scope"] == "read_only"
    found = stage.http("POST", "/v1/skills/search", {"query": "pallets", "top_k": 1}).body
    assert [skill["name"] for skill in found["skills"]] == [stage.skill]
    assert stage.http("POST", "/v1/route/preview", {"skill": stage.skill}).body["allowed"]
    stage.http(
        "DELETE", "/v1/documents/{kind}/{name}", kind="route", name=stage.skill, by=stage.admin
    )

    recent = f"/v1/audit?kind=document&since_at_ms={int(time.time() - 600) * 1000}"
    until(
        lambda: any(
            stage.skill in r["rule"]
            for r in stage.http("GET", recent, by=stage.admin).body["records"]
        )
    )
    assert stage.http("GET", "/v1/audit/verify", by=stage.admin).body["intact"]
    assert_problem(stage.http("GET", "/v1/audit/export"), 403, "PERMISSION_DENIED")
    with closing(http.client.HTTPConnection(stage.mesh["gateway"].address, timeout=60)) as client:
        client.request(
            "GET", "/v1/audit/export", headers={"Authorization": f"Bearer {stage.mesh.admin_token}"}
        )
        assert verify_export(map(bytes.decode, client.getresponse()), None).intact


def test_tokens_are_issued_and_revoked(stage):
    issued = stage.http("POST", "/v1/tokens", {"subject": name("new")}, by=stage.admin).body
    holder = stage.admin.using(issued["token"])
    assert stage.http("GET", "/v1/mesh", by=holder).body["caller"] == issued["identity"]
    revocation = {"token_id": issued["identity"]["token_id"]}
    stage.http("POST", "/v1/tokens/revoke", revocation, by=stage.admin)
    until(lambda: stage.http("GET", "/v1/mesh", by=holder).status == 401)


@pytest.mark.parametrize(
    ("method", "path", "body", "cause"),
    [
        ("POST", "/v1/tasks", {"skill": "x", "paylod": 1}, "did you mean 'payload'"),
        ("POST", "/v1/tasks", {"skill": "x", "timeout_ms": -1}, "timeout_ms"),
        ("POST", "/v1/tasks", {"skill": "x", "timeout_ms": 2**40}, "timeout_ms"),
        ("POST", "/v1/tasks?wait_ms=0", {"skill": "x"}, "in the body"),
        ("GET", "/v1/tasks?state=done", None, "succeeded"),
        ("GET", "/v1/tasks?page_size=many", None, "page_size"),
        ("POST", "/v1/agents", {"agent_id": "a"}, "endpoint"),
        ("POST", "/v1/agents", {"capabilities": [{"scope": "all"}]}, "capabilities.0.scope"),
        ("POST", "/v1/agents", {"capabilities": {}}, "capabilities"),
        ("POST", "/v1/agents", {"status": "asleep"}, "status"),
    ],
)
def test_a_bad_request_names_its_cause(stage, method, path, body, cause):
    assert_problem(stage.http(method, path, body), 400, "INVALID_ARGUMENT", cause)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:1", "Origin": "http://localhost:1"}, 200),
        ({"Host": "[::1]:1"}, 200),
        ({"Host": "rebound.example"}, 403),
        ({"Host": "[oops"}, 403),
        ({"Origin": "https://other.example"}, 403),
        ({"Origin": "http://localhost:1"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_other_sites_cannot_reach_it_through_a_browser(mesh, headers, status):
    assert send(mesh["gateway"].address, "GET", "/v1/discovery", **headers).status == status
