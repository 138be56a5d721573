"""Every RPC in the contracts against every kind of caller."""

import base64
import json
from types import SimpleNamespace

import grpc
import pytest

from agentreach.v1 import executor_pb2
from agentreach.wire.channels import CLIENT_OPTIONS, bearer
from agentreach.wire.ids import now_ms
from reach_model.files import parse_documents
from reach_model.identity import Caller
from reach_server.tokens import SigningKey, sign_identity
from tests.support.client import METHODS, message_classes
from tests.support.files import upload
from tests.support.stage import Stage, name
from tests.support.waiting import until

STRANGERS = ("none", "garbage", "expired", "forged", "altered", "unsigned", "revoked", "dispatch")
KNOWN = {"agent", "other_agent", "owner", "other_owner", "approver", "auditor", "admin", "service"}
OPERATORS = {"owner", "admin"}
VIEWERS = {"agent", "auditor", *OPERATORS}
REFUSALS = (grpc.StatusCode.PERMISSION_DENIED, grpc.StatusCode.NOT_FOUND)


def new_route(world):
    route = {"route": {"name": name("route"), "target_skill": world.skill, "source": "nobody"}}
    return parse_documents(json.dumps(route), "route.yaml")


def applied_route(world):
    return world.admin.Apply(documents=new_route(world)).changes[0].name


def task(world):
    """Waits for approval, and was submitted by the agent."""
    return world.submit().task_id


def asking_task(world):
    """Submitted by the agent, and shows a question."""
    asked = world.submit(skill=world.curious_skill)
    token = world.curious.next().dispatch_token
    world.curious.agent.Submit(parent_token=token, question={"text": "Sure?"})
    return asked.task_id


def passed_file(world):
    """Of a task like `task`."""
    submitted = world.submit(files=[upload(world.caller, b"content")])
    return {"task_id": submitted.task_id, "file_id": submitted.input_files[0].file_id}


def attachment(world):
    """For a task that the agent runs."""
    link = world.attach(world.caller.subject, skills=[{"name": (skill := name("own"))}])
    world.allow(skill)
    world.admin.Submit(skill=skill)
    return {"dispatch_token": link.next().dispatch_token, "file": upload(world.caller, b"")}


def instance(world):
    """A process of the agent."""
    registered = world.register(world.caller.subject, skills=[{"name": name("own")}])
    return {"agent_id": registered.subject, "instance_id": registered.instance_id}


# For each RPC: who gets an answer, and a request that concerns the agent or the owner's skill.
# A list gives a function too, which says whether the answer shows what it should not to others.
RULES = {
    "Discover": (KNOWN, lambda w: {}),
    "Register": (
        {"agent", "admin"},
        lambda w: {"agent": {"agent_id": w.caller.subject, "skills": [{"name": name("own")}]}},
    ),
    "Heartbeat": ({"agent", "admin"}, instance),
    "KeepAlive": (KNOWN, lambda w: {}),
    "Deregister": ({"agent", "admin"}, instance),
    "ListAgents": (
        {"auditor", *OPERATORS},
        lambda w: {},
        lambda w, r: w.provider in [agent.agent_id for agent in r.agents],
    ),
    "Drain": (OPERATORS, lambda w: {"agent_id": w.provider, "undo": True}),
    "Apply": (OPERATORS, lambda w: {"documents": new_route(w)}),
    "DeleteDocument": (OPERATORS, lambda w: {"kind": "route", "name": applied_route(w)}),
    "ListDocuments": (
        {"auditor", *OPERATORS},
        lambda w: {"kind": "route"},
        lambda w, r: w.route in [document.name for document in r.documents],
    ),
    "IssueToken": (OPERATORS, lambda w: {"subject": f"{w.skill}.worker", "provides": [w.skill]}),
    "RevokeToken": ({"admin"}, lambda w: {"subject": name("victim")}),
    "Watch": ({"service"}, lambda w: {"topics": ["TOPIC_TRUST"]}),
    "GetRevision": ({"service"}, lambda w: {"topics": ["TOPIC_TRUST"]}),
    "Announce": ({"service"}, lambda w: {}),
    "VerifyToken": ({"service"}, lambda w: {}),
    "PutAnchor": ({"service"}, lambda w: {}),
    "GetAnchor": ({"service"}, lambda w: {}),
    "Preview": ({"agent", "admin"}, lambda w: {"source": w.caller.subject, "skill": w.skill}),
    "ListSkills": ({"agent", "admin"}, lambda w: {"source": w.caller.subject}),
    "Search": ({"agent", "admin"}, lambda w: {"source": w.caller.subject, "query": w.skill}),
    "DescribeSkill": ({"agent", "admin"}, lambda w: {"source": w.caller.subject, "name": w.skill}),
    "Resolve": ({"service"}, lambda w: {"sync_id": 1}),
    "Submit": ({"agent", "admin"}, lambda w: {"skill": w.skill}),
    "GetTask": (VIEWERS, lambda w: {"task_id": task(w)}),
    "CancelTask": (VIEWERS - {"auditor"}, lambda w: {"task_id": task(w)}),
    "ListTasks": (
        VIEWERS,
        lambda w: {"caller": w.caller.subject, "skill": w.skill},
        lambda w, r: bool(r.tasks),
    ),
    "WatchTask": (VIEWERS, lambda w: {"task_id": task(w)}),
    "ReadEvents": (VIEWERS, lambda w: {"task_id": task(w)}),
    "GetTrace": (VIEWERS, lambda w: {"id": task(w)}),
    "ListApprovals": (
        VIEWERS | {"approver"},
        lambda w: {},
        lambda w, r: w.waiting in [approval.task_id for approval in r.approvals],
    ),
    "Decide": ({"approver", "admin"}, lambda w: {"task_id": task(w)}),
    "Answer": ({"agent", "admin"}, lambda w: {"task_id": asking_task(w), "answer_json": "1"}),
    "Session": (
        VIEWERS,
        lambda w: {"commands": [{"get": {"task_id": task(w)}}]},
        lambda w, r: r.replies[0].HasField("task"),
    ),
    "Attach": (KNOWN, lambda w: {"instance_id": name("instance")}),
    "Upload": (KNOWN, lambda w: {"file": {"name": "empty"}}),
    "Download": (VIEWERS | {"approver"}, passed_file),
    "AttachFile": ({"agent"}, attachment),
    "Append": ({"service"}, lambda w: {}),
    "Query": (
        VIEWERS,
        lambda w: {"task_id": w.waiting},
        lambda w, r: bool(r.records),
    ),
    "Export": ({"auditor", "admin"}, lambda w: {}),
    "Verify": ({"auditor", "admin"}, lambda w: {}),
    "CheckReplica": ({"auditor", "admin"}, lambda w: {}),
}


def with_claims(token, header=None, signature=None, **claims):
    def encode(value):
        return base64.urlsafe_b64encode(json.dumps(value).encode()).decode().rstrip("=")

    head, body, signed = token.split(".")
    body = encode(json.loads(base64.urlsafe_b64decode(body + "==")) | claims)
    return f"{encode(header) if header else head}.{body}.{signed if signature is None else ''}"


@pytest.fixture(scope="module")
def world(mesh):
    with Stage(mesh) as stage:
        stage.caller = stage.client(name("agent"), provides=["own_*"])
        stage.route = stage.allow(source=stage.caller.subject)
        link = stage.attach()
        stage.provider = link.agent.subject
        stage.curious_skill = f"{stage.skill}.curious"
        stage.allow(stage.curious_skill)
        stage.curious = stage.attach(skills=[{"name": stage.curious_skill}])
        stage.submit()
        dispatch_token = link.next().dispatch_token
        stage.document("policy", effect="require_approval")
        stage.waiting = until_parked(stage)
        stage.audited(task_id=stage.waiting)
        admin = {"kind": "human", "roles": ["admin"]}
        revoked = stage.client(name("revoked"), **admin)
        stage.admin.RevokeToken(subject=revoked.subject)
        forged = Caller("admin", "human", ("admin",), (), "id", now_ms(), now_ms() + 10**7)
        stage.tokens = SimpleNamespace(
            none=None,
            garbage="garbage",
            expired=mesh.token("admin", lifetime_s=-1, **admin),
            forged=sign_identity(SigningKey(), forged),
            altered=with_claims(stage.caller.token, roles=["admin", "service"]),
            unsigned=with_claims(mesh.admin_token, {"alg": "none"}, signature=""),
            revoked=revoked.token,
            dispatch=dispatch_token,
            agent=stage.caller.token,
            other_agent=mesh.token(name("other"), provides=["own_*"]),
            owner=mesh.token(name("owner"), kind="human", roles=[f"owner:{stage.skill}*"]),
            other_owner=mesh.token(name("owner"), kind="human", roles=["owner:elsewhere.*"]),
            approver=mesh.token(name("approver"), kind="human", roles=["approver"]),
            auditor=mesh.token(name("auditor"), kind="human", roles=["auditor"]),
            admin=mesh.admin_token,
            service=mesh.token(name("service"), kind="tool", roles=["service"]),
        )
        yield stage


def until_parked(stage):
    parked = executor_pb2.TASK_STATE_WAITING_APPROVAL
    return until(lambda: (task := stage.submit()).state == parked and task.task_id)


def first_answer(channel, rpc, token, fields):
    """The first response, or the status that came instead."""
    method = METHODS[rpc]
    request, response = message_classes(method)
    path = f"/{method.containing_service.full_name}/{rpc}"
    # On the wire every RPC is a two-way stream.
    call = channel.stream_stream(path, request.SerializeToString, response.FromString)(
        iter([request(**fields)]), metadata=bearer(token) if token else (), timeout=60
    )
    try:
        return next(call, None)
    except grpc.RpcError as failure:
        return failure
    finally:
        call.cancel()


def test_every_rpc_has_a_rule():
    assert RULES.keys() == METHODS.keys()


@pytest.mark.parametrize("rpc", METHODS)
def test_only_the_right_callers_get_an_answer(world, rpc):
    allowed, request, *reveals = RULES[rpc]
    service = METHODS[rpc].containing_service.name.removesuffix("Service").lower()
    # Every service has ReplicaService, and the executor has FileService.
    service = "executor" if service in ("replica", "file") else service
    with grpc.insecure_channel(world.mesh[service].address, CLIENT_OPTIONS) as channel:
        for who in STRANGERS:
            for way in (channel, world.admin.channel):  # Directly, and through the relay.
                answer = first_answer(way, rpc, getattr(world.tokens, who), {})
                assert answer.code() == grpc.StatusCode.UNAUTHENTICATED, who
        answered = set()
        for who in sorted(KNOWN):
            answer = first_answer(channel, rpc, getattr(world.tokens, who), request(world))
            if isinstance(answer, grpc.RpcError):
                # A service's empty request gets past the check and is then found wanting.
                if answer.code() not in REFUSALS:
                    assert who == "service", (who, answer)
                    answered.add(who)
            elif not reveals or reveals[0](world, answer):
                answered.add(who)
    assert answered == allowed
