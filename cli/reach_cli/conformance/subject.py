"""The agent under test: its process, and the calls that are made to it."""

import asyncio
import json
import os
import signal
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from agentreach.v1 import common_pb2, executor_pb2, registry_pb2
from agentreach.wire.errors import ReachError
from reach_agents.environment import without_mesh
from reach_cli.conformance.tap import Seen, Tap
from reach_cli.connection import Mesh
from reach_cli.output import brief
from reach_model.files import parse_documents

POLL_S = 0.02
WAIT_MS = 200  # of one long poll; the process is looked at between them
TAIL_BYTES = 2000
TAIL_LINES = 8
TOKEN_LIFETIME_S = 3600


class Fault(Exception):
    """The agent broke the contract."""


class Unchecked(Exception):
    """Why a check could not be made."""


@dataclass(frozen=True)
class Plan:
    command: Sequence[str]
    skill: str = ""
    payload: str = ""
    slow_payload: str = ""
    failing_payload: str = ""
    agent_id: str = "checked-agent"
    patience_s: float = 10
    # Bounds starting the process, and one whole call.
    timeout_s: float = 60


class Subject:
    def __init__(self, plan: Plan, mesh: Mesh, tap: Tap, directory: Path) -> None:
        self.plan = plan
        self.agent_id = plan.agent_id
        self.skill = common_pb2.Skill()
        self._mesh = mesh
        self._tap = tap
        self._directory = directory
        self._log = directory / "agent.log"
        self._process: subprocess.Popen[bytes] | None = None
        self._task_ids: list[str] = []
        self._roles: list[str] = []

    @property
    def seen(self) -> Seen:
        return self._tap.seen

    @property
    def registration(self) -> common_pb2.Agent:
        return self.seen.registrations[-1]

    @property
    def exit_status(self) -> int | None:
        assert self._process is not None
        return self._process.poll()

    async def first_start(self) -> None:
        """An agent with an id of its own needs a token in that name, so this finds the id."""
        try:
            await self.start()
        except Fault as fault:
            if self.seen.refused_id not in ("", self.agent_id):
                self.agent_id = self.seen.refused_id
            elif self.exit_status is not None and not (
                self.seen.refusal or self.seen.registrations
            ):
                # The SDK stops before Register, unless it has an admin's token to trade.
                self._roles = ["admin"]
            else:
                raise
            self.kill()
            try:
                await self.start()
            except ReachError:  # No token can have that id.
                raise fault from None
            self.agent_id = self.registration.agent_id

    async def start(self) -> None:
        """Returns once it is registered as ready."""
        request = registry_pb2.IssueTokenRequest(
            subject=self.agent_id, roles=self._roles, provides=["*"], lifetime_s=TOKEN_LIFETIME_S
        )
        self._spawn((await self._mesh.ask(self._mesh.registry.IssueToken, request)).token)
        seen = self._tap.seen = Seen()
        with suppress(Fault):
            await self.until(lambda: seen.refusal or self._ready(), self.plan.timeout_s)
        if self._ready():
            return
        if seen.refusal:
            raise Fault(f"Register was refused: {seen.refusal}")
        if seen.registrations:
            raise Fault("it registered as not_ready, and never became ready")
        how = (
            f"within {self.plan.timeout_s:g} s" if self.exit_status is None else "before it exited"
        )
        raise Fault(f"it did not call Register at REACH_ADDRESS, with REACH_TOKEN, {how}")

    def _ready(self) -> bool:
        return bool(self.seen.registrations) and not self.registration.not_ready

    def _spawn(self, token: str) -> None:
        # Neither the user's token nor the way to their own mesh may reach it.
        env = without_mesh() | {
            "REACH_ADDRESS": self._tap.address,
            "REACH_TOKEN": token,
            "REACH_DEV_DIR": str(self._directory / "dev"),
        }
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                self.plan.command,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def terminate(self) -> None:
        """Signals the process alone, as a container runtime does."""
        assert self._process is not None
        self._process.terminate()

    def kill(self) -> None:
        if self._process is not None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            self._process = None

    async def restart(self) -> None:
        """Leaves nothing of a fault to spoil the next check."""
        self.kill()
        await self.take_lease_away()
        while self._task_ids:
            await self.cancel(self._task_ids.pop())
        await self.start()

    def last_lines(self) -> list[str]:
        with self._log.open("rb") as log:
            log.seek(max(self._log.stat().st_size - TAIL_BYTES, 0))
            return log.read().decode(errors="replace").strip().splitlines()[-TAIL_LINES:]

    async def until(
        self, condition: Callable[[], object], seconds: float, *, may_exit: bool = False
    ) -> bool:
        deadline = time.monotonic() + seconds
        while not condition():
            if not may_exit:
                self.require_alive()
            if time.monotonic() > deadline:
                return False
            await asyncio.sleep(POLL_S)
        return True

    def require_alive(self) -> None:
        if self.exit_status is not None:
            raise Fault(f"the process exited with status {self.exit_status}")

    async def take_lease_away(self) -> None:
        for instance_id in {agent.instance_id for agent in self.seen.registrations}:
            request = registry_pb2.DeregisterRequest(
                agent_id=self.agent_id, instance_id=instance_id
            )
            await self._mesh.ask(self._mesh.registry.Deregister, request)

    async def use(self, skill: common_pb2.Skill) -> None:
        """Turns failover off for the skill, so that a second attempt hides no fault."""
        self.skill = skill
        route = {"name": skill.name, "target_skill": skill.name, "fallback_action": "return_error"}
        documents = parse_documents(json.dumps({"route": route}), "the route")
        request = registry_pb2.ApplyRequest(documents=documents)
        await self._mesh.ask(self._mesh.registry.Apply, request)

    async def submit(self, payload: str, timeout_s: float = 0) -> str:
        executor = self._mesh.executor
        request = executor_pb2.SubmitRequest(
            skill=self.skill.name, payload_json=payload, timeout_ms=round(timeout_s * 1000)
        )
        try:
            task = (await self._mesh.ask(executor.Submit, request)).task
        except ReachError as error:
            raise Unchecked(f"the mesh did not pass on {brief(payload or '{}')}: {error}") from None
        self._task_ids.append(task.task_id)
        if task.approvals:
            approval = executor_pb2.DecideRequest(task_id=task.task_id, approve=True)
            await self._mesh.ask(executor.Decide, approval)
        return task.task_id

    async def cancel(self, task_id: str) -> executor_pb2.Task:
        request = executor_pb2.CancelTaskRequest(task_id=task_id)
        return (await self._mesh.ask(self._mesh.executor.CancelTask, request)).task

    async def task(self, task_id: str, wait_ms: int = 0) -> executor_pb2.Task:
        request = executor_pb2.GetTaskRequest(task_id=task_id, wait_ms=wait_ms)
        return (await self._mesh.ask(self._mesh.executor.GetTask, request)).task

    async def outcome(self, task_id: str, seconds: float) -> executor_pb2.Task:
        """The task once it has ended, or as it is when the time is up or the process has gone."""
        deadline = time.monotonic() + seconds
        while True:
            last_look = self.exit_status is not None or time.monotonic() > deadline
            task = await self.task(task_id, 10 * WAIT_MS if last_look else WAIT_MS)
            if task.questions:
                await self.cancel(task_id)
                raise Unchecked(
                    "the skill asks its caller a question; give a payload that does not"
                )
            if task.ended_at_ms or last_look:
                return task

    async def events(self, task_id: str) -> list[executor_pb2.Event]:
        """All of them, for a task that has ended."""
        request = executor_pb2.WatchTaskRequest(task_id=task_id)
        pages = self._mesh.executor.WatchTask(request, metadata=self._mesh.metadata)
        return [event async for page in pages for event in page.events]
