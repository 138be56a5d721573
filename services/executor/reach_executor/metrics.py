"""The executor's Prometheus metrics."""

from functools import cache

from prometheus_client import Counter, Gauge, Histogram

from reach_executor.core.task import STATE_NAMES, Task

MAX_SKILL_LABELS = 500  # further skills share the label "other"

TASK_SECONDS = Histogram(
    "reach_task_duration_seconds",
    "Tasks that ended, and their time from acceptance.",
    ["skill", "outcome"],
    buckets=(0.005, 0.025, 0.1, 0.5, 2.5, 10, 60, 300, 1800),
)
REFUSALS = Counter("reach_refusals", "Calls that were refused.", ["reason"])
FAILOVERS = Counter("reach_failovers", "Attempts that were given up for another.", ["cause"])
ADOPTED = Counter("reach_adopted_tasks", "Tasks taken over from another executor.")
OPEN_TASKS = Gauge("reach_open_tasks", "Unfinished tasks that this executor owns.")
QUEUED_TASKS = Gauge("reach_queued_tasks", "Tasks that wait for an agent.")
OUTBOX_BYTES = Gauge("reach_audit_outbox_bytes", "Audit records that are not yet delivered.")

_labelled: set[str] = set()


@cache
def _task_seconds(skill: str, phase: int) -> Histogram:
    return TASK_SECONDS.labels(skill, STATE_NAMES[phase])


def task_ended(task: Task) -> None:
    skill = task.skill
    if skill not in _labelled:
        if len(_labelled) < MAX_SKILL_LABELS:
            _labelled.add(skill)
        else:
            skill = "other"
    seconds = (task.ended_at_us - task.request.created_at_us) / 1e6
    _task_seconds(skill, task.phase).observe(seconds)
