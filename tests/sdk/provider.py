"""An agent process: `provider.py MODE NAME`. Its task returns what it reads from stdin."""

import asyncio
import os
import sys

from agent_reach_sdk import Agent, AsyncAgent

mode, name = sys.argv[1:]
agent = (AsyncAgent if mode.startswith("async") else Agent)(name)


@agent.skill(name, allowed_callers=["*"])
def work():
    print("working", flush=True)
    return os.read(0, 100).decode()


async def main():
    await agent.connect()
    await agent.register()
    if mode == "async-serve":
        asyncio.get_running_loop().call_soon(lambda: print("ready", flush=True))
        await agent.serve()


if mode.startswith("async"):
    asyncio.run(main())
else:
    agent.connect().register()
    if mode == "serve":
        print("ready", flush=True)
        agent.serve()
