"""The mesh with an input schema, and a new context for a route's condition on every call."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from bench.systems import Client, Config, Payload, mesh

deploy = mesh.deploy


async def serve(config: Config) -> None:
    async def echo(number: int, region: str, weeks: list[int], text: str) -> Any:
        return {"number": number, "region": region, "weeks": weeks, "text": text}

    await mesh.offer(config, echo)


@asynccontextmanager
async def connect(config: Config) -> AsyncIterator[Client]:
    audited = mesh.Audited(config)

    async def echo(payload: Payload) -> Any:
        audited.due += 1
        context = {"mode": "read_only", "request": payload["number"]}
        return await (await agent.invoke_skill(mesh.SKILL, payload, context=context)).wait_result()

    async with mesh.caller(config) as agent:
        yield Client(echo, audited.settle)
