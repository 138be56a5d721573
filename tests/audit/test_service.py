"""The service as a process, with the real registry and the `reach audit` commands."""

import json
import sqlite3
from contextlib import closing

import pytest

from agentreach.v1.audit_pb2 import Batch, Record
from reach_cli.main import run
from tests.support.client import Client, refused
from tests.support.waiting import until


@pytest.fixture(scope="module")
def own_mesh(new_mesh):
    with new_mesh(services=("registry", "audit")) as mesh:
        yield mesh


@pytest.fixture
def service(own_mesh):
    with Client(own_mesh["audit"].address, own_mesh.token("s", roles=["service"])) as client:
        yield client


def append(service, name):
    record = Record(kind="call", task_id=name, caller="s", input_json='{"password":"hunter2"}')
    service.Append(batches=[Batch(batch_id=name, records=[record])])
    return service.Query(task_id=name).records[0]


def test_only_services_append_and_only_auditors_read_everything(own_mesh, service):
    owner = service.using(own_mesh.token("o", roles=["owner:*"]))
    for call in (service.using(own_mesh.admin_token).Append, owner.Export, owner.Verify):
        with refused("PERMISSION_DENIED"):
            call()
    with refused("INVALID_ARGUMENT", "batch_id"):
        service.Append(batches=[Batch(records=[Record()])])


def test_the_head_is_anchored_in_the_registry_unasked(own_mesh, service):
    record = append(service, "anchored")
    with Client(own_mesh.address, own_mesh.token("s", roles=["service"])) as registry:
        # The registry's own records may follow it.
        until(lambda: registry.GetAnchor().anchor.sequence >= record.sequence)


def test_the_commands_export_and_verify(own_mesh, service, tmp_path, capsys, monkeypatch):
    def reach(*arguments):
        return run(["audit", *map(str, arguments)]), *capsys.readouterr()

    monkeypatch.setenv("REACH_ADDRESS", own_mesh.address)
    monkeypatch.setenv("REACH_TOKEN", own_mesh.token("a", roles=["auditor"]))
    record, file = append(service, "exported"), tmp_path / "audit.jsonl"
    assert reach("export", "-o", file)[0] == 0
    text = file.read_text()
    assert "hunter2" not in text
    assert json.loads(reach("export")[1].splitlines()[record.sequence])["hash"] == record.hash

    file.write_text(text, encoding="utf-8-sig", newline="\r\n")
    status, out, err = reach("verify", file)
    assert (status, err) == (0, "")
    assert out.startswith("intact:")
    assert reach("verify", file, "--key-id", "0123")[0] == 1
    file.write_text(text.replace('"exported"', '"other"'))
    assert reach("verify", file)[:2] == (
        1,
        f"broken: record {record.sequence} was edited: it does not match its hash\n",
    )

    assert json.loads(reach("verify", "--json")[1])["intact"]
    with closing(sqlite3.connect(own_mesh.directory / "audit.db", isolation_level=None)) as sql:
        sql.execute("UPDATE audit_records SET task_id = 'x' WHERE task_id = 'exported'")
        status, out, _ = reach("verify", "--json")
        sql.execute("UPDATE audit_records SET task_id = 'exported' WHERE task_id = 'x'")
    assert (status, json.loads(out)["broken_sequence"]) == (1, record.sequence)


def test_a_retention_period_prunes_and_the_chain_still_verifies(own_mesh, service):
    record = append(service, "pruned")
    audit = own_mesh["audit"]
    audit.kill()
    audit.settings["REACH_AUDIT_RETENTION_DAYS"] = str(1 / 86_400)
    audit.start()
    audit.wait_ready()
    service.channel.close()  # It would wait out its back-off before connecting again.
    with Client(audit.address, own_mesh.admin_token) as admin:
        until(lambda: not admin.Query().records)
        verdict = admin.Verify()
    assert (verdict.intact, verdict.records_checked) == (True, 0)
    assert verdict.anchored_sequence >= record.sequence
