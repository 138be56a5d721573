"""Gives a mesh a day of finished tasks with their audit records, and times queries of them."""

import asyncio
import json
import random
import time
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from itertools import accumulate, islice
from statistics import median
from typing import Any

from agentreach.v1.audit_pb2 import AppendRequest, Batch, QueryRequest
from agentreach.v1.audit_pb2_grpc import AuditServiceStub
from agentreach.v1.executor_pb2 import GetTaskRequest, ListApprovalsRequest, ListTasksRequest
from agentreach.v1.executor_pb2_grpc import ExecutorServiceStub
from agentreach.v1.trace_pb2 import GetTraceRequest
from agentreach.wire.channels import bearer, open_channel
from agentreach.wire.ids import new_id, now_ms
from reach_cli.local.mesh import LocalMesh
from reach_executor.core import change
from reach_executor.core.task import (
    CANCELLED,
    FAILED,
    RUNNING,
    SUCCEEDED,
    Attempt,
    Failure,
    Request,
    Task,
)
from reach_executor.store import owners
from reach_executor.store.writer import Commit, Write
from reach_model.identity import Caller
from reach_server.sql import Database

DAY_US = 24 * 3600 * 10**6
HOUR_MS = 3600 * 1000
CALLERS = 200
TEAMS = 10  # Each has a tenth of the callers and of the skills, and calls only its own.
SKILLS_PER_TEAM = 100
TASKS_PER_TRACE = 4
TASKS_AT_ONCE = 4_000
TRIES = 3
_ENDINGS = {SUCCEEDED: 95, FAILED: 4, CANCELLED: 1}


def _skewed(dice: random.Random, count: int) -> Iterator[int]:
    """Numbers below `count` by Zipf's law: 0 is twice as common as 1."""
    weights = list(accumulate(1 / rank for rank in range(1, count + 1)))
    while True:
        yield from dice.choices(range(count), cum_weights=weights, k=TASKS_AT_ONCE)


def _finished(count: int) -> Iterator[change.Change]:
    dice, start_us = random.Random(0), now_ms() * 1000 - DAY_US
    callers, skills = _skewed(dice, CALLERS), _skewed(dice, SKILLS_PER_TEAM)
    endings = [state for state, percent in _ENDINGS.items() for _ in range(percent)]
    trace_id = ""
    for number in range(count):
        at_us = start_us + number * DAY_US // count
        at_ms, task_id = at_us // 1000, f"{at_us:014x}{dice.getrandbits(72):018x}"
        nested = number % TASKS_PER_TRACE > 0
        trace_id = trace_id if nested else task_id
        who, what = next(callers), next(skills)
        skill, agent = f"team{who % TEAMS}.skill{what}", f"team{who % TEAMS}.agent{what // 2}"
        request = Request(
            *(skill, Caller(f"caller{who}", "agent"), "", "", "", False, dice.randbytes(32)),
            trace_id=trace_id,
            parent_span_id=trace_id[-16:] if nested else "",
            created_at_us=at_us,
        )
        payload = json.dumps({"order": number, "note": dice.randbytes(80).hex()})
        task = Task(task_id, request, payload, at_ms + HOUR_MS, skill, rule="calls")
        task.attempt = Attempt(
            1, (agent, "one"), "", 0, 0, "1.0.0", "", True, True, False, "", at_ms, 0, 0, at_ms
        )
        state = dice.choice(endings)
        task.output_json = payload if state == SUCCEEDED else ""
        ended = change.Change(task, at_us + 20_000, at_ms + 20)
        change.end(ended, state, None if state == SUCCEEDED else Failure("SKILL_ERROR", "no stock"))
        yield ended


async def fill(mesh: LocalMesh, count: int) -> list[Task]:
    """Writes as an executor does, while the real one is stopped. Returns a task of each commit."""
    executor, owner, samples = mesh["executor"], new_id(), []
    executor.kill()
    database = Database(executor.settings["REACH_DATABASE"])
    await database.write(partial(owners.enlist, owner=owner, address=""))
    service = bearer(mesh.token("filler", roles=["service"]))
    finished = _finished(count)
    async with open_channel(mesh["audit"].address, None) as channel:
        while changes := list(islice(finished, TASKS_AT_ONCE)):
            batch = Batch(batch_id=new_id(), records=[each.records.pop() for each in changes])
            writes = [Write(each, is_new=True) for each in changes]
            append = AuditServiceStub(channel).Append(
                AppendRequest(batches=[batch]), metadata=service
            )
            await asyncio.sleep(0.005)  # Sends it, so that both stores are written at once.
            await database.write(Commit(owner, 0, writes, [], advance=False).run)
            await append
            samples.append(changes[0].task)
    await database.write(partial(owners.resign, owner=owner))
    database.close()
    executor.start()
    executor.wait_ready()
    return samples


def _requests(samples: list[Task]) -> list[Any]:
    """Each filter with its commonest and its rarest value, and pairs that never go together."""
    old = samples[len(samples) // 10]
    old_ms = old.request.created_at_us // 1000
    then = {"since_at_ms": old_ms, "until_at_ms": old_ms + HOUR_MS}
    callers, skills = ("caller0", f"caller{CALLERS - 1}"), ("team0.skill0", "team9.skill99")
    audit: list[dict[str, Any]] = [
        {},
        then,
        {"task_id": old.id},
        {"trace_id": old.request.trace_id},
        *({"agent_id": name} for name in (*callers, "team0.agent0", "nobody")),
        *({"skill": name} for name in skills),
        *({"kind": kind} for kind in ("call", "approval")),
        {"agent_id": "caller0", "skill": "team1.skill0"},
        {"agent_id": callers[1], "kind": "call", **then},
        {"page_token": f"{old_ms}:0"},
    ]
    tasks: list[dict[str, Any]] = [
        {},
        *({"caller": name} for name in callers),
        *({"skill": name} for name in skills),
        *({"state": state} for state in (*_ENDINGS, RUNNING)),
        {"caller": "caller0", "skill": "team1.skill0"},
        {"caller": "caller0", "skill": "team0.skill99"},
        {"caller": "caller0", "state": RUNNING},
        {"caller": callers[1], "state": FAILED},
        {"skill": skills[1], "state": FAILED},
        {"skill": skills[0], "state": CANCELLED},
        {"page_token": old.id},
    ]
    own = next(task for task in samples if task.request.caller.subject == "caller0")
    return [
        *(QueryRequest(**filters) for filters in audit),
        *(ListTasksRequest(**filters) for filters in tasks),
        GetTaskRequest(task_id=own.id),
        GetTraceRequest(id=own.id),
        ListApprovalsRequest(),
    ]


async def _median_ms(call: Callable[[], Awaitable[Any]]) -> float:
    times = []
    for _ in range(TRIES):
        began = time.perf_counter()
        await call()
        times.append(1000 * (time.perf_counter() - began))
    return median(times)


async def time_queries(mesh: LocalMesh, samples: list[Task]) -> dict[str, float]:
    """Milliseconds for a first page through the registry's relay, by viewer and request."""
    viewers = {
        "an admin": mesh.admin_token,
        "the busiest caller": mesh.token("caller0"),
        "an owner of 100 skills": mesh.token("owner", roles=["owner:team0.*"]),
    }
    times = {}
    async with open_channel(mesh.address, None) as channel:
        audit, executor = AuditServiceStub(channel), ExecutorServiceStub(channel)
        for viewer, token in viewers.items():
            metadata = bearer(token)
            # An empty answer would be quick too.
            if not (
                (await audit.Query(QueryRequest(), metadata=metadata)).next_page_token
                and (
                    await executor.ListTasks(ListTasksRequest(), metadata=metadata)
                ).next_page_token
            ):
                raise RuntimeError(f"{viewer} does not get a full page")
            for request in _requests(samples):
                name = type(request).__name__.removesuffix("Request")
                rpc = audit.Query if name == "Query" else getattr(executor, name)
                filters = " ".join(str(request).split())
                times[f"{name}({filters}) by {viewer}"] = await _median_ms(
                    partial(rpc, request, metadata=metadata)
                )
    return times
