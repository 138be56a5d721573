"""SDK agents that do nothing: `python -m bench.crowd ADDRESS`, with their tokens on stdin.

Each has its own connections, streams and timers, so the mesh cannot tell them from agents in
processes of their own.
"""

import asyncio
import gc
import json
import logging
import os
import sys
from collections.abc import Callable
from typing import Any

import uvloop

from agent_reach_sdk import AsyncAgent
from agentreach.wire.retry import through_outages

AT_ONCE = 8


async def echo(**payload: Any) -> Any:
    return payload


async def join(
    address: str, name: str, token: str, *handlers: Callable[..., Any], **options: Any
) -> AsyncAgent:
    """Connected, with a skill `NAME.skillN` for each handler, and not yet registered."""
    agent = AsyncAgent(agent_id=name, **options)
    for number, handler in enumerate(handlers):
        agent.skill(f"{name}.skill{number}", scope="read_only", allowed_callers=["*"])(handler)
    return await agent.connect(address, token=token)


async def main(address: str, tokens: dict[str, str], every_s: float) -> None:
    """They come at an even pace: heartbeats that arrive together would cost the mesh less."""
    turns = asyncio.Semaphore(AT_ONCE)

    async def arrive(place: int, name: str) -> AsyncAgent:
        await asyncio.sleep(place * every_s)
        async with turns:
            # On a crowded machine a first call can time out.
            patiently = through_outages(60)
            agent: AsyncAgent = await patiently(join, address, name, tokens[name], echo, echo)
            await agent.register()
        return agent

    agents = await asyncio.gather(*(arrive(*each) for each in enumerate(tokens)))
    gc.freeze()  # A pass over all of them would make their timers fire together.
    gc.set_threshold(50_000)
    print(len(agents), flush=True)
    await asyncio.to_thread(sys.stdin.read)
    os._exit(0)  # Thousands of agents would take long to find that their mesh has gone.


if __name__ == "__main__":
    logging.disable(logging.WARNING)  # Each would say that the registry is away.
    uvloop.run(main(sys.argv[1], **json.loads(sys.stdin.readline())))
