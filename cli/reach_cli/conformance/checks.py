"""The checks. Each returns what it saw, or raises Fault or Unchecked."""

import asyncio
import signal
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from agentreach.v1 import common_pb2, executor_pb2, registry_pb2
from reach_cli.conformance.subject import POLL_S, Fault, Plan, Subject, Unchecked
from reach_cli.conformance.tap import tapping
from reach_cli.connection import Mesh
from reach_cli.options import invalid
from reach_cli.output import brief

# A quicker call cannot be interrupted with any certainty.
MIN_SLOW_S = 2
# Reports may be on their way for this long after a cancel.
LATE_S = 1.0
# Events that came this close to the output were held back for it.
HELD_BACK_MS = 100
MAX_SLOTS_FILLED = 32
CLEAN_EXITS = (0, -signal.SIGTERM, 128 + signal.SIGTERM)
# What the mesh says when an attempt gave no answer that it could use.
NO_ANSWER = ("AGENT_LOST", "OUTCOME_UNKNOWN", "INVALID_OUTPUT", "TIMEOUT", "TOO_LARGE")
NEVER_CHECKED = (
    "checkpoints, nested calls, questions, history, files, recalls after a broken stream, TLS, "
    "and whether an endpoint checks the dispatch token"
)


@dataclass(frozen=True)
class Finding:
    check: str
    result: Literal["passed", "failed", "unchecked"]
    detail: str
    # The end of what the agent printed, with a failure.
    output: list[str] = field(default_factory=list)


class Checks:
    def __init__(self, agent: Subject) -> None:
        self._agent = agent
        self._plan = agent.plan
        self._slow_s = 0.0

    async def registration(self) -> str:
        agent = self._agent
        await agent.first_start()
        declared = agent.registration
        if not declared.skills:
            raise Fault("it registered no skill")
        if not declared.endpoint and not await agent.until(
            lambda: declared.instance_id in agent.seen.attached_as, self._plan.patience_s
        ):
            raise Fault("it registered no endpoint, and did not Attach with its instance_id")
        names = brief(", ".join(skill.name for skill in declared.skills))
        return f"{agent.agent_id} offers {names}, {declared.endpoint or 'attached'}"

    async def call(self) -> str:
        task = await self._run(self._plan.payload)
        if _raised(task) and not self._plan.payload:
            raise Unchecked(f"{{}} gave {_ending(task)}; give a --payload that succeeds")
        _require_success(task, "the call")
        return f"{task.skill} gave {brief(task.output_json)}"

    async def progress(self) -> str:
        if not self._plan.slow_payload:
            raise Unchecked("give a --slow-payload that takes a few seconds")
        task = await self._run(self._plan.slow_payload)
        _require_success(task, "the slow call")
        events = await self._agent.events(task.task_id)
        started = max(event.happened_at_ms for event in events if event.HasField("attempt"))
        self._slow_s = (task.ended_at_ms - started) / 1000
        self._require_slow()
        reports = [e for e in events if e.WhichOneof("body") in ("progress", "chunk")]
        if not reports:
            raise Fault(f"it worked for {self._slow_s:.1f} s and sent no progress and no chunk")
        if task.ended_at_ms - reports[0].happened_at_ms < HELD_BACK_MS:
            raise Fault("its progress came only with the output; send and flush each report")
        return f"{len(reports)} reports in {self._slow_s:.1f} s"

    async def cancel(self) -> str:
        self._require_slow()
        agent = self._agent
        # Every slot is used, so that one that a cancel does not free is missed.
        slots = min(agent.registration.max_concurrency or 1, MAX_SLOTS_FILLED)
        if agent.skill.HasField("allow_parallel") and not agent.skill.allow_parallel:
            slots = 1
        started = time.monotonic()
        task_ids = await asyncio.gather(*(self._start_slow() for _ in range(slots)))
        for task in await asyncio.gather(*map(agent.cancel, task_ids)):
            if task.state == executor_pb2.TASK_STATE_SUCCEEDED:
                raise Unchecked("the slow call ended before it could be cancelled")
        return await self._stops(task_ids, started, "a cancel")

    async def deadline(self) -> str:
        self._require_slow()
        started = time.monotonic()
        task_id = await self._agent.submit(self._plan.slow_payload, timeout_s := self._slow_s / 3)
        task = await self._agent.outcome(task_id, self._slow_s + self._plan.patience_s)
        self._agent.require_alive()
        if task.state == executor_pb2.TASK_STATE_SUCCEEDED or not task.attempt:
            raise Unchecked("the deadline did not fall within the slow call")
        # An agent that watches the time itself may give up a moment before the mesh does.
        if (task.ended_at_ms - task.created_at_ms) / 1000 < 0.75 * timeout_s:
            raise Fault(f"it gave up with over a quarter of timeout_ms left: {_ending(task)}")
        return await self._stops([task_id], started, "a timeout")

    async def errors(self) -> str:
        if not self._plan.failing_payload:
            raise Unchecked("give a --failing-payload that the skill rejects")
        task = await self._run(self._plan.failing_payload)
        if task.state == executor_pb2.TASK_STATE_SUCCEEDED:
            raise Fault(f"the failing payload succeeded, with {brief(task.output_json)}")
        if not _raised(task):
            advice = "send an error report, or over HTTP a 4xx status"
            raise Fault(f"the failure came as no answer ({_ending(task)}); {advice}")
        await self._still_serves("an error")
        return f"it answered {_ending(task)}"

    async def heartbeat(self) -> str:
        agent, seen = self._agent, self._agent.seen
        for _ in range(2):
            if not await agent.until(_grows(lambda: seen.heartbeats), seen.lease_s):
                refused = seen.heartbeat_refusal and f"; one was refused: {seen.heartbeat_refusal}"
                raise Fault(f"no Heartbeat renewed its lease of {seen.lease_s:g} s{refused}")
        instance_id, again = agent.registration.instance_id, _grows(lambda: len(seen.registrations))
        seen.heartbeat_refusal = ""
        await agent.take_lease_away()
        await agent.until(lambda: seen.heartbeat_refusal or again(), seen.lease_s)
        if not await agent.until(again, self._plan.patience_s):
            raise Fault("it did not call Register again after LEASE_LOST")
        if agent.registration.instance_id != instance_id:
            raise Fault("after LEASE_LOST it registered with another instance_id; keep the first")
        return "it renews its lease, and registers again after LEASE_LOST"

    async def shutdown(self) -> str:
        agent = self._agent
        task_id = await self._start_slow() if self._slow_s >= MIN_SLOW_S else ""
        agent.terminate()
        seconds = self._slow_s + self._plan.patience_s
        if not await agent.until(lambda: agent.exit_status is not None, seconds, may_exit=True):
            raise Fault(f"it still runs {seconds:.0f} s after SIGTERM")
        if not await agent.until(lambda: agent.seen.deregistered, LATE_S, may_exit=True):
            raise Fault("it did not Deregister on SIGTERM, so calls go to it until its lease ends")
        if task_id:
            _require_success(await agent.outcome(task_id, 0), "the call that ran at SIGTERM")
        if agent.exit_status not in CLEAN_EXITS:
            raise Fault(f"it exited with status {agent.exit_status} on SIGTERM")
        if task_id:
            return "on SIGTERM it deregistered, finished its task and exited"
        return "on SIGTERM it deregistered and exited; not seen: whether it finishes a running task"

    async def choose_skill(self) -> None:
        wanted, skills = self._plan.skill, self._agent.registration.skills
        for skill in skills:
            if skill.name == wanted or (not wanted and skill.scope == common_pb2.SCOPE_READ_ONLY):
                return await self._agent.use(skill)
        if wanted:
            offered = brief(", ".join(skill.name for skill in skills), 200)
            raise invalid(f"--skill: the agent offers {offered}, not {wanted!r}")
        return None

    async def _run(self, payload: str) -> executor_pb2.Task:
        if not self._agent.skill.name:
            raise Unchecked("all of its skills write; name one with --skill to have it really run")
        task = await self._agent.outcome(await self._agent.submit(payload), self._plan.timeout_s)
        self._agent.require_alive()
        return task

    def _require_slow(self) -> None:
        if not self._slow_s:
            raise Unchecked("it needs a --slow-payload that succeeds")
        if self._slow_s < MIN_SLOW_S:
            raise Unchecked(
                f"--slow-payload took {self._slow_s:.1f} s; it must take {MIN_SLOW_S} s"
            )

    async def _start_slow(self) -> str:
        """Returns once the agent has reported on it, or has had time to."""
        task_id = await self._agent.submit(self._plan.slow_payload)
        deadline = time.monotonic() + self._slow_s / 2
        while time.monotonic() < deadline:
            if (await self._agent.task(task_id)).HasField("progress"):
                break
            await asyncio.sleep(POLL_S)
        return task_id

    async def _stops(self, task_ids: list[str], started: float, cause: str) -> str:
        agent, seen = self._agent, self._agent.seen

        def went_on() -> bool:
            told = seen.cancelled_at.keys() & set(task_ids)
            return any(seen.worked_at.get(t, 0) > seen.cancelled_at[t] + LATE_S for t in told)

        # A crash may come as late as the handler's last write.
        if await agent.until(went_on, started + self._slow_s + POLL_S - time.monotonic()):
            raise Fault(
                f"it went on reporting for over {LATE_S:g} s after {cause}; handle `cancels`"
            )
        await self._still_serves(cause)
        if seen.stopped.issuperset(task_ids):
            return f"after {cause} it reports `stopped`, and serves on"
        saw = "serves on" if agent.registration.endpoint else "stops reporting, and serves on"
        return f"after {cause} it {saw}; not seen: whether its own work stopped"

    async def _still_serves(self, cause: str) -> None:
        """Any answer will do, since the default payload need not succeed."""
        payload = self._plan.payload or self._plan.slow_payload or self._plan.failing_payload
        task_id = await self._agent.submit(payload)
        task = await self._agent.outcome(task_id, self._slow_s + self._plan.patience_s)
        self._agent.require_alive()
        if task.state != executor_pb2.TASK_STATE_SUCCEEDED and not _raised(task):
            raise Fault(f"after {cause} it did not serve the next call: {_ending(task)}")


def _grows(count: Callable[[], int]) -> Callable[[], bool]:
    before = count()
    return lambda: count() > before


def _raised(task: executor_pb2.Task) -> bool:
    """Whether the task failed with the skill's own error."""
    answered = task.attempt and task.error.reason not in (*NO_ANSWER, "NO_PROVIDER")
    return task.state == executor_pb2.TASK_STATE_FAILED and bool(answered)


def _ending(task: executor_pb2.Task) -> str:
    if task.HasField("error"):
        return f"{task.error.reason}: {brief(task.error.message, 200)}"
    if task.state == executor_pb2.TASK_STATE_PENDING:
        return "the agent refuses it, or cannot be reached"
    return "it has not been answered"


def _require_success(task: executor_pb2.Task, what: str) -> None:
    if task.state != executor_pb2.TASK_STATE_SUCCEEDED:
        raise Fault(f"{what} did not succeed: {_ending(task)}")


async def check(plan: Plan, mesh: Mesh, directory: Path) -> AsyncIterator[Finding]:
    """`mesh` is an admin's, and nobody else in it may offer the skill."""
    found = await mesh.ask(mesh.registry.Discover, registry_pb2.DiscoverRequest())
    async with tapping(found.replicas) as tap:
        agent = Subject(plan, mesh, tap, directory)
        checks = Checks(agent)
        later = (
            *(checks.call, checks.progress, checks.cancel, checks.deadline),
            *(checks.errors, checks.heartbeat, checks.shutdown),
        )
        try:
            yield (finding := await _attempt(checks.registration, agent, restart=False))
            if finding.result == "failed":
                for step in later:
                    yield Finding(step.__name__, "unchecked", "it needs a registration")
                return
            await checks.choose_skill()
            failed = False
            for step in later:
                yield (finding := await _attempt(step, agent, restart=failed))
                failed = finding.result == "failed"
        finally:
            agent.kill()


async def _attempt(step: Callable[[], Awaitable[str]], agent: Subject, *, restart: bool) -> Finding:
    try:
        if restart:
            await agent.restart()
        return Finding(step.__name__, "passed", await step())
    except Unchecked as why:
        return Finding(step.__name__, "unchecked", str(why))
    except Fault as fault:
        return Finding(step.__name__, "failed", str(fault), agent.last_lines())
