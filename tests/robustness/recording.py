"""Records what a release stores: `python -m tests.robustness.recording`.

It writes golden/VERSION, which must never change once that version has been released.
"""

import asyncio
import base64
import json
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from importlib.metadata import version
from pathlib import Path

import grpc
from aetcd import rpc
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from google.protobuf.json_format import MessageToDict

from agentreach.wire.channels import CLIENT_OPTIONS
from reach_cli.local.mesh import LocalMesh
from reach_executor.core import inputs
from reach_executor.store import owners
from reach_executor.store.database import TaskDatabase
from reach_executor.store.writer import Commit
from reach_model.audit_chain import export_header, export_line
from reach_registry import keys
from reach_server.tokens import SigningKey
from tests.support.stage import WRITE, Stage
from tests.support.writes import accepted
from tools.servers import Etcd

GOLDEN = Path(__file__).parent / "golden"
SERVICES = ("registry", "router", "executor", "audit")
DATABASES = ("executor", "audit")
AUDIT_KEY = SigningKey(Ed25519PrivateKey.from_private_bytes(bytes(32)))
PREFIX = "/recorded/"
UNFINISHED_TIMEOUT_MS = 5_000
# Of the recording's own processes.
TRANSIENT_KEYS = tuple(keys.LAYOUT + each for each in (keys.ALIVE, keys.REPLICAS))


def answers(admin, task_ids):
    """What the API says of the stored data."""
    said = {
        "documents": admin.ListDocuments(),
        "agents": admin.ListAgents(),
        **{f"task {each}": admin.GetTask(task_id=each) for each in task_ids},
        **{f"events {each}": admin.ReadEvents(task_id=each) for each in task_ids},
        **{f"audit {each}": admin.Query(task_id=each) for each in task_ids},
    }
    return {name: MessageToDict(message) for name, message in said.items()}


def _make_history(stage):
    """Returns the ids of tasks that ended in each way."""
    stage.skill, stage.caller = "forecast", stage.client("reporter")
    stage.allow(), stage.allow("lookup")
    stage.document("policy", effect="require_approval", condition="has(payload.big)")
    link = stage.attach("analyst", scope=WRITE, agent={"version": "2.3.1"})
    helper = stage.attach("librarian", skills=[{"name": "lookup"}])

    payload = {"region": "华南", "n": 2**53 + 1, "password": "hidden"}
    succeeded, dispatch = stage.submit(payload, idempotency_key="k", reason="why"), link.next()
    link.report(dispatch, progress={"fraction": 0.5, "message": "fitting"})
    link.report(dispatch, chunk="growth ")
    link.report(dispatch, error={"reason": "BUSY", "message": "again", "retryable": True})
    dispatch = link.next()
    child = stage.submit(by=link.agent, skill="lookup", parent_token=dispatch.dispatch_token)
    helper.finish(helper.next(), [1.5])
    stage.ended(child)
    link.finish(dispatch, {"growth": 0.04})

    cancelled = stage.submit()
    link.next()
    stage.admin.CancelTask(task_id=cancelled.task_id, reason="no longer")
    rejected = stage.submit({"big": 1})
    stage.admin.Decide(task_id=rejected.task_id, reason="too big")
    stage.admin.Drain(agent_id="librarian")
    stage.admin.RevokeToken(subject="former")

    tasks = [succeeded, child, cancelled, rejected]
    for task in tasks:
        stage.audited(task_id=task.task_id, kind="call")
    return [task.task_id for task in tasks], link


async def _leave_in_inbox(path):
    """As an executor does that is killed right after a small commit. Returns the task's id."""
    write = accepted(inputs.Cancel("not filed"), payload_json='"华南"')
    with closing(TaskDatabase(f"sqlite:///{path}")) as database:
        [owner] = await database.read(owners.everyone)
        await database.commit(Commit(owner.id, owner.beat, [write], [], advance=False))
    return write.change.task.id


def record(directory, target):
    with Etcd(directory) as etcd:
        (directory / "audit.key").write_bytes(AUDIT_KEY.to_pem())
        settings = {"REACH_ETCD_PREFIX": PREFIX}
        mesh = LocalMesh(directory, etcd=etcd.address, services=SERVICES, settings=settings)
        with mesh, Stage(mesh) as stage:
            ended, link = _make_history(stage)
            expected = {"ended": ended, "answers": answers(stage.admin, ended)}
            header, *pages = stage.admin.Export()
            expected["running"] = stage.submit(timeout_ms=UNFINISHED_TIMEOUT_MS).task_id
            link.report(link.next(), checkpoint_json="7")
            mesh["executor"].stop()
        expected["in_inbox"] = asyncio.run(_leave_in_inbox(directory / "executor.db"))
        with grpc.insecure_channel(etcd.address, CLIENT_OPTIONS) as channel:
            everything = rpc.RangeRequest(key=PREFIX.encode(), range_end=b"\0")
            pairs = rpc.KVStub(channel).Range(everything).kvs
    values = {pair.key.decode().removeprefix(PREFIX): pair.value for pair in pairs}
    stored = {
        key: base64.b64encode(value).decode()
        for key, value in values.items()
        if not key.startswith(TRANSIENT_KEYS)
    }
    records = [export_line(each) for page in pages for each in page.records]
    files = {
        "expected.json": [json.dumps(expected, indent=1)],
        "etcd.json": [json.dumps(stored, indent=1)],
        "export.jsonl": [export_header(header.anchor, header.key), *records],
    }
    for name in DATABASES:
        with closing(sqlite3.connect(directory / f"{name}.db")) as database:
            files[f"{name}.sql"] = list(database.iterdump())
    target.mkdir(parents=True, exist_ok=True)
    for name, lines in files.items():
        (target / name).write_text("\n".join(lines) + "\n", "utf-8")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        record(Path(scratch), release := GOLDEN / version("agent-reach-mesh"))
    buf = [Path(sys.executable).with_name("buf"), "build", "--exclude-source-info"]
    subprocess.run([*buf, "--exclude-imports", "-o", release / "protos.binpb"], check=True)
