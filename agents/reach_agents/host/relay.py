"""Runs one call in a worker, and acts on the mesh for its handler."""

import asyncio
import hashlib
from collections.abc import AsyncIterator
from typing import Any

from agent_reach_sdk import AsyncTask, AsyncTaskContext, Event, Question, ReachError
from agent_reach_sdk._files import Source, from_proto
from agentreach.v1 import common_pb2
from agentreach.wire import jsontext
from reach_agents.host import frames
from reach_agents.host.frames import Frame, pack
from reach_agents.host.pool import Pool
from reach_agents.host.process import Process, outcome
from reach_agents.host.tree import Code

_FACTS = ("task_id", "attempt", "caller", "origin", "context", "traceparent", "trace_id")


class Relay:
    def __init__(self, ctx: AsyncTaskContext, skill: str) -> None:
        self._ctx = ctx
        self._skill = skill
        self._children: dict[str, AsyncTask] = {}
        self._readers: dict[int, AsyncIterator[Event]] = {}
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
        files = {"_files": pack(self._ctx.files), "_attachments": pack(self._ctx.attachments)}
        return {name: getattr(self._ctx, name) for name in names} | files

    async def _answer(self, worker: Process, request: Frame) -> None:
        """Always replies, since the handler waits."""
        reply: Frame = {"id": request["id"]}
        asked = (request["method"], request["args"], request["options"])
        child = self._children.get(request["on"])
        try:
            value = await (self._on_child(child, *asked) if child else self._on_context(*asked))
            if isinstance(value, AsyncTask):
                self._children[value.task_id] = value
                reply["task"] = (value.task_id, _state(value))
            else:
                reply["value"] = pack(value)
        except ReachError as error:
            reply["error"] = frames.error_fields(error)
        except OSError as error:  # also TimeoutError
            reply["raised"] = pack(error)
        except Exception as error:
            reply["error"] = frames.error_fields(ReachError("INVALID_ARGUMENT", str(error)))
        if child:
            reply["state"] = _state(child)
        self._requests.discard(asyncio.current_task())
        worker.send(reply)

    async def _on_context(self, method: str, args: list[Any], options: Frame) -> Any:
        ctx = self._ctx
        match method:
            case "ask":
                return await ctx.ask(*args, **options)
            case "attach" | "download":
                return await getattr(ctx, method)(_source(args[0]), args[1])
            case "keep_text":
                ctx._transcript.keep_all = True
                return None
            case "text":
                return await ctx._transcript.text()
            case "invoke_skill" | "forward":
                return await getattr(ctx, method)(*args, **self._call_options(args[0], options))
            case "call":
                child = await ctx.invoke_skill(*args, **self._call_options(args[0], options))
                return await child.wait_result()
        raise ReachError("STALE_ATTEMPT", "that task belongs to an earlier call of the handler")

    async def _on_child(
        self, child: AsyncTask, method: str, args: list[Any], options: Frame
    ) -> Any:
        if method == "next_event":
            reader, after = args
            if reader not in self._readers:
                self._readers[reader] = child.events(after)
            return await anext(self._readers[reader], None)
        if method == "reply" and args[1]:
            return await child.reply(args[0], Question(**args[1]))
        return await getattr(child, method)(*args, **options)

    def _call_options(self, skill: object, options: Frame) -> Frame:
        ctx = self._ctx
        if options.get("files"):
            options["files"] = {name: _source(each) for name, each in options["files"].items()}
        if ctx.session_id and str(skill).startswith("call_"):
            # Every caller of this agent has its own conversation with the agents behind it.
            whose = jsontext.dumps([ctx.caller, self._skill, ctx.session_id])
            options.setdefault("session_id", hashlib.sha256(whose.encode()).hexdigest()[:32])
        return options


def _source(given: str | Frame) -> Source:
    if isinstance(given, str):
        return given
    return from_proto(common_pb2.File.FromString(bytes.fromhex(given["file"])))


def _state(child: AsyncTask) -> str:
    """A handle that has its properties, but not its line, which holds the token."""
    bare = AsyncTask(None, child._task)  # type: ignore[arg-type]
    bare._asked = child._asked
    return pack(bare)
