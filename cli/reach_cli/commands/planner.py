"""`reach planner`."""

import os
from typing import Annotated
from urllib.parse import urlsplit

import aiohttp
import typer

from agentreach.wire.credentials import is_private
from reach_agents.planner.agent import planner as planner_agent
from reach_agents.planner.model import Model
from reach_cli import options
from reach_cli.terminal import Styled, note


async def planner(
    url: Annotated[
        str,
        typer.Option(
            "--url", envvar="REACH_PLANNER_URL", metavar="URL", help="Such as http://HOST:8080/v1."
        ),
    ],
    model: Annotated[
        str, typer.Option("--model", envvar="REACH_PLANNER_MODEL", metavar="NAME", help="Its name.")
    ],
    agent_id: Annotated[str, typer.Option("--id", metavar="ID", help="Its agent id.")] = "planner",
) -> None:
    """Any OpenAI-compatible endpoint will do. Its key, if any, is REACH_PLANNER_API_KEY."""
    key = os.environ.get("REACH_PLANNER_API_KEY", "").strip()
    _check_url(url, has_key=bool(key))
    async with aiohttp.ClientSession() as session:
        agent = planner_agent(agent_id, Model(session, url, model, key))
        await agent.connect()
        await agent.register()
        note(Styled(f"{agent_id} serves", "green"), ", ".join(agent.skills))
        await agent.serve()


def _check_url(url: str, *, has_key: bool) -> None:
    try:
        parts = urlsplit(url)
    except ValueError as error:
        raise options.invalid(f"--url is not valid: {error}") from None
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise options.invalid("--url takes an address such as http://127.0.0.1:8080/v1")
    if has_key and parts.scheme == "http" and not is_private(parts.hostname):
        raise options.invalid("the API key would travel in clear text; use an https:// URL")
