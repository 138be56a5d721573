"""Runs one call in a worker, and acts on the mesh for its handler."""

import asyncio
import hashlib
from typing import Any

from agent_reach_sdk import AsyncTask, AsyncTaskContext, ReachError
from agentreach.wire import jsontext
from reach_agents.host import frames
from reach_agents.host.frames import Frame
from reach_agents.host.pool import Pool, Process, outcome
from reach_agents.host.tree import Code

_FACTS = ("task_id", "attempt", "caller", "origin", "context", "traceparent", "trace_id")
_TASK_PROPERTIES = (
    *("task_id", "status", "skill", "match", "trace_id", "agent_id", "attempt"),
    *("outcome_unknown", "truncated"),
)


class Relay:
    def __init__(self, ctx: AsyncTaskContext, skill: str) -> None:
        self._ctx = ctx
        self._skill = skill
        self._children: dict[str, AsyncTask] = {}
        self._requests: set[asyncio.Task[None]] = set()

    async def run(self, pool: Pool, code: Code, operation: str, payload_json: str) -> Any:
        order = {"operation": operation, "payload_json": payload_json, "facts": self._facts()}
        async with pool.worker(code) as worker:
            worker.send({"run": order})
            try:
                while "done" not in (frame := await worker.receive()) and "failed" not in frame:
                    if "report" in frame:
                        getattr(self._ctx, frame["report"])(*frame["args"])
                        await self._ctx.drain()
                    else:
                        self._requests.add(task := asyncio.create_task(self._answer(worker, frame)))
                        task.add_done_callback(self._requests.discard)
            finally:
                if self._requests:  # Something of the handler's would wait for them for ever.
                    worker.kill()
                for task in self._requests:
                    task.cancel()
        return outcome(frame)

    def _facts(self) -> Frame:
        names = (*_FACTS, "last_checkpoint", "session_id", "history")
        return {name: getattr(self._ctx, name) for name in names}

    async def _answer(self, worker: Process, request: Frame) -> None:
        reply: Frame = {"id": request["id"]}
        method, args, options = request["method"], request["args"], request["options"]
        child = self._children.get(request["on"])
        try:
            if method in ("ask", "forward"):
                reply["value"] = await getattr(self._ctx, method)(*args, **options)
            elif child is None:
                child = await self._invoke(*args, **options)
                if method == "call":
                    reply["value"] = await child.wait_result()
                else:
                    self._children[child.task_id] = child
            elif (value := await getattr(child, method)(*args)) is not child:
                reply["value"] = value
        except ReachError as error:
            reply["error"] = frames.error_fields(error)
        except TimeoutError as error:
            reply["timeout"] = str(error)
        except (TypeError, ValueError) as error:
            reply["error"] = frames.error_fields(ReachError("INVALID_ARGUMENT", str(error)))
        if child is not None:
            reply["task"] = {name: getattr(child, name) for name in _TASK_PROPERTIES}
            reply["task"]["error"] = child.error and frames.error_fields(child.error)
        self._requests.discard(asyncio.current_task())
        worker.send(reply)

    async def _invoke(self, skill: str, payload: object, **options: Any) -> AsyncTask:
        ctx = self._ctx
        if ctx.session_id and str(skill).startswith("call_"):
            # Every caller of this agent has its own conversation with the agents behind it.
            whose = jsontext.dumps([ctx.caller, self._skill, ctx.session_id])
            options.setdefault("session_id", hashlib.sha256(whose.encode()).hexdigest()[:32])
        return await ctx.invoke_skill(skill, payload, **options)
