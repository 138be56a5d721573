"""The agent that the command tests call: `python provider.py NAME` offers NAME.echo and others."""

import asyncio
import sys

from agent_reach_sdk import Agent, ReachError, TaskContext

name = sys.argv[1]
agent = Agent(agent_id=name, version="1.2.0")


@agent.skill(f"{name}.echo", scope="read_only")
def echo(**payload):
    return payload


@agent.skill(f"{name}.shout", scope="read_only", description="[red]x[/red] \x1b]0;title\x07")
def shout(ctx: TaskContext, text: str):
    ctx.progress(0.5, text)
    ctx.emit(text)
    raise ReachError("SHOUTED", text)


@agent.skill(f"{name}.linger", scope="read_only")
async def linger(ctx: TaskContext):
    ctx.progress(0.25, "lingering")
    await asyncio.sleep(600)


@agent.skill(f"{name}.wire_money", require_permission=True)
def wire_money(amount: int):
    return {"sent": amount}


agent.connect()
agent.register()
print("registered", flush=True)
agent.serve()
