"""Tells running attempts when their agent's lease runs out or comes back."""

from reach_executor import metrics
from reach_executor.core import inputs
from reach_executor.core.task import WorkerId
from reach_executor.engine import Engine
from reach_executor.transports.attached import RECONNECT_MS, Attached
from reach_server.view import EntryChange


class Presence:
    """An open socket proves nothing: a frozen agent keeps its connections but not its lease."""

    def __init__(self, engine: Engine, attached: Attached) -> None:
        self._engine = engine
        self._attached = attached
        self.registered: set[WorkerId] = set()

    def follow(self, changes: list[EntryChange]) -> None:
        for change in changes:
            entry = change.after or change.before
            if entry is None or not entry.HasField("agent"):
                continue
            worker = (entry.agent.agent_id, entry.agent.instance_id)
            metrics.follow_sla(worker, change.after and change.after.agent)
            if change.after is None:
                self.registered.discard(worker)
            else:
                self.registered.add(worker)
            for live in self._engine.slots.running_on(worker):
                if (attempt := live.task.running_attempt) is None:
                    continue
                if change.expired:
                    self._attached.recall(live, RECONNECT_MS)
                elif change.before is None and attempt.endpoint:
                    self._engine.apply(live, inputs.Found(attempt.number))
