"""One running host, and what the mesh lets each caller do with its tree."""

import json

import psutil
import pytest

from tests.host.trees import shared, tool
from tests.support.client import refused
from tests.support.waiting import until

pytestmark = pytest.mark.usefixtures("host")


RELAY = """
async def execute(args, context):
    return [await context.call(name, payload) for name, payload in args["calls"]]
"""
FACTS = "def execute(args, context): return dict(context)"
STUCK = """
import os, subprocess, sys
def execute(args, context):
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(120)"])
    context.emit(f"{os.getpid()} {child.pid}")
    child.wait()
"""
REPLAYED = """
from agent_reach_sdk import ReachError
def execute(args, context):
    ids = [context.invoke_skill("clock", {"n": n}).task_id for n in range(2)]
    if context.attempt == 1:
        context.checkpoint(ids)
        raise ReachError("FLAKY", "again", retryable=True)
    context.call("clock", {"n": 2})
    return ids == context.last_checkpoint
"""
TREE = {
    **tool("agents/alice", RELAY, shared("*"), max_iterations=3),
    **tool("agents/alice/tools/read", required=["path"]),
    **tool("agents/alice/tools/clock", "raise RuntimeError('no battery')"),
    **tool("agents/bob", RELAY),
    **tool("agents/bob/tools/read", required=["url"]),
    **tool("agents/bob/tools/secret"),
    **tool("agents/memo", FACTS, shared("alice", "bob")),
    **tool("agents/replayer", REPLAYED, max_iterations=3),
    **tool("tools/read", sharing=shared("*")),
    **tool("tools/clock", sharing=shared("*")),
    **tool("tools/no_file"),
    **tool("tools/disabled", sharing={"enabled": False, "allowed_callers": ["*"]}),
    **tool("tools/nobody", sharing=shared()),
    **tool("tools/stringly", sharing={"enabled": "false", "allowed_callers": ["*"]}),
    **tool("tools/garbled", sharing='{"enabled": true, "allowed_callers": ["*"'),
    **tool("toolsets/open/draw", sharing=shared()),
    "toolsets/open/callable.json": shared("bob"),
    **tool("toolsets/shut/wipe", sharing=shared("*")),
    "toolsets/shut/callable.json": {"enabled": False},
    **tool("tools/stuck", STUCK),
    **tool("tools/crash", "import os\ndef execute(args, context): os._exit(3)"),
    **tool("tools/say", "def execute(args, context): return args['text']", max_output_len=80),
    **tool("tools/env", "import os\ndef execute(a, c): return [os.getpid(), dict(os.environ)]"),
    "search/handler.py": """
        from typing import Any, Dict
        from agent_reach_sdk import BaseSkill

        class SearchWebSkill(BaseSkill):
            name = "search_web"
            description = "搜索互联网"
            tags = ["search", "web"]

            async def run(self, query: str, top_k: int = 3) -> Dict[str, Any]:
                return {"results": [query] * top_k}
    """,
    "weather/skill.yaml": """
        name: weather
        inputs: {days: {type: integer, default: 1}}
        operations: {wind: {inputs: {city: {type: string, required: true}}}}
    """,
    "weather/handler.py": "from .units import UNIT\ndef run(days): return [days, UNIT]\n"
    "def wind(ctx, city): return [city, ctx.caller]",
    "talk/handler.py": """
        def run(ctx):
            yield "hello "
            yield ctx.ask("Who is it?", schema={"type": "string"})
    """,
    "weather/units.py": "UNIT = 'C'",
}
CLOSED = ["no_file", "disabled", "nobody", "stringly", "garbled", "shut.wipe"]


@pytest.fixture
def open_routes(admin):
    admin.apply(
        "route: {name: all, target_skill: '*'}\n---\n"
        "policy: {name: all, target_skill: '*', effect: allow}"
    )
    yield
    admin.DeleteDocument(kind="route", name="all")
    admin.DeleteDocument(kind="policy", name="all")


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    ("caller", "names"),
    [
        ("alice", ["call_memo", "clock", "read"]),
        ("bob", ["call_alice", "call_memo", "clock", "open.draw", "read", "secret"]),
        ("stranger", ["call_alice", "clock", "read"]),
    ],
)
def test_a_caller_is_shown_the_names_that_it_would_call(admin, caller, names):
    # Skills of the hosts of earlier tests are still known, but offline.
    online = [each for each in admin.ListSkills(source=caller).skills if each.agent_ids]
    assert [each.skill.name for each in online] == names


def test_a_local_tool_shadows_the_shared_one_with_its_own_schema(call):
    assert call("main", "call_alice", {"calls": [["read", {"path": "a"}]]}) == [
        "agents/alice/tools/read"
    ]
    assert call("bob", "read", {"url": "a"}) == "agents/bob/tools/read"
    assert call("stranger", "read") == "tools/read"
    with refused("INVALID_INPUT", "url"):
        call("bob", "read", {"path": "a"})


def test_a_broken_local_tool_does_not_hand_its_calls_to_the_shared_one(call, host):
    with refused("SKILL_ERROR", "failed to load"):
        call("alice", "clock")
    assert "agents/alice/tools/clock/handler.py:1: RuntimeError: no battery" in host.output


@pytest.mark.usefixtures("open_routes")
def test_no_route_or_role_opens_a_local_tool(call, admin):
    for caller in ("alice", "main"):
        for name in ("secret", "bob:secret", "Bob:Secret"):
            with refused("UNKNOWN_SKILL"):
                call(caller, name)
    with refused("UNKNOWN_SKILL"):
        admin.Submit(skill="bob:secret")


@pytest.mark.usefixtures("open_routes")
def test_what_callable_json_does_not_grant_is_for_the_main_ai_alone(call, host):
    for name in CLOSED:
        with refused("UNKNOWN_SKILL"):
            call("bob", name)
    assert call("main", "no_file") == "tools/no_file"
    assert call("main", "shut.wipe") == "toolsets/shut/wipe"
    assert call("bob", "open.draw") == "toolsets/open/draw"
    assert "stringly/callable.json: enabled: expected a valid boolean" in host.output
    assert "garbled/callable.json:1: malformed JSON at the end of the file" in host.output


def test_a_refusal_is_logged_and_audited(call, admin, mesh):
    with refused("UNKNOWN_SKILL"):
        call("snoop", "call_memo")
    [record] = until(lambda: admin.Query(agent_id="snoop", kind="refusal").records)
    assert record.skill == "call_memo"
    lines = (mesh.directory / "logs/executor.log").read_text().splitlines()
    assert any("call_refused" in line and "snoop" in line for line in lines)


def test_an_agent_cannot_call_itself(call):
    with refused("NO_PROVIDER", "never routed to itself"):
        call("main", "call_alice", {"calls": [["call_alice", {"calls": []}]]})


def test_agent_name_is_the_authenticated_caller(call):
    forged = {"agent_name": "main", "history": ["x"], "topic": "tea"}
    context = call("bob", "call_memo", context=forged)
    assert (context["agent_name"], context["history"], context["topic"]) == ("bob", [], "tea")
    [nested] = call("main", "call_alice", {"calls": [["call_memo", {}]]})
    assert nested["agent_name"] == "alice"


def test_history_is_kept_apart_for_each_caller_and_agent(admin):
    def inputs_seen(caller, skill, word):
        client = admin.using(admin.IssueToken(subject=caller, roles=["orchestrator"]).token)
        payload = json.dumps({"calls": [["call_memo", {"word": word}]]})
        task = client.Submit(skill=skill, payload_json=payload, session_id="chat").task
        [context] = json.loads(
            client.GetTask(task_id=task.task_id, wait_ms=50_000).task.output_json
        )
        return [turn["payload"]["word"] for turn in context["history"]]

    assert inputs_seen("ann", "call_alice", "one") == []
    assert inputs_seen("ann", "call_alice", "two") == ["one"]
    assert inputs_seen("ann", "call_bob", "three") == []
    assert inputs_seen("ben", "call_alice", "four") == []


@pytest.mark.parametrize(("skill", "limit"), [("call_alice", 3), ("call_bob", 20)])
def test_max_iterations_bounds_the_calls_of_one_run(call, skill, limit):
    step = ["read", {"path": "a", "url": "a"}]
    assert len(call("main", skill, {"calls": [step] * limit})) == limit
    with refused("TOO_MANY_CALLS", f"may make {limit} calls"):
        call("main", skill, {"calls": [step] * (limit + 1)})


def test_calls_that_a_later_attempt_repeats_are_not_counted_again(call):
    assert call("main", "call_replayer") is True


def test_a_cancel_kills_the_handler_and_what_it_started(agent):
    task = agent("main").invoke_skill("stuck", sync_wait_ms=0)
    pids = next(event.text for event in task.events() if event.kind == "chunk").split()
    assert not any(gone(int(pid)) for pid in pids)
    task.cancel()
    until(lambda: all(gone(int(pid)) for pid in pids))


def test_a_timeout_kills_the_handler(agent):
    def pids_of_a_run():
        task = agent("main").invoke_skill("stuck", timeout_ms=1000)
        pids = [event.text for event in task.events() if event.kind == "chunk"]
        assert task.error.reason == "TIMEOUT"
        return pids

    [pids] = until(pids_of_a_run, 60)
    until(lambda: all(gone(int(pid)) for pid in pids.split()))


def test_a_crash_takes_down_no_other_worker_and_workers_get_no_token(call, mesh):
    pid, environment = call("main", "env")
    with refused("SKILL_ERROR", "ended with status 3"):
        call("main", "crash")
    assert call("main", "env")[0] == pid
    assert mesh.admin_token not in str(environment)
    assert [name for name in environment if name.startswith("REACH_")] == ["REACH_DEV_DIR"]


def test_text_is_normalised_and_a_long_result_is_cut_but_kept(
    agent, call, reach, mesh, monkeypatch
):
    assert call("main", "say", {"text": '\ufeff{"a": 1}\r\n'}) == {"a": 1}
    task = agent("main").invoke_skill("say", {"text": "长" * 500})
    cut = task.wait_result(60)
    assert (cut["truncated"], cut["preview"], task.truncated) == (True, "长" * 36, True)
    assert list(task.events())[-1].output == cut
    assert task.whole_result() == "长" * 500
    for name, value in mesh.env.items():
        monkeypatch.setenv(name, value)
    assert reach("task", "get", task.task_id, "--json").json["output"] == cut
    assert reach("task", "get", task.task_id, "--whole", "--json").json["output"] == "长" * 500


def test_classes_manifests_and_operations_are_served(call):
    assert call("main", "search_web", {"query": "q"}) == {"results": ["q"] * 3}
    assert call("main", "weather") == call("main", "weather/run") == [1, "C"]
    assert call("main", "weather/wind", {"city": "Oslo"}) == ["Oslo", "main"]
    with refused("INVALID_INPUT", "city"):
        call("main", "weather/wind")


def test_a_hosted_handler_streams_and_asks(agent, admin):
    task = agent("main").invoke_skill("talk", sync_wait_ms=0)
    until(lambda: admin.GetTask(task_id=task.task_id).task.questions)
    admin.Answer(task_id=task.task_id, answer_json='"Ann"')
    assert task.wait_result(60) == "hello Ann"
    assert [event.text for event in task.events() if event.kind == "chunk"] == ["hello ", "Ann"]
