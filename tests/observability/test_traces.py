import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc
from opentelemetry.sdk.trace import TracerProvider

from agent_reach_sdk import Agent
from agentreach.v1 import executor_pb2
from agentreach.v1.trace_pb2 import Span
from agentreach.wire.errors import ReachError
from reach_executor.core import admission, spans
from reach_model.identity import Caller
from reach_server import logs, tracing
from tests.support.client import refused
from tests.support.stage import READ, WRITE, name
from tests.support.waiting import until

SECRET = "hunter2-do-not-show"
RETRY = {"reason": "FLAKY", "message": f"cannot use {SECRET}", "retryable": True}


def new_traceparent(flags="01"):
    trace_id = os.urandom(16).hex()
    return trace_id, f"00-{trace_id}-{os.urandom(8).hex()}-{flags}"


def shape(stage, wanted, by=None):
    found = (by or stage.admin).GetTrace(id=wanted).spans
    return [(span.depth, span.kind, span.outcome) for span in found]


@pytest.mark.parametrize("is_async", [False, True])
def test_one_trace_runs_from_the_callers_span_through_handlers_and_nested_calls(
    stage, collector, is_async
):
    tracer, inner, own = TracerProvider().get_tracer("test"), name("inner"), {}
    stage.allow()
    stage.allow(inner)
    outer_agent, inner_agent, caller = agents = [Agent(agent_id=name("agent")) for _ in range(3)]

    def blocking(ctx):
        with tracer.start_as_current_span("think") as own["think"]:
            return ctx.invoke_skill(inner).wait_result()

    async def awaiting(ctx):
        with tracer.start_as_current_span("think") as own["think"]:
            return await (await ctx.invoke_skill(inner)).wait_result()

    outer_agent.skill(stage.skill)(awaiting if is_async else blocking)
    inner_agent.skill(inner)(lambda: 1)
    for agent in agents:
        agent.connect(stage.mesh.address, token=stage.mesh.admin_token)
        stage.callback(agent.close)
    outer_agent.register()
    inner_agent.register()
    with tracer.start_as_current_span("request") as request:
        task = caller.invoke_skill(stage.skill)
    assert task.wait_result() == 1

    assert int(task.trace_id, 16) == request.context.trace_id
    exported = collector.spans(task.trace_id, at_least=6)
    names = {int.from_bytes(span.span_id): span.name for span in exported}
    names |= {span.context.span_id: span.name for span in (request, own["think"])}
    parents = {span.name: names[int.from_bytes(span.parent_span_id)] for span in exported}
    assert names[own["think"].parent.span_id] == f"attempt {stage.skill}"
    assert parents == {
        f"task {stage.skill}": "request",
        f"route {stage.skill}": f"task {stage.skill}",
        f"attempt {stage.skill}": f"task {stage.skill}",
        f"task {inner}": "think",
        f"route {inner}": f"task {inner}",
        f"attempt {inner}": f"task {inner}",
    }
    assert [row[:2] for row in shape(stage, task.trace_id)] == [
        (0, "task"),
        (1, "route"),
        (1, "attempt"),
        (2, "task"),
        (3, "route"),
        (3, "attempt"),
    ]


def test_a_trace_is_whole_after_an_approval_a_failover_and_an_adoption(stage, collector, reach):
    stage.allow()
    stage.document("policy", effect="require_approval")
    agent, executor = stage.attach(), stage.mesh["executor"]
    task = stage.submit({"note": SECRET})
    stage.admin.Decide(task_id=task.task_id, approve=True)
    agent.report(first := agent.next(), error=RETRY)
    second = agent.next()
    assert shape(stage, task.task_id)[-1] == (1, "attempt", "running")
    assert "> " in reach("trace", task.task_id)[1]
    [logged] = [event for event in executor.events() if event.get("task_id") == task.task_id]
    assert (logged["event"], logged["trace_id"]) == ("failover", task.trace_id)

    executor.kill()
    executor.start()
    executor.wait_ready()
    agent = stage.link(agent.agent)
    agent.next("recalls")
    agent.finish(second, SECRET)
    stage.ended(task)

    assert shape(stage, task.task_id) == [
        (0, "task", "succeeded"),
        (1, "wait", "approved"),
        (1, "route", ""),
        (1, "attempt", "failed"),
        (1, "route", ""),
        (1, "attempt", "succeeded"),
    ]
    shown = reach("trace", task.task_id, "--json")[1]["spans"]
    exported = collector.spans(task.trace_id, at_least=6)
    assert [(span.span_id.hex(), span.end_time_unix_nano) for span in exported] == [
        (span["span_id"], span["ended_at_us"] * 1000) for span in shown
    ]
    assert [span["span_id"] for span in shown if span["attempt"]] == [
        dispatch.traceparent.split("-")[2] for dispatch in (first, second)
    ]
    assert [span.status.message for span in exported if span.status.code] == ["FLAKY"]
    drawn = reach("trace", task.task_id)[1]
    assert f"  attempt 1 on {agent.agent.subject}" in drawn
    assert "failed FLAKY" in drawn
    for text in (drawn, json.dumps(shown), executor.log.read_text(), repr(collector.bodies)):
        assert SECRET not in text


def test_an_unsampled_trace_is_not_exported_but_can_be_drawn(stage, collector):
    stage.allow()
    stage.allow(inner := name("inner"))
    agent = stage.attach()
    below = stage.attach(skills=[{"name": inner, "scope": READ}])
    trace_id, traceparent = new_traceparent("00")
    task = stage.submit(traceparent=traceparent)
    dispatch = agent.next()
    child = stage.submit(skill=inner, by=agent.agent, parent_token=dispatch.dispatch_token)
    below.finish(nested := below.next())
    stage.ended(child)
    agent.finish(dispatch)
    stage.ended(task)
    assert dispatch.traceparent[-3:] == nested.traceparent[-3:] == "-00"

    later = stage.submit()
    agent.finish(agent.next())
    collector.spans(later.trace_id, at_least=3)
    assert not collector.spans(trace_id)
    assert len(shape(stage, trace_id)) == 6


def test_a_viewer_gets_only_the_tasks_that_it_may_see(stage, reach):
    stage.allow()
    stage.allow(inner := name("inner"))
    agent = stage.attach()
    stage.attach(skills=[{"name": inner, "scope": READ}])
    task = stage.submit()
    child = stage.submit(skill=inner, by=agent.agent, parent_token=agent.next().dispatch_token)

    def seen(by, wanted):
        return {span.task_id for span in by.GetTrace(id=wanted).spans}

    assert seen(stage.admin, child.task_id) == {task.task_id, child.task_id}
    assert seen(stage.caller, task.task_id) == {task.task_id}
    assert seen(stage.client(name("ops"), roles=[f"owner:{inner}"]), task.trace_id) == {
        child.task_id
    }
    for wanted in (child.task_id, "", "a\0b"):
        with refused("NOT_FOUND"):
            seen(stage.caller, wanted)
    status, said = reach("trace", task.task_id, token=stage.mesh.token(name("stranger")))
    assert status == 1
    assert "no task or trace" in said
    stage.admin.CancelTask(task_id=task.task_id)


def test_a_refusal_and_an_unknown_outcome_are_logged_with_their_trace(stage, collector):
    trace_id, traceparent = new_traceparent()
    with refused("UNKNOWN_SKILL"):
        stage.submit({"note": SECRET}, traceparent=traceparent)
    [span] = collector.spans(trace_id, at_least=1)
    assert (span.name, span.status.message) == ("refused call", "UNKNOWN_SKILL")

    stage.allow()
    agent = stage.attach(scope=WRITE)
    task = stage.submit({"note": SECRET}, traceparent=traceparent)
    agent.next()
    stage.admin.CancelTask(task_id=task.task_id, reason=SECRET)

    def logged():
        events = stage.mesh["executor"].events()
        return [(e["event"], e.get("task_id")) for e in events if e.get("trace_id") == trace_id]

    until(lambda: len(logged()) == 2)
    assert logged() == [("call_refused", None), ("outcome_unknown", task.task_id)]
    assert SECRET not in stage.mesh["executor"].log.read_text()


def test_a_flood_of_one_event_is_cut_short_and_counted(monkeypatch, caplog):
    event, clock = name("event"), SimpleNamespace(monotonic=lambda: 1.0)
    monkeypatch.setattr(logs, "time", clock)
    for _ in range(1000):
        logs.frequent_warning(event)
    clock.monotonic = lambda: 2.0
    logs.frequent_warning(event)
    assert [record.fields for record in caplog.records] == [{}] * 20 + [{"skipped": 980}]


def test_tasks_that_name_each_other_as_parents_all_appear():
    ids = ["1" * 32, "2" * 32]
    tasks = [
        new_task(own, f"00-{'a' * 32}-{admission.span_of(other, 0)}-01")
        for own, other in zip(ids, reversed(ids), strict=True)
    ]
    drawn = [(span.task_id, span.depth) for span in spans.waterfall(tasks) if span.kind == "task"]
    assert drawn == [(ids[0], 0), (ids[1], 1)]


def test_the_sampler_decides_only_for_traces_that_begin_in_the_mesh(monkeypatch, collector):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url)
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "parentbased_traceidratio")
    monkeypatch.setenv("OTEL_TRACES_SAMPLER_ARG", "0.5")
    sampler = tracing.Exporter("replica").samples
    low, high = "1" * 32, "f" * 32
    assert new_task(low, "", sampler).request.sampled
    assert not new_task(high, "", sampler).request.sampled
    assert new_task(high, f"00-{high}-{'1' * 16}-01", sampler).request.sampled


def test_spans_are_exported_over_grpc_too(monkeypatch):
    received = []

    class Receiver(trace_service_pb2_grpc.TraceServiceServicer):
        def Export(self, request, context):  # noqa: N802
            received.extend(request.resource_spans)
            return trace_service_pb2.ExportTraceServiceResponse()

    with ThreadPoolExecutor(1) as threads:
        server = grpc.server(threads)
        trace_service_pb2_grpc.add_TraceServiceServicer_to_server(Receiver(), server)
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{port}")
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")
        monkeypatch.setenv("OTEL_SERVICE_NAME", "my-mesh")
        exporter = tracing.Exporter("replica")
        exporter.export("a" * 32, [Span(span_id="b" * 16, kind="task", skill="echo")])
        exporter.flush()
        server.stop(0).wait()
    [resource] = received
    assert resource.scope_spans[0].spans[0].name == "task echo"
    assert "my-mesh" in [each.value.string_value for each in resource.resource.attributes]
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "thrift")
    with pytest.raises(ReachError, match="must be http/protobuf or grpc"):
        tracing.Exporter("replica")


def test_without_an_endpoint_opentelemetry_is_not_even_imported():
    program = """
import sys, reach_executor.executor as executor
from agent_reach_sdk import _commands
assert executor.Telemetry("replica").sampler is None
_commands.submit("echo", None, None, None, None, None, None, 0)
assert "opentelemetry" not in sys.modules
"""
    environment = {key: value for key, value in os.environ.items() if not key.startswith("OTEL_")}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)


def new_task(task_id, traceparent, sampler=None):
    request = executor_pb2.SubmitRequest(skill="echo", traceparent=traceparent)
    return admission.new_task(request, Caller("caller"), None, task_id, 1, sampler)
