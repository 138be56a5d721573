"""What becomes of a task when its MCP client cancels, or only goes away."""

import asyncio
from types import SimpleNamespace

import pytest

from agentreach.v1 import common_pb2, executor_pb2
from agentreach.wire.errors import ReachError
from reach_gateway.mcp.call import Call
from reach_gateway.mesh import Mesh


@pytest.mark.parametrize("arrives", [True, False], ids=["accepted", "lost"])
async def test_a_cancel_during_submit_never_sends_the_call_again(monkeypatch, arrives):
    sent, under_way, release = [], asyncio.Event(), asyncio.Event()

    async def send(self, request, token, timeout_s):
        sent.append((request.DESCRIPTOR.name, getattr(request, "task_id", "")))
        if len(sent) == 1:
            under_way.set()
            await release.wait()
            if not arrives:
                raise ReachError("UNAVAILABLE", "the executor is away")
        return executor_pb2.SubmitResponse(task={"task_id": "t1"})

    monkeypatch.setattr(Mesh, "_send", send)
    ctx = SimpleNamespace(meta=None, request=None)
    call = Call(Mesh(None), None, ctx, lambda: "token", False, set())
    started = asyncio.create_task(call.start(common_pb2.Skill(name="pay"), {}))
    await under_way.wait()
    started.cancel()
    with pytest.raises(asyncio.CancelledError):
        await started
    release.set()
    await asyncio.gather(*call.cancelling)
    assert sent == [("SubmitRequest", ""), *[("CancelTaskRequest", "t1")] * arrives]
