"""The Go, TypeScript and Java examples, and grpcurl, on a real mesh."""

import json
import os
import re
import subprocess
from contextlib import ExitStack
from pathlib import Path

import grpc
import jwt
import pytest
from jwt.utils import base64url_encode

from agentreach.v1 import agent_pb2, agent_pb2_grpc
from agentreach.wire.channels import CLIENT_OPTIONS
from agentreach.wire.errors import CODES
from tests.support.agents import grpc_endpoint
from tests.support.stage import name
from tests.support.waiting import until
from tools.programs import find

pytestmark = pytest.mark.timeout(900)  # The first use builds the examples.
ROOT = Path(__file__).parents[2]


@pytest.fixture
def start(stage, examples):
    """Every example offers `count`, so a test takes its agents out of the mesh when it ends."""

    def leave(subject):
        for agent in listed(stage, subject):
            stage.admin.Deregister(agent_id=subject, instance_id=agent.instance_id)

    def start(language, role, subject, *arguments):
        token = stage.mesh.token(subject, provides=["count"])
        process = subprocess.Popen(
            [*examples[language][role], *arguments],
            env={**os.environ, "REACH_ADDRESS": stage.mesh.address, "REACH_TOKEN": token},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
        )
        stack.callback(leave, subject)
        stack.enter_context(process)
        stack.callback(process.kill)
        process.subject = subject
        return process

    with ExitStack() as stack:
        yield start


def listed(stage, subject):
    return stage.client(subject).ListAgents().agents


def ready(agent):
    assert agent.stdout.readline() == f"{agent.subject} is ready\n", agent.stderr.read()
    return agent


def test_a_task_called_from_java_fails_over_from_go_to_typescript(stage, start):
    go, typescript = (start(each, "agent", name(each)) for each in ("go", "typescript"))
    ready(go)
    stage.admin.Drain(agent_id=ready(typescript).subject)
    caller = start("java", "caller", "visitor", "count", '{"to": 25}')
    until(
        lambda: any(
            task.agent_id == go.subject and stage.now(task).HasField("progress")
            for task in stage.admin.ListTasks(skill="count").tasks
        ),
        timeout=120,
    )
    go.kill()
    stage.admin.Drain(agent_id=typescript.subject, undo=True)

    assert json.loads(caller.stdout.read()) == {"counted": 25, "by": typescript.subject}
    assert caller.wait() == 0
    assert caller.stderr.readline() == f"attempt 1 on {go.subject}\n"
    resumed = re.search(rf'on {typescript.subject}\nprogress "(\d+)"', caller.stderr.read())
    assert int(resumed[1]) > 1


@pytest.mark.parametrize("language", ["go", "typescript", "java"])
def test_an_example_calls_another_skill_and_runs_only_what_the_mesh_sends(stage, start, language):
    dispatches = []

    def execute(dispatch, context):
        dispatches.append(dispatch)
        yield {"output_json": '"华南"'}

    agent = start(language, "agent", name(language))
    stage.allow()
    stage.endpoint(grpc_endpoint(execute))
    ready(agent)
    good, bad = (
        start(language, "caller", "visitor", "count", json.dumps(payload))
        for payload in ({"to": 1, "then": stage.skill}, {"to": "many"})
    )
    assert json.loads(good.stdout.read()) == {"counted": 1, "by": agent.subject, "then": "华南"}
    assert "INVALID_INPUT" in bad.stderr.read()
    assert (good.wait(), bad.wait()) == (0, 1)
    [nested] = dispatches
    assert (nested.caller, nested.origin) == (agent.subject, "visitor")

    # The mesh's own token for another agent, that token readdressed, and none.
    header, _, signature = nested.dispatch_token.split(".")
    claims = jwt.decode(nested.dispatch_token, options={"verify_signature": False})
    readdressed = base64url_encode(json.dumps({**claims, "aud": agent.subject}).encode()).decode()
    [registered] = listed(stage, agent.subject)
    with grpc.insecure_channel(registered.endpoint.removeprefix("grpc://"), CLIENT_OPTIONS) as line:
        for token in (nested.dispatch_token, f"{header}.{readdressed}.{signature}", ""):
            nested.dispatch_token = token
            request = agent_pb2.ExecuteRequest(dispatch=nested)
            [answer] = agent_pb2_grpc.AgentServiceStub(line).Execute(request, timeout=30)
            assert answer.report.refusal == agent_pb2.REFUSAL_UNAVAILABLE


def test_grpcurl_drives_a_call_through_reflection_alone(stage, tmp_path):
    def grpcurl(*arguments, request=None):
        flags = ["-plaintext", "-expand-headers", "-H", "authorization: Bearer ${REACH_TOKEN}"]
        flags += ["-d", json.dumps(request)] if request else []
        command = [find("grpcurl"), *flags, stage.mesh.address, *arguments]
        env = {**os.environ, "REACH_TOKEN": stage.caller.token}
        return subprocess.check_output(command, cwd=tmp_path, env=env, text=True)

    stage.allow()
    stage.endpoint(grpc_endpoint(lambda dispatch, _: [{"output_json": dispatch.payload_json}]))
    service = "agentreach.v1.ExecutorService"
    assert service in grpcurl("list").split()
    request = {"skill": stage.skill, "payload_json": '{"to": 3}'}
    task_id = json.loads(grpcurl(f"{service}/Submit", request=request))["task"]["task_id"]
    assert "TASK_STATE_SUCCEEDED" in grpcurl(f"{service}/WatchTask", request={"task_id": task_id})
    task = json.loads(grpcurl(f"{service}/GetTask", request={"task_id": task_id}))["task"]
    assert task["output_json"] == '{"to": 3}'


def test_the_protocol_page_lists_every_reason_with_its_code():
    rows = re.findall(r"^\| (`.*`) \| `(\w+)` \|", (ROOT / "docs/protocol.md").read_text(), re.M)
    assert {r: code for reasons, code in rows for r in re.findall(r"\w+", reasons)} == CODES


def test_no_lock_file_says_where_a_package_came_from():
    packages = json.loads((ROOT / "examples/typescript/package-lock.json").read_text())["packages"]
    assert not [path for path, package in packages.items() if "resolved" in package]
