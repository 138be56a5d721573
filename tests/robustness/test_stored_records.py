"""Today's services on what each release stored. See `recording`."""

import base64
import json
import sqlite3
from contextlib import closing

import grpc
import pytest
from aetcd import rpc

from agentreach.wire.channels import CLIENT_OPTIONS
from reach_model.audit_chain import verify_export
from tests.robustness.recording import AUDIT_KEY, DATABASES, GOLDEN, SERVICES, answers
from tests.support.stage import Stage
from tests.support.waiting import until

pytestmark = pytest.mark.parametrize(
    "release", sorted(GOLDEN.iterdir()), ids=lambda path: path.name
)


def as_far_as(known, value):
    """The value without the fields that were added since `known` was recorded."""
    if isinstance(known, dict) and isinstance(value, dict):
        return {name: as_far_as(known[name], value[name]) for name in known.keys() & value.keys()}
    if isinstance(known, list) and isinstance(value, list) and len(known) == len(value):
        return list(map(as_far_as, known, value, strict=True))
    return value


def restore(release, mesh, etcd):
    (mesh.directory / "audit.key").write_bytes(AUDIT_KEY.to_pem())
    for name in DATABASES:
        with closing(sqlite3.connect(mesh.directory / f"{name}.db")) as database:
            database.executescript((release / f"{name}.sql").read_text("utf-8"))
    prefix = mesh["registry"].settings["REACH_ETCD_PREFIX"]
    with grpc.insecure_channel(etcd.address, CLIENT_OPTIONS) as channel:
        for key, value in json.loads((release / "etcd.json").read_bytes()).items():
            put = rpc.PutRequest(key=(prefix + key).encode(), value=base64.b64decode(value))
            rpc.KVStub(channel).Put(put)


def test_a_mesh_carries_on_from_the_stores_of_a_release(release, new_mesh, etcd):
    expected = json.loads((release / "expected.json").read_bytes())
    mesh = new_mesh({"REACH_TASK_RETENTION_DAYS": "18000"}, services=SERVICES)
    restore(release, mesh, etcd)
    with mesh, Stage(mesh) as stage:
        until(lambda: mesh["executor"].logged("adopted"))
        said = answers(stage.admin, expected["ended"])
        assert as_far_as(expected["answers"], said) == expected["answers"]

        unfinished = stage.admin.GetTask(task_id=expected["running"], wait_ms=50_000).task
        assert (unfinished.error.reason, unfinished.outcome_unknown) == ("TIMEOUT", True)
        stage.audited(task_id=unfinished.task_id)
        assert "not filed" in stage.admin.GetTask(task_id=expected["in_inbox"]).task.error.message
        [record] = stage.audited(task_id=expected["in_inbox"])
        assert json.loads(record.input_json) == "华南"
        verdict = stage.admin.Verify()
        assert verdict.intact, verdict.problem


def test_an_export_of_a_release_still_verifies(release):
    lines = (release / "export.jsonl").read_text("utf-8").splitlines()
    verdict = verify_export(lines, AUDIT_KEY.public.key_id)
    assert (verdict.problem, verdict.intact, verdict.records_checked) == ("", True, len(lines) - 1)
    assert verdict.records_checked > 10
