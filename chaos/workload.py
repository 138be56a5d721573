"""What callers do. A new workload is a row in KINDS, with its skills in `skills.SKILLS`."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, NoReturn

import grpc

import agent_reach_sdk as sdk
from agentreach.v1.executor_pb2 import SubmitRequest
from agentreach.v1.executor_pb2_grpc import ExecutorServiceStub
from agentreach.wire import jsontext
from agentreach.wire.channels import bearer, open_channel
from chaos.history import Event, Notebook, Operation, Outcome
from chaos.roles import Role

FAULTS_OVER = "faults-over"  # a file in the run's directory
SETTLE_S = 120.0  # from then until every operation must have ended
# A caller pauses while this many seconds of its operations are unfinished, and catches up later.
BACKLOG_S = 5
FLOOD_IN_FLIGHT = 256
TICK_S = 0.02
RETRY_S = 0.2
RIVAL_TIMEOUT_S = 10.0


class Call:
    """One operation in progress."""

    def __init__(
        self, agent: sdk.AsyncAgent, rivals: Rivals, operation: Operation, seed: float
    ) -> None:
        self.operation = operation
        self.kind = KINDS[operation.kind]
        self.random = random.Random(seed)
        self.payload = {"operation": operation.id, "work_s": self.random.choice(self.kind.work_s)}
        self.rivals = rivals
        self._agent = agent

    async def submit(self, **options: Any) -> sdk.AsyncTask | None:
        operation = self.operation
        try:
            task = await self._agent.invoke_skill(self.kind.skill, self.payload, **options)
        except sdk.ReachError as error:
            operation.error = str(error)
            if error.details.get("accepted") != "unknown":
                operation.result = "failed"
            return None
        operation.result = "ok"
        operation.task_ids.append(task.task_id)
        return task

    async def await_end(self, task: sdk.AsyncTask) -> None:
        output = None
        while True:
            with suppress(sdk.ReachError):
                output = await task.wait_result()
            if task.status.finished:
                break
            await asyncio.sleep(RETRY_S)
        reason = task.error.reason if task.error else ""
        self.operation.outcomes.append(Outcome(task.status, output, reason, task.outcome_unknown))


class Rivals:
    """Sends a request to every executor at once, which the SDK would never do."""

    def __init__(self, role: Role) -> None:
        self._stubs = [ExecutorServiceStub(open_channel(each, None)) for each in role.executors]
        self._metadata = bearer(role.token)

    async def submit(self, request: SubmitRequest) -> list[str]:
        calls = [
            stub.Submit(request, metadata=self._metadata, timeout=RIVAL_TIMEOUT_S)
            for stub in self._stubs
        ]
        task_ids = []
        for call in calls:
            with suppress(grpc.aio.AioRpcError):
                task_ids.append((await call).task.task_id)
        return task_ids


async def wait(call: Call) -> None:
    if task := await call.submit(sync_wait_ms=call.random.choice((0, 5000))):
        await call.await_end(task)


async def watch(call: Call) -> None:
    if (task := await call.submit(sync_wait_ms=0)) is None:
        return
    seen: list[Event] = []
    call.operation.events = seen
    while True:
        with suppress(sdk.ReachError):
            async for event in task.events(after=seen[-1].sequence if seen else 0):
                seen.append(Event(event.sequence, event.kind, _value(event)))
            break
        await asyncio.sleep(RETRY_S)
    await call.await_end(task)


async def cancel(call: Call, steps: int = 1) -> None:
    if task := await call.submit(sync_wait_ms=0):
        await asyncio.sleep(call.random.uniform(0, 2 * steps * max(call.kind.work_s)))
        with suppress(sdk.ReachError):
            await task.cancel()
        await call.await_end(task)


async def time_out(call: Call, steps: int = 1) -> None:
    timeout_ms = call.random.randint(1, round(2000 * steps * max(call.kind.work_s)))
    if task := await call.submit(timeout_ms=timeout_ms):
        await call.await_end(task)


async def race(call: Call) -> None:
    operation = call.operation
    request = SubmitRequest(
        skill=call.kind.skill,
        payload_json=jsontext.dumps(call.payload),
        idempotency_key=operation.id,
    )
    task, others = await asyncio.gather(
        call.submit(idempotency_key=operation.id), call.rivals.submit(request)
    )
    operation.task_ids += others
    if task:
        await call.await_end(task)
    else:
        operation.result = "unknown"  # One refusal says nothing of its rivals.


def _value(event: sdk.Event) -> str:
    if isinstance(event, sdk.StateChanged):
        return event.status
    if isinstance(event, sdk.AttemptStarted):
        return str(event.attempt)
    return event.text if isinstance(event, sdk.Chunk) else ""


@dataclass(frozen=True)
class Kind:
    weight: int
    skill: str
    perform: Callable[[Call], Awaitable[None]]
    # Slow handlers make sure that every fault finds some at work.
    work_s: tuple[float, ...] = (0, 0, 0.02, 0.4)


KINDS = {
    "read": Kind(28, "look", wait),
    "idempotent_write": Kind(15, "store", wait),
    "write": Kind(25, "charge", wait),
    "read_stream": Kind(3, "recite", watch, (0, 0.1, 1.0)),
    "write_stream": Kind(3, "dictate", watch, (0, 0.1, 1.0)),
    "nested": Kind(10, "delegate", wait),
    "cancel": Kind(4, "charge", cancel, (0.1,)),
    "timeout": Kind(3, "charge", time_out, (0.1,)),
    "raced_key": Kind(4, "charge", race),
    "endpoint": Kind(4, "mail", wait, (0.01, 0.03)),
    "exclusive": Kind(1, "migrate", wait, (0.01,)),
    "chain": Kind(2, "trip", wait),
    "chain_failure": Kind(2, "doomed_trip", wait),
    "chain_cancel": Kind(1, "trip", partial(cancel, steps=3), (0.1,)),
    "chain_timeout": Kind(1, "trip", partial(time_out, steps=3), (0.1,)),
}


async def caller(role: Role, notes: Notebook | None) -> None:
    """Starts operations at a steady rate while there are faults, then one of each kind."""
    assert notes is not None
    agent, rivals = sdk.AsyncAgent(role.agent_id), Rivals(role)
    chance, numbers = random.Random(f"{role.seed} {role.name}"), count()
    faults_over = Path(role.directory, FAULTS_OVER)
    running: set[asyncio.Task[bool]] = set()

    async def perform(kind: str, *, after_faults: bool = False) -> bool:
        operation = Operation(f"{role.name}-{next(numbers)}", kind, after_faults=after_faults)
        started = time.monotonic()
        try:
            await KINDS[kind].perform(Call(agent, rivals, operation, chance.random()))
        finally:
            operation.took_s = time.monotonic() - started
            notes.write(operation)
        return operation.served

    async def perform_until_served(kind: str) -> None:
        while not await perform(kind, after_faults=True):  # noqa: ASYNC110
            await asyncio.sleep(RETRY_S)

    await role.connect(agent)
    weights, clock = [kind.weight for kind in KINDS.values()], asyncio.get_running_loop().time
    async with agent:
        with suppress(TimeoutError):
            async with asyncio.timeout(None) as settling, asyncio.TaskGroup() as group:
                began, started = clock(), 0
                while not faults_over.exists():  # noqa: ASYNC240
                    await asyncio.sleep(TICK_S)
                    due = (clock() - began) * role.per_second - started
                    room = int(min(due, BACKLOG_S * role.per_second - len(running)))
                    for kind in chance.choices(list(KINDS), weights, k=room):
                        started += 1
                        running.add(task := group.create_task(perform(kind)))
                        task.add_done_callback(running.discard)
                settling.reschedule(clock() + SETTLE_S)
                for kind in KINDS:
                    group.create_task(perform_until_served(kind))


async def flood(role: Role, _: Notebook | None) -> None:
    """Calls as fast as the mesh answers, and ends at the first call that fails."""
    agent = sdk.AsyncAgent(role.agent_id)

    async def keep_calling() -> NoReturn:
        while True:
            task = await agent.invoke_skill("look", {"operation": role.name, "work_s": 0})
            await task.wait_result()

    await role.connect(agent)
    await asyncio.gather(*(keep_calling() for _ in range(FLOOD_IN_FLIGHT)))
