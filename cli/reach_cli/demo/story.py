"""The scenes of the demo. Each runs the commands that it shows, against the mesh in REACH_*."""

import asyncio
import os
import shlex
import signal
import sys
import time
from collections.abc import Mapping
from importlib.resources import files
from itertools import count
from pathlib import Path

from agentreach.v1 import audit_pb2, executor_pb2, registry_pb2
from agentreach.wire.errors import ReachError
from reach_cli.connection import Mesh, connect
from reach_cli.demo.shop import shop
from reach_cli.demo.stage import Analyst
from reach_cli.event_display import EventDisplay
from reach_cli.following import follow, follow_rollback, print_outcome
from reach_cli.main import INTERRUPTED, run
from reach_cli.output import elapsed
from reach_cli.terminal import Styled, is_terminal, say

CALLER = ("--as", "report-agent", "--context", "mode=read_only")
FORECAST = ("call", "sales.forecast", *CALLER, "--payload", '{"region": "south"}')
SIMULATION = '{"region": "south", "target": 19000}'
ORDER = '{"product": "teapot", "city": "Atlantis"}'
KILL_AT_FRACTION = 0.4
READING_PAUSE_S = 0.6
PATIENCE_S = 60.0


class Story:
    def __init__(self, analysts: Mapping[str, Analyst]) -> None:
        self._analysts = dict(analysts)
        self._scenes = count(1)
        self._trace_id = os.urandom(16).hex()
        os.environ["TRACEPARENT"] = f"00-{self._trace_id}-{os.urandom(8).hex()}-01"

    def tell(self) -> None:
        self._scene("Three analysts register", "Each is a process of its own, and opens no port.")
        for analyst in self._analysts.values():
            analyst.register()
        _reach("get", "agents")

        self._scene("A call is refused", "Nothing is allowed by default, or even visible.")
        _reach(*FORECAST, expect=1)

        self._scene("An admin asks why")
        _reach("preview", "sales.forecast", *CALLER)

        self._scene("A route allows it")
        _show_file("route.yaml")
        _reach("apply", "-f", "route.yaml")
        _reach(*FORECAST)

        self._scene("A long task outlives its agent")
        asyncio.run(self._kill_the_agent_of_a_task())

        self._scene("A silent agent leaves routing", "Its connections stay open; it just freezes.")
        asyncio.run(self._freeze_an_agent())
        _reach("preview", "sales.forecast", *CALLER)

        self._scene("A chain fails and is undone", "It waits for a person, then finds no courier.")
        with shop.connect():
            shop.register()
            _show_file("order.yaml")
            _reach("apply", "-f", "order.yaml")
            asyncio.run(_order_to_nowhere())

        self._scene("It is all on record", "The three sales calls above were made in one trace.")
        asyncio.run(self._wait_for_audit())
        _reach("audit", "list", "--trace", self._trace_id)
        _reach("audit", "verify")

    def _scene(self, title: str, aside: str = "") -> None:
        if is_terminal(sys.stdout):
            time.sleep(READING_PAUSE_S)
        say()
        say(Styled(f"{next(self._scenes)}. {title}.", "bold"), Styled(aside, "dim"))

    async def _kill_the_agent_of_a_task(self) -> None:
        _prompt("reach", "call", "sales.simulate", *CALLER, "--payload", SIMULATION)
        request = executor_pb2.SubmitRequest(
            skill="sales.simulate",
            payload_json=SIMULATION,
            context_json='{"mode": "read_only"}',
            traceparent=os.environ["TRACEPARENT"],
        )
        display = EventDisplay()
        attempts: list[executor_pb2.Event] = []
        killed_at: list[float] = []

        def on_event(event: executor_pb2.Event) -> None:
            display.show(event)
            if event.HasField("attempt"):
                attempts.append(event)
            elif not killed_at and event.progress.fraction >= KILL_AT_FRACTION:
                victim = self._analysts.pop(attempts[-1].attempt.agent_id)
                display.end_line()
                killed_at.append(time.time())
                _signal(victim, signal.SIGKILL)

        async with connect() as mesh:
            caller = await mesh.acting_as("report-agent")
            task = (await caller.ask(caller.executor.Submit, request)).task
            ending = await follow(caller, task.task_id, on_event)
        display.end_line()
        print_outcome(ending)
        if len(attempts) < 2:
            raise ReachError("INTERNAL", "the task ended before its agent could be killed")
        gap = elapsed(attempts[-1].happened_at_ms - killed_at[0] * 1000)
        successor = attempts[-1].attempt.agent_id
        say(Styled(f"{successor} took over {gap} after the kill, and finished the task.", "green"))

    async def _freeze_an_agent(self) -> None:
        _, silent = self._analysts.popitem()
        _signal(silent, signal.SIGSTOP)
        frozen_at = time.monotonic()
        async with connect() as mesh, asyncio.timeout(PATIENCE_S):
            while await _online(mesh) - self._analysts.keys():  # noqa: ASYNC110
                await asyncio.sleep(0.1)
        gap = elapsed((time.monotonic() - frozen_at) * 1000)
        say(Styled(f"The lease of {silent.agent_id} expired {gap} later.", "green"))

    async def _wait_for_audit(self) -> None:
        """Records travel behind the results that they describe."""
        request = audit_pb2.QueryRequest(
            trace_id=self._trace_id, skill="sales.simulate", kind="call"
        )
        async with connect() as mesh, asyncio.timeout(PATIENCE_S):
            while not (await mesh.ask(mesh.audit.Query, request)).records:  # noqa: ASYNC110
                await asyncio.sleep(0.1)


async def _order_to_nowhere() -> None:
    _prompt("reach", "call", "shop.order", "--payload", ORDER)
    request, display = (
        executor_pb2.SubmitRequest(skill="shop.order", payload_json=ORDER),
        EventDisplay(),
    )
    async with connect() as mesh, asyncio.TaskGroup() as deciding:

        def on_event(event: executor_pb2.Event) -> None:
            display.show(event)
            for approval in event.state.approvals:
                _prompt("reach", "approve", approval.task_id)
                decision = executor_pb2.DecideRequest(task_id=approval.task_id, approve=True)
                deciding.create_task(mesh.ask(mesh.executor.Decide, decision))

        task = (await mesh.ask(mesh.executor.Submit, request)).task
        ending = await follow(mesh, task.task_id, on_event)
        display.end_line()
        say(Styled(f"error: {ending.error.reason}:", "red"), ending.error.message)
        await follow_rollback(mesh, ending.rollback_task_id)


def _show_file(name: str) -> None:
    text = (files("reach_cli.demo") / name).read_text()
    Path(name).write_text(text)
    _prompt("cat", name)
    for line in text.splitlines():
        say(line)


async def _online(mesh: Mesh) -> set[str]:
    listed = await mesh.ask(mesh.registry.ListAgents, registry_pb2.ListAgentsRequest())
    return {agent.agent_id for agent in listed.agents}


def _prompt(*command: str, comment: str = "") -> None:
    say(Styled(f"$ {shlex.join(command)}", "cyan"), Styled(comment, "dim"))


def _reach(*arguments: str, expect: int = 0) -> None:
    _prompt("reach", *arguments)
    status = run(arguments)
    if status == INTERRUPTED:
        raise KeyboardInterrupt
    if status != expect:
        raise ReachError("INTERNAL", f"the demo stops: `reach {arguments[0]}` exited with {status}")


def _signal(analyst: Analyst, number: signal.Signals) -> None:
    analyst.process.send_signal(number)
    pid = str(analyst.process.pid)
    _prompt("kill", number.name.replace("SIG", "-"), pid, comment=f"# {analyst.agent_id}")
