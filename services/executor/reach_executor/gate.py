"""Lets a checked request in, or says why not: the rules first, then the executor's own limits."""

from collections.abc import Sequence

from agentreach.wire.errors import ReachError
from agentreach.wire.ids import now_ms
from reach_executor.core import admission, records
from reach_executor.core.rates import RateLimits
from reach_executor.core.task import Failure, Task
from reach_executor.holdings import RETRY_AFTER_MS, Quota
from reach_executor.journal import Journal
from reach_executor.outbox import Outbox
from reach_executor.plans import Plans
from reach_executor.telemetry import Telemetry
from reach_model.decision import Grant, decide
from reach_model.plan import Plan


class Gate:
    def __init__(
        self,
        plans: Plans,
        quota: Quota,
        journal: Journal,
        outbox: Outbox,
        max_stale_ms: int,
        telemetry: Telemetry,
    ) -> None:
        self._plans = plans
        self._quota = quota
        self._journal = journal
        self._outbox = outbox
        self._max_stale_ms = max_stale_ms
        self.rates = RateLimits()
        self._telemetry = telemetry

    def authorize(self, task: Task, plan: Plan) -> Sequence[Grant] | ReachError:
        """Also notes on the new task what its name resolved to and which rules decided."""
        decision = decide(plan, admission.to_call(task))
        task.skill, task.match = plan.skill or task.request.requested, plan.match
        task.rule, task.policy = decision.rule, decision.policy
        task.secret_fields = plan.secret_fields
        if decision.refusal:
            return decision.refusal
        task.fallback_action = decision.grants[0].fallback_action
        return decision.grants

    def make_room(self, task: Task, grants: Sequence[Grant], *, within_quota: bool = False) -> None:
        if problem := self._journal.problem:
            raise problem
        if self._outbox.full:
            message = "the audit service is away and its outbox is full"
            raise ReachError("OVERLOADED", message, retryable=True, retry_after_ms=RETRY_AFTER_MS)
        if self._plans.stale_for_ms > self._max_stale_ms and not all(
            grant.terms.read_only for grant in grants
        ):
            message = "the rules may be out of date, so writes wait for the registry and router"
            raise ReachError("UNAVAILABLE", message, retryable=True)
        if not within_quota:
            self._quota.check(task)
        first = grants[0] if grants else None
        if first and (first.terms.rate_limit or first.caller_rate_limit):
            caller, rate = task.request.caller.subject, first.terms.rate_limit
            self.rates.take(caller, task.skill, rate, first.rule, first.caller_rate_limit, now_ms())

    def record_refusal(self, task: Task, error: ReachError) -> None:
        self._telemetry.refused(task, failure := Failure.of(error))
        # These two would only make worse what caused them.
        if not (self._journal.problem or self._outbox.full):
            record = records.refusal(task, failure)
            self._journal.put(record, record.ByteSize())
