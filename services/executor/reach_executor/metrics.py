"""The executor's Prometheus metrics.

What every task touches is counted in plain lists, which cost far less than the client's classes.
"""

import time
from bisect import bisect_left
from collections import Counter as Tally
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import accumulate
from typing import TYPE_CHECKING

from prometheus_client import Counter, Gauge, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from agentreach.v1.common_pb2 import Agent
from agentreach.wire.errors import CODES
from reach_executor.core.task import (
    CANCELLED,
    FAILED,
    STATE_NAMES,
    SUCCEEDED,
    Attempt,
    Task,
    WorkerId,
)

if TYPE_CHECKING:
    from reach_executor.live import Live

MAX_NAMES = 500  # skills, and agents with an sla_ms; further ones share OTHER
OTHER = "(other)"  # no skill or agent can have this name
BUCKETS_S = (0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 60, 300, 1800)
_BUCKETS_US = tuple(round(bound * 1e6) for bound in BUCKETS_S)
_BUCKET_LABELS = (*map(floatToGoString, BUCKETS_S), "+Inf")

REFUSALS = Counter("reach_refusals", "Calls that were refused.", ["reason"])
ERRORS = Counter("reach_task_errors", "Tasks that failed, by reason.", ["reason"])
FAILOVERS = Counter("reach_failovers", "Attempts that were given up for another.", ["cause"])
UNKNOWN = Counter("reach_unknown_outcomes", "Writes that may or may not have taken effect.")
ADOPTED = Counter("reach_adopted_tasks", "Tasks taken over from another executor.")
OUTBOX_BYTES = Gauge("reach_audit_outbox_bytes", "Audit records that are not yet delivered.")
AUDIT_LAG = Gauge("reach_audit_lag_seconds", "Age of the oldest undelivered audit record.")

# A series that first appears with a 1 shows no increase, so a first failure would raise no alert.
for _reason in CODES:
    REFUSALS.labels(_reason)
    ERRORS.labels(_reason)
for _cause in ("lost", "timed_out", "failed", "not_started"):
    FAILOVERS.labels(_cause)

# For each skill and final state: the tasks in each bucket, and last their total microseconds.
_durations: dict[str, dict[int, list[int]]] = {}
# For each agent: the attempts that met its sla_ms, and those that missed it.
_sla_counts: dict[str, list[int]] = {}
_slas: dict[WorkerId, tuple[float, list[int]]] = {}


def _label(name: str, known: Mapping[str, object]) -> str:
    return name if name in known or len(known) < MAX_NAMES else OTHER


def _new_durations(skill: str) -> dict[int, list[int]]:
    if (label := _label(skill, _durations)) not in _durations:
        size = len(_BUCKET_LABELS) + 1
        _durations[label] = {phase: [0] * size for phase in (SUCCEEDED, FAILED, CANCELLED)}
    return _durations[label]


def task_ended(task: Task) -> None:
    """A stored task's skill is one that a provider or an operator has declared."""
    counts = (_durations.get(task.skill) or _new_durations(task.skill))[task.phase]
    took_us = task.ended_at_us - task.request.created_at_us
    counts[bisect_left(_BUCKETS_US, took_us)] += 1
    counts[-1] += took_us
    if _slas and (attempt := task.last_open_attempt):
        _judge(attempt, task.ended_at_us - task.attempt_began_us)
    if task.failure and task.phase == FAILED:
        ERRORS.labels(task.failure.reason if task.failure.reason in CODES else "SKILL_ERROR").inc()
    if task.may_have_written and task.outcome_unknown:
        UNKNOWN.inc()


def failed_over(task: Task) -> None:
    assert task.attempt is not None
    given_up = task.past[-1]
    FAILOVERS.labels(given_up.outcome).inc()
    _judge(task.attempt, given_up.ended_at_us - given_up.started_at_us)


def _judge(attempt: Attempt, took_us: int) -> None:
    if sla := _slas.get(attempt.worker):
        missed = took_us / 1000 - attempt.paused_ms > sla[0]
        if missed or attempt.answered:
            sla[1][missed] += 1


def follow_sla(worker: WorkerId, agent: Agent | None) -> None:
    """An sla_ms that is no positive number promises nothing."""
    _slas.pop(worker, None)
    with suppress(ValueError):
        if agent and (sla_ms := float(agent.metadata.get("sla_ms", 0))) > 0:
            _slas[worker] = sla_ms, _sla_counts.setdefault(_label(worker[0], _sla_counts), [0, 0])


class Tasks(Collector):
    """Runs in the scraping thread, so it copies whatever the loop may change."""

    def __init__(self, live: Mapping[str, Live]) -> None:
        self._live = live

    def collect(self) -> Iterator[Metric]:
        durations = HistogramMetricFamily(
            "reach_task_duration_seconds",
            "Tasks that ended, and their time from acceptance.",
            labels=["skill", "outcome"],
        )
        for skill, by_phase in list(_durations.items()):
            for phase, (*counts, total_us) in by_phase.items():
                buckets = list(zip(_BUCKET_LABELS, accumulate(counts), strict=True))
                durations.add_metric([skill, STATE_NAMES[phase]], buckets, total_us / 1e6)
        yield durations
        slas = CounterMetricFamily(
            "reach_sla_attempts", "Attempts of agents with an sla_ms.", labels=["agent", "result"]
        )
        for agent, (met, missed) in list(_sla_counts.items()):
            slas.add_metric([agent, "met"], met)
            slas.add_metric([agent, "missed"], missed)
        yield slas
        yield from self._unfinished()

    def _unfinished(self) -> Iterator[Metric]:
        lives = list(self._live.values())
        yield GaugeMetricFamily("reach_open_tasks", "Unfinished tasks owned here.", len(lives))
        depths = dict.fromkeys(list(_durations), 0)
        for skill, count in Tally(live.task.skill for live in lives if live.lane).items():
            label = _label(skill, depths)
            depths[label] = depths.get(label, 0) + count
        queued = GaugeMetricFamily(
            "reach_queued_tasks", "Tasks that wait for an agent.", labels=["skill"]
        )
        for skill, count in depths.items():
            queued.add_metric([skill], count)
        yield queued
        waiting = [live.task for live in lives if live.task.waits]
        since_ms = [
            task.paused_at_ms for task in waiting if (wait := task.own_wait) and not wait.question
        ]
        yield GaugeMetricFamily(
            "reach_approvals_waiting", "Tasks that wait for approval.", len(since_ms)
        )
        yield GaugeMetricFamily(
            "reach_approval_wait_seconds",
            "How long the oldest open approval has waited.",
            time.time() - min(since_ms) / 1000 if since_ms else 0,
        )
