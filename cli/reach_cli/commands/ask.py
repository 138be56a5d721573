"""`reach ask`."""

import asyncio
import sys
from typing import Annotated, Any

import typer

from agent_reach_sdk._plan import SEARCHED_SKILLS, NoPlanner, Plan, make_plan
from agentreach.v1 import executor_pb2, router_pb2
from agentreach.wire import jsontext
from agentreach.wire.errors import ReachError
from agentreach.wire.ids import new_id
from agentreach.wire.limits import MAX_POLL_WAIT_MS
from reach_cli import options
from reach_cli.commands.call import run, submit
from reach_cli.commands.search import print_skills
from reach_cli.connection import RPC_TIMEOUT_S, Mesh, connect
from reach_cli.output import print_json
from reach_cli.terminal import Styled, note, say


def ask(
    text: Annotated[list[str], typer.Argument(metavar="TEXT", help="What you want done.")],
    acting_as: options.ActingAs = None,
    yes: Annotated[bool, typer.Option("--yes", help="Run a plan that writes, unasked.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show the plan.")] = False,
    as_json: options.AsJson = False,
) -> None:
    """It shows the plan first. One that writes runs only once you confirm it."""
    try:
        plan = asyncio.run(_plan_as(acting_as, " ".join(text)))
    except NoPlanner as missing:
        print_skills(missing.found, as_json)
        raise
    if dry_run and as_json:
        print_json({"steps": plan.steps, "writes": sorted(plan.writes)})
        return
    for line in str(plan).split("\n"):
        (say if dry_run else note)(line)
    if not dry_run:
        if plan.writes and not yes:
            _confirm()
        asyncio.run(_run_as(acting_as, plan, as_json))


async def _plan_as(agent_id: str | None, text: str) -> Plan:
    async with connect() as mesh:
        return await _plan(await mesh.acting_as(agent_id), text)


async def _run_as(agent_id: str | None, plan: Plan, as_json: bool) -> None:
    async with connect() as mesh:
        await run(mesh, await mesh.acting_as(agent_id), plan.to_request(), as_json=as_json)


async def _plan(mesh: Mesh, text: str) -> Plan:
    async def describe(name: str) -> router_pb2.SkillListing:
        request = router_pb2.DescribeSkillRequest(name=name)
        return (await mesh.ask(mesh.router.DescribeSkill, request)).listing

    async def invoke(skill: str, payload: object) -> Any:
        call = executor_pb2.SubmitRequest(
            skill=skill, payload_json=jsontext.dumps(payload), idempotency_key=new_id()
        )
        task = await submit(mesh, call)
        wait = executor_pb2.GetTaskRequest(task_id=task.task_id, wait_ms=MAX_POLL_WAIT_MS)
        while not task.ended_at_ms:
            timeout_s = RPC_TIMEOUT_S + MAX_POLL_WAIT_MS / 1000
            task = (await mesh.ask(mesh.executor.GetTask, wait, timeout_s)).task
        if task.HasField("error"):
            raise ReachError.from_proto(task.error)
        return jsontext.loads(task.output_json)

    search = router_pb2.SearchRequest(query=text, top_k=SEARCHED_SKILLS)
    return await make_plan(
        text, (await mesh.ask(mesh.router.Search, search)).skills, describe, invoke
    )


def _confirm() -> None:
    if sys.stdin is None or not sys.stdin.isatty():
        raise ReachError("NOT_CONFIRMED", "the plan writes; confirm on a terminal or give --yes")
    note(Styled("This plan writes. Run it? [y/N]", "yellow"))
    if sys.stdin.buffer.readline().strip().lower() not in (b"y", b"yes"):
        raise ReachError("NOT_CONFIRMED", "nothing was run")
