"""The only place where a task changes: step it, commit the change, then act on it."""

import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import islice
from typing import Protocol

from agentreach.wire.errors import ReachError
from agentreach.wire.ids import new_id, now_ms
from agentreach.wire.limits import MIB
from reach_executor.alarms import Alarms
from reach_executor.core import inputs, notices
from reach_executor.core.change import Change
from reach_executor.core.fleet import Fleet
from reach_executor.core.task import PENDING, SUCCEEDED, Attempt, Task
from reach_executor.core.transitions import NEVER, is_placeable, step, wake_at
from reach_executor.holdings import Quota, Slots
from reach_executor.journal import Journal
from reach_executor.live import Live
from reach_executor.store.writer import Commit, Write
from reach_executor.telemetry import Telemetry
from reach_model.chain import CHAIN_ENDPOINT

# Tasks that just ended stay in memory for the watcher or poller that is about to ask.
ENDED_BYTES = 8 * MIB
# Each change is an event that lists them, so without a bound their cost would be quadratic.
MAX_WAITS_SHOWN = 32
_TICK = inputs.Tick()


class Transport(Protocol):
    def dispatch(self, live: Live, payload_json: str) -> None: ...
    def abort(self, task_id: str, attempt: Attempt) -> None: ...


class ChainRunner(Transport, Protocol):
    def adopt(self, lives: Sequence[Live], ended_steps: Iterable[Task]) -> None: ...
    def ended(self, live: Live, change: Change) -> None: ...


class Placer(Protocol):
    def place(self, live: Live) -> None: ...
    def withdraw(self, live: Live) -> None: ...
    def pump_soon(self) -> None: ...
    def is_offered(self, skill: str) -> bool: ...


class Engine:
    # Set once by whoever builds the executor; each of them also needs the engine.
    scheduler: Placer
    attached: Transport
    endpoints: Transport
    chains: ChainRunner

    def __init__(self, journal: Journal, fleet: Fleet, quota: Quota, telemetry: Telemetry) -> None:
        self.telemetry = telemetry
        self._journal = journal
        self._fleet = fleet
        self._quota = quota
        self._alarms = Alarms(self._wake)
        self._ended: OrderedDict[str, Live] = OrderedDict()
        self._ended_bytes = 0
        # What one input sets off in other tasks is committed with it.
        self._group: list[Write] | None = None
        self._group_bytes = 0
        # Notices by the task that they are about, while that may still be dropped.
        self._early_notices: dict[str, list[Live]] = {}
        self.slots = Slots(fleet)
        self.live: dict[str, Live] = {}
        self.stopped = False
        self.on_breaker: Callable[[], object] = lambda: None

    def find(self, task_id: str) -> Live | None:
        """Only tasks that are in the store."""
        live = self.live.get(task_id) or self._ended.get(task_id)
        return live if live and live.committed else None

    def add(self, live: Live) -> None:
        """Takes on a task. A new one is stored with its first change."""
        task = live.task
        self.live[task.id] = live
        self._quota.count(task, 1)
        origin = task.request.origin
        if origin and (parent := self.live.get(origin.parent_id)) and not parent.task.ended_at_us:
            live.parent = parent
            if parent.children is None:
                parent.children = {}
            parent.children[task.id] = live
            self._follow_children(parent)

    def resume(self, live: Live) -> None:
        """Picks up an adopted task, once all that came with it have been added."""
        self.slots.update(live)
        self._arm(live)

    def apply(self, live: Live, happening: inputs.Input) -> None:
        if self.stopped:
            return
        before = live.task
        change = step(before, happening, time.time_ns() // 1000)
        if change is None:
            return
        outermost = self._group is None
        group = self._group = [] if self._group is None else self._group
        try:
            live.task = change.task
            group.append(Write(change, not before.sequence, self.slots.update(live)))
            self._group_bytes += _size(change, before)
            self._follow(live, before, change)
        finally:
            if outermost:
                self._journal.put(group, self._group_bytes)
                self._group, self._group_bytes = None, 0

    def _follow(self, live: Live, before: Task, change: Change) -> None:
        """What a change means for queues, clocks and other tasks."""
        task = change.task
        if change.agent_healthy is not None:
            assert task.attempt is not None
            worker, healthy = task.attempt.worker, change.agent_healthy
            if self._fleet.note_outcome(worker, task.skill, healthy, change.now_ms):
                self.on_breaker()
        if self.slots.freed:
            self.scheduler.pump_soon()
        if live.lane and not is_placeable(task):
            self.scheduler.withdraw(live)
        if task.ended_at_us:
            self._release(live)
            if live.children and task.phase != SUCCEEDED:
                for child in list(live.children.values()):
                    self.apply(child, inputs.Cancel("the task above it ended"))
            if task.part:
                self.chains.ended(live, change)
            if change.notify_scheduler:
                self._notify(live, notices.of_failure(task, new_id(), change.now_us))
            return
        self._arm(live)
        if task.past is not before.past:
            self.telemetry.moved_on(task)
        if task.waits is not before.waits:
            self._follow_waits(live, before, change.now_us)
        if task.phase == PENDING and is_placeable(task) and not is_placeable(before):
            self.scheduler.place(live)

    def _follow_waits(self, live: Live, before: Task, now_us: int) -> None:
        if live.parent:
            self._follow_children(live.parent, waits_changed=True)
        wait = live.task.own_wait
        is_news = not before.own_wait and live.task.request.caller != notices.MESH
        if (
            wait
            and not wait.question
            and is_news
            and self.scheduler.is_offered(notices.APPROVAL_SKILL)
        ):
            self._notify(live, notices.of_approval(live.task, wait, new_id(), now_us))

    def _follow_children(self, parent: Live, *, waits_changed: bool = False) -> None:
        if parent.task.ended_at_us:
            return
        if (slots := self.slots.update(parent)) is not None:
            write = Write(Change(parent.task, 0, 0), False, slots)
            if self._group is None:
                self._journal.put([write])
            else:  # Alone it could store the parent ahead of its events.
                self._group.append(write)
        if self.slots.freed:
            self.scheduler.pump_soon()
        if waits_changed:
            children = (parent.children or {}).values()
            waits = (wait for child in children for wait in child.task.waits)
            self.apply(parent, inputs.WaitsBelow(tuple(islice(waits, MAX_WAITS_SHOWN))))

    def _notify(self, about: Live, notice: Task) -> None:
        self.add(live := Live(notice))
        if about.committed is None:
            self._early_notices.setdefault(about.task.id, []).append(live)
            self._journal.put(partial(self._early_notices.pop, about.task.id, None))
        self.scheduler.place(live)

    def _release(self, live: Live) -> None:
        """Lets go of everything that an unfinished task holds but its slots."""
        self._quota.count(live.task, -1)
        self._alarms.clear(live)
        if parent := live.parent:
            assert parent.children is not None
            live.parent = None
            del parent.children[live.task.id]
            self._follow_children(parent, waits_changed=bool(parent.task.waits))

    def _arm(self, live: Live) -> None:
        self._alarms.set(live, min(wake_at(live.task), live.reply_at_ms))

    def _wake(self, live: Live) -> None:
        if live.reply_at_ms <= now_ms():
            if live.committed:
                live.answer(live.committed)
            live.reply_at_ms = NEVER
        self.apply(live, _TICK)
        if not (live.task.ended_at_us or self.stopped):
            self._arm(live)

    # What the journal calls.

    def still_wanted(self, writes: list[Write]) -> list[Write]:
        live = self.live
        return [write for write in writes if write.change.task.id in live]

    def committed(self, writes: list[Write], commit: Commit) -> None:
        for task_id in commit.duplicates:
            self._drop(self.live[task_id], None)
        for write in writes:
            change = write.change
            task = change.task
            live = self.live.get(task.id)
            if live is None:
                continue
            live.publish(task, change.events)
            if change.abort:
                self._transport(change.abort).abort(task.id, change.abort)
            if task.ended_at_us:
                self._retire(live)
            elif live.reply and (live.reply_at_ms == NEVER or (task.waits and task.question_ids)):
                live.answer(task)
            if change.dispatch is not None:
                self._dispatch(live, change, commit)

    def store_failed(self, error: ReachError, in_doubt: list[Write]) -> None:
        """Tells those who wait for a new task to be stored, rather than keep them waiting."""
        maybe_stored = {write.change.task.id for write in in_doubt}
        for live in [live for live in self.live.values() if live.reply and not live.committed]:
            if live.task.id in maybe_stored:
                advice = "The call may have been accepted; send it again with the same key"
                live.answer(ReachError(error.reason, f"{error.message}. {advice}", retryable=True))
            else:
                self._drop(live, error)

    def _dispatch(self, live: Live, change: Change, commit: Commit) -> None:
        attempt, current = change.task.attempt, live.task.running_attempt
        assert attempt is not None
        assert change.dispatch is not None
        if self.stopped or current is None or current.number != attempt.number:
            return
        if slot := commit.denied.get(live.task.id):
            self._fleet.contended[slot[0]] = slot[1]
            self.apply(live, inputs.NotStarted(attempt.number, "is busy", busy=True))
        else:
            self._transport(attempt).dispatch(live, change.dispatch)

    def _transport(self, attempt: Attempt) -> Transport:
        if not attempt.endpoint:
            return self.attached
        return self.chains if attempt.endpoint == CHAIN_ENDPOINT else self.endpoints

    def _retire(self, live: Live) -> None:
        task = live.task
        del self.live[task.id]
        wanted_again = live.reply is None or live.was_awaited
        live.answer(task)
        self.telemetry.ended(task)
        if not wanted_again:
            return  # Keeping it would push what the next tasks use out of the processor's cache.
        self._ended[task.id] = live
        self._ended_bytes += live.memory_bytes
        while self._ended_bytes > ENDED_BYTES:
            self._ended_bytes -= self._ended.popitem(last=False)[1].memory_bytes

    def _drop(self, live: Live, why: ReachError | None) -> None:
        """Undoes a task that was never stored."""
        del self.live[live.task.id]
        # They may be stored already, but none has been sent.
        for notice in self._early_notices.pop(live.task.id, ()):
            self.apply(notice, inputs.Cancel("the call that it is about did not become a task"))
        self.slots.update(live, dropped=True)
        self.scheduler.withdraw(live)
        self.scheduler.pump_soon()
        if not live.task.ended_at_us:
            self._release(live)
        live.answer(why)


def _size(change: Change, before: Task) -> int:
    task = change.task
    if task.ended_at_us or not before.sequence or change.records:
        return len(task.payload_json) + 2 * len(task.output_json)
    return task.streamed_chars - before.streamed_chars
