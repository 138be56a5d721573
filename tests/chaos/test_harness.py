"""What a run does besides judging: its schedule, its notes, its logs and a soak's verdicts."""

import json

import pytest

from chaos import faults
from chaos.history import (
    Notebook,
    Run,
    read_notes,
)
from chaos.readings import crashes
from chaos.soaking import Sample, verdicts


def test_a_seed_fixes_the_faults_and_no_kind_waits_for_another_to_repeat():
    assert faults.schedule(7, 200) == faults.schedule(7, 200) != faults.schedule(8, 200)
    assert len(faults.schedule(7, 200)) == 200
    assert set(faults.schedule(7, len(faults.KINDS))) == faults.KINDS.keys()


def test_a_note_cut_short_by_a_kill_spoils_no_other(tmp_path):
    (path := tmp_path / "worker.notes").write_bytes(b'\n{"type":"Run","oper')
    Notebook(path).write(run := Run("op", "look", "task", 1))
    assert read_notes(tmp_path).runs == [run]


def test_only_exits_by_design_are_excused(tmp_path):
    events = [
        ("warning", "fatal", "INTERNAL", "it was silent and a peer has adopted its tasks"),
        ("warning", "fatal", "STORE_UNAVAILABLE", ""),
        ("warning", "fatal", "INVALID_ARGUMENT", ""),
        ("error", "rpc_failed", "", ""),
    ]
    fields = ("time", "level", "event", "reason", "message")
    lines = [json.dumps(dict(zip(fields, ("", *event), strict=True))) for event in events]
    (log := tmp_path / "log").write_text("\n".join([*lines, "Traceback (most recent call last):"]))
    assert [crash.split(":")[1] for crash in crashes(log)] == ["3", "4", "5"]


@pytest.mark.parametrize(
    ("memory", "tasks", "met"),
    [
        (lambda n: min(n, 8) * 10 + 50, lambda n: 100 * n, [True, True]),
        (lambda n: 100 + n, lambda n: 100 * n, [False, True]),
        (lambda n: 100, lambda n: 100 * n - n * n // 3, [True, False]),
    ],
)
def test_a_soak_fails_on_a_leak_or_a_slowdown(memory, tasks, met):
    samples = [Sample(n, tasks(n), {"executor": memory(n)}) for n in range(41)]
    assert [verdict.met for verdict in verdicts(samples)] == met
