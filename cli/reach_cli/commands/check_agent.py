"""`reach check-agent`."""

import asyncio
import shutil
import tempfile
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from agentreach.wire.credentials import Target
from reach_agents.environment import forget_mesh
from reach_cli import options
from reach_cli.conformance.checks import NEVER_CHECKED, Finding, check
from reach_cli.conformance.subject import Plan
from reach_cli.conformance.tap import SERVICES
from reach_cli.connection import connect
from reach_cli.local.mesh import WITHOUT_MODEL, LocalMesh
from reach_cli.local.signals import interrupt_on_stop_signals
from reach_cli.output import print_json
from reach_cli.terminal import Styled, say

_STYLES = {"passed": "green", "failed": "red", "unchecked": "yellow"}


def check_agent(
    command: Annotated[
        list[str], typer.Argument(metavar="-- COMMAND...", help="Starts the agent.")
    ],
    skill: Annotated[
        str,
        typer.Option(metavar="NAME", help="The skill to run. Default: its first read-only one."),
    ] = "",
    payload: options.Payload = None,
    slow_payload: Annotated[
        str | None, typer.Option(metavar="JSON", help="An input that succeeds after 2 s or more.")
    ] = None,
    failing_payload: Annotated[
        str | None, typer.Option(metavar="JSON", help="An input that fits the schema, but fails.")
    ] = None,
    patience: Annotated[
        str, typer.Option(metavar="DURATION", help="How long the agent may take to react.")
    ] = "10s",
    timeout: Annotated[
        str, typer.Option(metavar="DURATION", help="How long its start, or one call, may take.")
    ] = "60s",
    as_json: options.AsJson = False,
) -> None:
    """The agent gets REACH_ADDRESS and REACH_TOKEN for a throw-away mesh, and none of your other
    REACH_* variables. Its skill really runs, several times. Exits with 1 if a check fails.
    """
    if not shutil.which(command[0]):
        raise options.invalid(f"{command[0]!r} is not a program")
    plan = Plan(
        command,
        skill,
        payload=options.payload_json(payload),
        slow_payload=options.payload_json(slow_payload),
        failing_payload=options.payload_json(failing_payload),
        patience_s=options.duration_ms(patience, "--patience") / 1000,
        timeout_s=options.duration_ms(timeout, "--timeout") / 1000,
    )
    forget_mesh()
    interrupt_on_stop_signals()
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="reach-check-")))
        mesh = LocalMesh(directory, services=list(SERVICES), settings=WITHOUT_MODEL)
        stack.callback(mesh.kill)
        mesh.start()
        findings = asyncio.run(_gather(plan, mesh, quiet=as_json))
    counts = Counter(finding.result for finding in findings)
    if as_json:
        print_json({"checks": findings, "never_checked": NEVER_CHECKED})
    else:
        say()
        say(", ".join(f"{count} {result}" for result, count in counts.items()) + ".")
        say(Styled(f"Never checked: {NEVER_CHECKED}.", "dim"))
    if counts["failed"]:
        raise typer.Exit(1)


async def _gather(plan: Plan, mesh: LocalMesh, *, quiet: bool) -> list[Finding]:
    findings = []
    async with connect(Target(mesh.address, None, lambda: mesh.admin_token)) as admin:
        async for finding in check(plan, admin, mesh.directory):
            findings.append(finding)
            if not quiet:
                result = Styled(f"{finding.result:9}", _STYLES[finding.result])
                say(result, f"{finding.check:12}", finding.detail)
                for line in finding.output:
                    say(Styled(f"{'':22} | {line}", "dim"))
    return findings
