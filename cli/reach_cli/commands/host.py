"""`reach host`."""

import asyncio
import dataclasses
from pathlib import Path
from typing import Annotated
from urllib.parse import quote

import typer

from agent_reach_sdk._async_agent import DRAIN_TIMEOUT_S
from agentreach.wire.channels import read_token
from agentreach.wire.credentials import Target, find_target
from agentreach.wire.tasks import first_to_end
from reach_agents.host.pool import Pool
from reach_agents.host.serving import Host, read_folder
from reach_cli import options
from reach_cli.local.signals import stop_then_hurry
from reach_cli.output import brief, counted, print_json, print_table
from reach_cli.terminal import Styled, note, say
from reach_model.plain import plain
from reach_model.skills import check_name


async def host(
    folder: Annotated[Path, typer.Argument(metavar="DIR", exists=True, file_okay=False)],
    tools_id: Annotated[
        str,
        typer.Option("--id", metavar="ID", help="The agent of shared tools. Default: DIR-tools."),
    ] = "",
    tokens: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", exists=True, file_okay=False, help="Holds ID.token for each agent."
        ),
    ] = None,
    workers: Annotated[
        int, typer.Option(min=1, metavar="N", help="Calls that one agent runs at once.")
    ] = 8,
    check: Annotated[
        bool, typer.Option("--check", help="List what would be served, without a mesh.")
    ] = False,
    as_json: options.AsJson = False,
) -> None:
    """It reloads what changes. Without --tokens it needs an admin's token, which it trades for one
    in each agent's name. Ctrl-C waits for running tasks; a second one does not."""
    root = await asyncio.to_thread(folder.resolve)
    tools_id = tools_id or f"{root.name}-tools"
    check_name("agent id", tools_id)
    if check:
        return await _check(root, tools_id, as_json)
    if as_json:
        raise options.invalid("--json goes with --check")
    mesh = find_target()

    def target_of(agent_id: str) -> Target:
        if tokens is None:
            return mesh
        file = tokens / f"{quote(agent_id, safe='')}.token"
        return dataclasses.replace(mesh, token=lambda: read_token(file))

    served = Host(
        root,
        tools_id=tools_id,
        workers=workers,
        target_of=target_of,
        on_problem=_report,
        on_serving=lambda skills, agents: say(
            f"serving {counted(skills, 'skill')} as {counted(agents, 'agent')}"
        ),
    )
    return await _serve(served)


async def _serve(served: Host) -> None:
    async def run() -> None:
        await served.start()
        await served.follow()

    with stop_then_hurry(served.hurry) as stop:
        try:
            await first_to_end(run(), stop.wait())
        finally:
            await served.close(DRAIN_TIMEOUT_S)


async def _check(root: Path, tools_id: str, as_json: bool) -> None:
    pool = Pool(root)
    try:
        catalogue = await read_folder(pool, tools_id)
    finally:
        await pool.close()
    skills = [
        {"agent_id": agent_id} | plain(offer.skill)
        for agent_id, offers in catalogue.agents.items()
        for offer in offers.values()
        if offer.code
    ]
    if as_json:
        print_json(skills)
    elif skills:
        rows = ([each["name"], each["agent_id"], brief(each["description"])] for each in skills)
        print_table(["SKILL", "AGENT", "DESCRIPTION"], rows)
    problems = list(dict.fromkeys(catalogue.problems)) or [f"{root}: no skills"] * (not skills)
    for problem in problems:
        _report(problem)
    if problems:
        raise typer.Exit(1)


def _report(problem: str) -> None:
    note(Styled("problem:", "yellow"), problem)
