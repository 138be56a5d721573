"""The mesh streaming `chunks` pieces of output for each call, each committed, to a watcher."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from agent_reach_sdk import AsyncTaskContext, Chunk, StateChanged
from bench.systems import CHUNK, Client, Config, Payload, mesh

deploy = mesh.deploy


async def serve(config: Config) -> None:
    async def echo(ctx: AsyncTaskContext, **payload: Any) -> Payload:
        for _ in range(config["chunks"]):
            ctx.emit(CHUNK)
        return payload

    await mesh.offer(config, echo)


@asynccontextmanager
async def connect(config: Config) -> AsyncIterator[Client]:
    audited = mesh.Audited(config)

    async def echo(payload: Payload) -> Any:
        audited.due += 1
        *events, last = [event async for event in agent.stream_skill(mesh.SKILL, payload)]
        complete = sum(type(event) is Chunk for event in events) == config["chunks"]
        return complete and isinstance(last, StateChanged) and last.output

    async with mesh.caller(config) as agent:
        yield Client(echo, audited.settle)
