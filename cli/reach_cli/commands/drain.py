"""`reach drain`."""

from typing import Annotated

import typer

from agentreach.v1 import registry_pb2
from reach_cli import options
from reach_cli.connection import connect
from reach_cli.output import print_json
from reach_cli.terminal import say


async def drain(
    agent: Annotated[str, typer.Argument(metavar="AGENT", help="The agent's id.")],
    undo: Annotated[bool, typer.Option("--undo", help="Put it back into rotation.")] = False,
    as_json: options.AsJson = False,
) -> None:
    """Its running tasks go on. It stays out, even across restarts, until --undo."""
    async with connect() as mesh:
        await mesh.ask(mesh.registry.Drain, registry_pb2.DrainRequest(agent_id=agent, undo=undo))
    if as_json:
        print_json({"agent_id": agent, "drained": not undo})
    else:
        say(agent, "is back in rotation" if undo else "is drained: it gets no new tasks")
