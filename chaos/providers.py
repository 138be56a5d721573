"""The agents that serve a run. Each notes every real start of a handler."""

import asyncio
import time
from functools import partial
from typing import Any

from aiohttp import web

from agent_reach_sdk import AsyncAgent, AsyncTaskContext, Capability, ReachError
from chaos import skills
from chaos.history import Notebook, Run, Span
from chaos.proxy import LOOPBACK
from chaos.roles import Role
from chaos.skills import SKILLS

MAX_CONCURRENCY = 256
DRAIN_S = 5.0


async def _perform(
    notes: Notebook | None, run: Run, work_s: float, ctx: AsyncTaskContext | None = None
) -> dict[str, Any]:
    start = time.monotonic()
    if notes:
        notes.write(run)
    try:
        await _work(run, work_s, ctx)
    finally:
        if notes and skills.is_timed(run.skill):
            notes.write(Span(run.task_id, run.attempt, start, time.monotonic()))
    return skills.output(run.operation, run.attempt)


async def _work(run: Run, work_s: float, ctx: AsyncTaskContext | None) -> None:
    skill = SKILLS[run.skill]
    if ctx and skill.calls:
        child = await ctx.invoke_skill(skill.calls, {"operation": run.operation, "work_s": work_s})
        await child.wait_result()
    if ctx and skill.chunks:
        for index in range(skill.chunks):
            ctx.emit(skills.chunk(run.attempt, index))
            await asyncio.sleep(work_s / skill.chunks)
    elif work_s:
        await asyncio.sleep(work_s)
    if skill.raises:
        raise ReachError(skill.raises, "it always does")


async def worker(role: Role, notes: Notebook | None) -> None:
    agent = AsyncAgent(
        role.agent_id, heartbeat_interval=role.heartbeat_s, max_concurrency=MAX_CONCURRENCY
    )

    def offer(name: str) -> None:
        @agent.skill(name, **SKILLS[name].manifest)
        async def handle(ctx: AsyncTaskContext, operation: str, work_s: float) -> dict[str, Any]:
            return await _perform(
                notes, Run(operation, name, ctx.task_id, ctx.attempt), work_s, ctx
            )

    for name, skill in SKILLS.items():
        if not skill.at_endpoint:
            offer(name)
    await role.connect(agent)
    await agent.serve(drain_timeout=DRAIN_S)


async def endpoint(role: Role, notes: Notebook | None) -> None:
    [(name, skill)] = (item for item in SKILLS.items() if item[1].at_endpoint)
    runner = web.ServerRunner(web.Server(partial(_respond, notes, name), access_log=None))
    await runner.setup()
    await web.TCPSite(runner, LOOPBACK, 0).start()
    agent = AsyncAgent(
        role.agent_id,
        endpoint=f"http://{LOOPBACK}:{runner.addresses[0][1]}",
        capabilities=[Capability(name=name, **skill.manifest)],
        heartbeat_interval=role.heartbeat_s,
        max_concurrency=skill.limit,
    )
    await role.connect(agent)
    await agent.serve()


async def _respond(notes: Notebook | None, skill: str, request: web.BaseRequest) -> web.Response:
    try:
        payload, headers = await request.json(), request.headers
    except ConnectionError:
        return web.Response(status=400)
    run = Run(payload["operation"], skill, headers["Reach-Task-Id"], int(headers["Reach-Attempt"]))
    return web.json_response(await _perform(notes, run, payload["work_s"]))
