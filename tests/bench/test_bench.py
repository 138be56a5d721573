"""The benchmark's own arithmetic and checks. `make bench` runs the systems."""

import asyncio

import pytest

from bench.load import Sample, measure
from bench.report import judge
from bench.rows import Target
from bench.systems import Client


def rounds(*figures):
    return [Sample(1, rate, p50, p50, {}) for rate, p50 in figures]


def test_a_target_compares_medians_with_the_better_peer():
    results = {
        ("mesh", 1): rounds((100, 2), (300, 2), (9000, 2)),
        ("fast", 1): rounds((150, 4)),
        ("prompt", 1): rounds((50, 1)),
    }
    peers = ("fast", "prompt")
    throughput = judge(Target("mesh", "tasks_per_s", 1, peers, 2.0), results)
    assert throughput[2:] == ("fast", "2.00x", "at least 2.0x", "met")
    latency = judge(Target("mesh", "p50_ms", 1, peers, 1.0), results)
    assert latency[2:] == ("prompt", "2.00x", "at most 1.0x", "MISSED")
    assert judge(Target("mesh", "p50_ms", 1, ("fast", "not run"), 1.0), results) is None


async def test_an_answer_to_another_call_fails_the_run():
    answers = []

    async def stale_echo(payload):
        answers.append(payload)
        return answers[0]

    with pytest.raises(RuntimeError, match="and got"):
        await measure(Client(stale_echo), 1, 30, {})


async def test_the_clock_runs_until_the_system_has_settled():
    calls = []

    async def echo(payload):
        calls.append(payload)
        return payload

    sample = await measure(Client(echo, settle=lambda: asyncio.sleep(0.5)), 1, 0.2, {})
    assert len(calls) / sample.tasks_per_s >= 0.69
