"""The mesh through the blocking Agent, one thread for each call, with a `def` handler."""

import asyncio
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from agent_reach_sdk import Agent
from bench.systems import Client, Config, Payload, mesh

deploy = mesh.deploy


async def serve(config: Config) -> None:
    def echo(**payload: Any) -> Payload:
        return payload

    await mesh.offer(config, echo)


@asynccontextmanager
async def connect(config: Config) -> AsyncIterator[Client]:
    audited, counting = mesh.Audited(config), threading.Lock()

    def echo(payload: Payload) -> Any:
        with counting:
            audited.due += 1
        return agent.invoke_skill(mesh.SKILL, payload).wait_result()

    agent = Agent(agent_id="caller")
    await asyncio.to_thread(agent.connect, config["address"], token=config["caller_token"])
    try:
        yield Client(echo, audited.settle, blocks=True)
    finally:
        await asyncio.to_thread(agent.close)
