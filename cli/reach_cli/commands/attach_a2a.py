"""`reach attach a2a`."""

import asyncio
import re
from pathlib import Path
from typing import Annotated

import typer

from agent_reach_sdk import AsyncAgent
from reach_cli import options
from reach_cli.terminal import say


async def attach_a2a(
    url: Annotated[str, typer.Argument(metavar="URL", help="The agent, or its card.")],
    agent_id: Annotated[
        str, typer.Option("--id", metavar="ID", help="Its id here. Default: from the card's name.")
    ] = "",
    prefix: Annotated[str, typer.Option(metavar="TEXT", help="Put before each skill's id.")] = "",
    read_only: Annotated[
        list[str] | None, typer.Option(metavar="SKILL", help="It changes nothing; * for all.")
    ] = None,
    idempotent: Annotated[
        list[str] | None, typer.Option(metavar="SKILL", help="It may be repeated; * for all.")
    ] = None,
    endpoint: Annotated[
        str, typer.Option(metavar="URL", help="Send calls here, whatever the card says.")
    ] = "",
    token_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Holds a bearer token for the agent.")
    ] = None,
) -> None:
    """Each skill takes `text` and `data`, and is a write unless you say otherwise."""
    from reach_agents.a2a.remote import find, http_client, offer  # slow, and --help needs none

    token = (
        (await asyncio.to_thread(options.read_text, str(token_file))).strip() if token_file else ""
    )
    if token_file and not re.fullmatch(r"[!-~]+", token):
        raise options.invalid(f"{token_file} must hold one token and nothing else")
    async with http_client(token) as http:
        remote = await find(http, url, endpoint)
        name = remote.card.name
        agent_id = agent_id or re.sub(r"\W+", "-", name).strip("-").lower() or "a2a-agent"
        async with AsyncAgent(agent_id, agent_name=name) as agent:
            offer(agent, remote, prefix, read_only or (), idempotent or ())
            await agent.connect()
            await agent.register()
            say(f"{agent_id} serves {', '.join(agent.skills)}")
            await agent.serve()
