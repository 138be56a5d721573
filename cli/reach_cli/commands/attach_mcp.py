"""`reach attach mcp`."""

import logging
import os
import re
import shutil
from functools import partial
from typing import Annotated

import typer

from agentreach.wire.credentials import find_target
from agentreach.wire.tasks import first_to_end
from reach_cli import options
from reach_cli.connection import connect
from reach_cli.local.signals import stop_then_hurry
from reach_cli.output import counted
from reach_cli.terminal import Styled, note, say
from reach_model.skills import check_name

_HEADER = re.compile(r"([\w-]+): *([ -~]*)", re.ASCII)


async def attach_mcp(
    server: Annotated[
        list[str], typer.Argument(metavar="URL | -- COMMAND...", help="The MCP server.")
    ],
    agent_id: Annotated[
        str,
        typer.Option(
            "--id", metavar="ID", help="The agent. Default: the token's, or the server's name."
        ),
    ] = "",
    prefix: Annotated[str, typer.Option(metavar="TEXT", help="Goes before each tool's name.")] = "",
    allow: Annotated[
        list[str] | None,
        typer.Option(metavar="CALLER", help="Lets this caller or pattern, and no other, call."),
    ] = None,
    header: Annotated[
        list[str] | None,
        typer.Option(metavar="'NAME: VALUE'", help="Sent to a URL. $VARIABLES are expanded."),
    ] = None,
) -> None:
    """It follows changes to the tools, and starts the command again if it ends. Ctrl-C waits for
    running calls; a second one does not."""
    is_url = server[0].lower().startswith(("http://", "https://"))
    if is_url and server[1:]:
        raise options.invalid("give one URL, or `--` and a command")
    if header and not is_url:
        raise options.invalid("--header goes with a URL")
    if not (is_url or shutil.which(server[0])):
        raise options.invalid(f"there is no command {server[0]!r}")
    headers = dict(map(_header, header or ()))
    if is_url:
        from reach_agents.urls import check_url  # slow, and --help needs none

        check_url(server[0], "a --header" if headers else "")
    check_name("prefix", f"{prefix}tool")
    for caller in allow or ():
        check_name("allowed caller", caller, pattern=True)
    target = find_target()
    async with connect(target) as mesh:
        me = await mesh.caller()

    # The SDK is slow to import.
    from reach_agents.mcp.bridge import Bridge
    from reach_agents.mcp.skills import Terms
    from reach_agents.mcp.upstream import over_http, over_stdio

    # It logs a traceback for each failure that it also raises.
    logging.getLogger("mcp").setLevel(logging.CRITICAL)
    bridge = Bridge(
        partial(over_http, server[0], headers) if is_url else partial(over_stdio, server),
        target,
        agent_id=agent_id or ("" if "admin" in me.roles else me.subject),
        terms=Terms(prefix, allow or ()),
        on_problem=partial(note, Styled("problem:", "yellow")),
        on_serving=lambda agent, count: say(f"serving {counted(count, 'tool')} as {agent}"),
    )

    async def leave_when_told() -> None:
        await stop.wait()
        await bridge.leave()

    with stop_then_hurry(bridge.hurry) as stop:
        try:
            await first_to_end(bridge.run(), leave_when_told())
        finally:
            await bridge.leave()


def _header(text: str) -> tuple[str, str]:
    if not (found := _HEADER.fullmatch(os.path.expandvars(text).strip())):
        raise options.invalid("a --header is `NAME: VALUE`, in ASCII")
    return found[1], found[2]
