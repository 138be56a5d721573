"""The pure task core, under every order of events that Hypothesis can find."""

from copy import copy

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from agentreach.v1 import executor_pb2
from agentreach.wire.errors import ReachError
from reach_executor.core import admission, approvals, inputs, placement, transitions
from reach_executor.core.rates import RateLimits
from reach_executor.core.task import (
    RUNNING,
    SUCCEEDED,
    Chunk,
    Failure,
    StateChanged,
    Wait,
)
from reach_executor.core.transitions import NEVER, is_placeable, step, wake_at
from reach_executor.store.schema import decode_task, encode_task
from reach_model.decision import Grant
from reach_model.identity import Caller
from reach_model.plan import Provider, Terms

START_MS = 1_700_000_000_000
FALLBACKS = ("try_next_agent", "return_error", "notify_scheduler")


def new_task(**fields):
    request = executor_pb2.SubmitRequest(skill="s", **fields)
    return admission.new_task(request, Caller("caller"), None, "ab" * 16, START_MS * 1000)


def grant(kind="read", fallback="try_next_agent", timeout_ms=0, policy="", agent="a"):
    terms = Terms(read_only=kind == "read", repeatable=kind != "write", read_timeout_ms=timeout_ms)
    provider = Provider(agent, agent, "", 0, 3_000)
    return Grant((provider,), terms, "{}", "r", "", policy, 5_000, timeout_ms, fallback, 0, 0)


class TaskMachine(RuleBasedStateMachine):
    """Plays the scheduler, agents, people and the clock, and keeps its own account of them."""

    @initialize(timeout_ms=st.sampled_from([2_000, 60_000]))
    def submit(self, timeout_ms):
        self.task = new_task(timeout_ms=timeout_ms)
        self.now_ms, self.events, self.records = START_MS, [], []
        self.budget_ms = timeout_ms
        self.unsettled_write = None  # an attempt of a plain write that may have run
        self.sent = {}

    def feed(self, happening):
        before = copy(self.task)
        change = step(self.task, happening, self.now_ms * 1000)
        assert self.task == before, "step changed its argument"
        if change:
            assert not before.ended_at_us, "a task changed after its end"
            self.task = change.task
            self.events += change.events
            self.records += change.records
        return change

    def attempt(self, stale):
        return self.task.attempt.number - stale

    @precondition(lambda self: is_placeable(self.task))
    @rule(
        offer=st.builds(
            grant,
            st.sampled_from(["read", "idempotent", "write"]),
            st.sampled_from(FALLBACKS[:1] * 3 + FALLBACKS),
            st.sampled_from([0, 1_000]),
            st.sampled_from(["", "", "review"]),
            st.sampled_from("ab"),
        )
    )
    def place(self, offer):
        usable = placement.usable_grants(self.task, [offer], self.now_ms)
        if isinstance(usable, inputs.NeedsPerson):
            self.feed(usable)
        elif usable:
            assert self.unsettled_write is None, "a write that may have run was followed by another"
            if offer.approval_policy:
                assert any(record.outcome == "approved" for record in self.records)
            assert self.feed(inputs.Start(offer, offer.providers[0], "secret")).dispatch
            if not offer.terms.repeatable:
                self.unsettled_write = self.task.attempt.number

    @rule(happening=st.sampled_from([inputs.Queued(), inputs.Offline(1_000)]))
    def wait_for_agent(self, happening):
        self.feed(happening)

    @precondition(lambda self: self.task.attempt)
    @rule(stale=st.booleans(), resend=st.booleans())
    def emit(self, stale, resend):
        number = self.attempt(stale)
        sequence = self.sent[number] = max(1, self.sent.get(number, 0) + (not resend))
        self.feed(inputs.Emitted(number, sequence, f"{number}/{sequence}"))

    @precondition(lambda self: self.task.attempt)
    @rule(stale=st.booleans(), how=st.sampled_from(["output", "error", "retry", "retry", "refuse"]))
    def answer(self, stale, how):
        number = self.attempt(stale)
        sequence = self.sent.get(number, 0) + 1
        was_current = not stale and self.task.phase == RUNNING
        if how == "output":
            change = self.feed(inputs.Output(number, sequence, str(number)))
        elif how == "refuse":
            change = self.feed(inputs.NotStarted(number, "refused"))
        else:
            failure = Failure("SKILL_ERROR", "no", retryable=how == "retry")
            change = self.feed(inputs.Raised(number, sequence, failure))
        assert bool(change) == was_current
        if was_current and not (how == "refuse" and sequence > 1):
            self.unsettled_write = None

    @precondition(lambda self: self.task.attempt)
    @rule(stale=st.booleans(), kind=st.sampled_from(["missing", "missing", "found", "lost"]))
    def connection(self, stale, kind):
        number = self.attempt(stale)
        missing, lost = inputs.Missing(number, 300), inputs.Lost(number, "gone")
        self.feed({"missing": missing, "found": inputs.Found(number), "lost": lost}[kind])

    @rule(approve=st.sampled_from([True, True, True, False]))
    def decide(self, approve):
        self.feed(inputs.Decided(Caller("boss", "human"), approve, ""))

    @rule(waiting=st.booleans())
    def child(self, waiting):
        below = Wait("child", "s", "a", "caller", "", "00", NEVER, "")
        self.feed(inputs.WaitsBelow((below,) if waiting else ()))

    @precondition(lambda self: len(self.events) > 6)
    @rule()
    def cancel(self):
        self.feed(inputs.Cancel("stop"))
        assert self.task.ended_at_us

    @rule(ms=st.sampled_from([1, 150, 400, 1_100, 3_100]))
    def time_passes(self, ms):
        self.run_until(self.now_ms + ms)

    def run_until(self, target_ms):
        while not self.task.ended_at_us:
            due_ms = wake_at(self.task)
            moment = max(self.now_ms, min(due_ms, target_ms))
            if not self.task.waits:
                self.budget_ms -= moment - self.now_ms
            self.now_ms = moment
            if due_ms > target_ms:
                return
            assert self.feed(inputs.Tick()), "it asked to be woken for nothing"

    @rule()
    def restart(self):
        stored = decode_task(encode_task(self.task))
        stored.payload_json, stored.output_json = self.task.payload_json, self.task.output_json
        assert stored == self.task

    @invariant()
    def events_are_numbered_and_chunks_are_not_repeated(self):
        assert [event.sequence for event in self.events] == list(range(1, self.task.sequence + 1))
        chunks = [event.text for event in self.events if isinstance(event, Chunk)]
        assert len(chunks) == len(set(chunks))

    @invariant()
    def the_end_is_announced_and_audited_once(self):
        ends = [e for e in self.events if isinstance(e, StateChanged) and e.state >= SUCCEEDED]
        assert ends == (self.events[-1:] if self.task.ended_at_us else [])
        assert sum(record.kind == "call" for record in self.records) == len(ends)

    @invariant()
    def only_unpaused_time_counts_towards_the_timeout(self):
        assert self.budget_ms >= 0
        if self.task.failure and "timeout_ms" in self.task.failure.message:
            assert self.budget_ms == 0

    @invariant()
    def a_write_without_an_answer_ends_as_unknown(self):
        if self.task.ended_at_us and self.unsettled_write:
            assert self.task.outcome_unknown

    def teardown(self):
        if hasattr(self, "task"):
            self.feed(inputs.WaitsBelow(()))
            self.run_until(NEVER - 1)
            assert self.task.ended_at_us, "left alone, it never ends"


TestTaskMachine = TaskMachine.TestCase
TestTaskMachine.settings = settings(max_examples=300, stateful_step_count=40)


def test_a_task_that_passes_the_event_limit_is_stopped(monkeypatch):
    monkeypatch.setattr(transitions, "MAX_EVENTS_PER_TASK", 5)
    offer = grant()
    change = step(new_task(), inputs.Start(offer, offer.providers[0], "x"), START_MS * 1000)
    while not change.task.ended_at_us:
        change = step(change.task, inputs.Emitted(1, 0, "a"), START_MS * 1000)
    assert (change.task.failure.reason, change.task.sequence) == ("TOO_LARGE", 5)
    assert change.abort.number == 1


def test_an_approval_covers_one_payload_and_one_policy():
    task, offer = new_task(), grant(policy="review")
    task = step(task, approvals.needed(task, offer, START_MS), START_MS * 1000).task
    task = step(task, inputs.Decided(Caller("boss", "human"), True, ""), START_MS * 1000).task
    assert approvals.needed(task, offer, START_MS) is None
    assert approvals.needed(task, grant(policy="other"), START_MS)
    with_defaults = offer.__replace__(payload_json='{"all": true}')
    assert approvals.needed(task, with_defaults, START_MS)


def test_a_key_lapses_a_day_after_its_task_ends():
    ended = step(new_task(idempotency_key="k"), inputs.Cancel(""), START_MS * 1000).task
    day_ms = 24 * 3600 * 1000
    assert not admission.key_has_lapsed(ended, START_MS + day_ms)
    assert admission.key_has_lapsed(ended, START_MS + day_ms + 1)
    assert not admission.key_has_lapsed(new_task(idempotency_key="k"), START_MS + 9 * day_ms)


def allowed(limits, caller, now_ms, skill_rate=0, caller_rate=0):
    try:
        limits.take(caller, "s", skill_rate, "r", caller_rate, now_ms)
    except ReachError:
        return False
    return True


@pytest.mark.parametrize("rate", [2, 10, 100])
def test_a_flood_leaves_a_modest_caller_its_calls_and_the_limit_holds(rate):
    limits, flood, modest = RateLimits(), 0, []
    for ms in range(20_000):
        flood += allowed(limits, "flood", START_MS + ms, rate)
        if ms % 1_500 == 0:
            modest.append(allowed(limits, "modest", START_MS + ms, rate))
        if ms % 1_000 == 0:
            limits.forget_idle(START_MS + ms)
    assert all(modest[1:])
    assert 10 * rate <= flood + sum(modest) <= 21 * rate


def test_replicas_share_out_a_callers_limit():
    limits = RateLimits()
    limits.replicas = 2
    passed = sum(allowed(limits, "a", START_MS + ms, caller_rate=10) for ms in range(10_000))
    assert 50 <= passed <= 55
    assert allowed(limits, "b", START_MS + 10_000, caller_rate=10)
