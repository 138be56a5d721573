"""The encodings that stored chains depend on, and verification of an export."""

import json
from hashlib import sha256

import pytest

from agentreach.v1.audit_pb2 import Record
from reach_model.audit_chain import record_hash, verify_export
from tests.support.client import refused

on_sqlite = pytest.mark.parametrize("new_replica", ["sqlite"], indirect=True)


def test_the_hash_is_that_of_the_documented_bytes():
    record = Record(kind="call", happened_at_ms=300, duration_ms=1.5, sequence=2, hash="ignored")
    record.secret_fields.append("p")
    documented = (
        b"\x92\xa2ab\xdc\x00\x18"  # the previous hash, then an array of 24
        + b"\xa4call\xa0\xcd\x01\x2c"
        + b"\xa0" * 10
        + b"\x00"
        + b"\xa0" * 6
        + b"\xcb\x3f\xf8\x00\x00\x00\x00\x00\x00\xc2\x91\xa1p\x02"
    )
    assert record_hash("ab", record) == sha256(documented).hexdigest()


@pytest.fixture
async def lines(audit):
    odd = Record(input_json='{"n":9007199254740993}', detail="销售😀\0\u2028", duration_ms=0.1)
    await audit.append(odd, *(Record(skill=f"s{n}") for n in range(2, 5)))
    return await audit.export()


@on_sqlite
async def test_an_export_verifies_however_its_json_is_laid_out(lines):
    relaid = [json.dumps(json.loads(line), sort_keys=True) + "\r\n" for line in lines]
    verdict = verify_export(["\n", *relaid, "\n"], json.loads(lines[0])["key"]["key_id"])
    assert (verdict.intact, verdict.records_checked) == (True, 4)


@on_sqlite
async def test_each_change_to_an_export_is_named(lines):
    header, one, two, three, four = lines
    shadowed = '{"input_json":"{}",' + one[1:].replace("input_json", "inputJson")
    for changed, sequence, how in [
        ([header, one, two.replace("s2", "sx"), three, four], 2, "edited"),
        ([header, one, three, four], 2, "missing"),
        ([header, one, three, two, four], 2, "out of place"),
        ([header, one, two, three], 4, "truncated"),
        ([header, one, two, three, four[:20]], 4, "line 5"),
        ([header, one, "[1]"], 2, "line 3"),
        ([header, one, two.replace("s2", "\udcff")], 2, "line 3"),
        ([header, shadowed, two, three, four], 1, "line 2"),
        ([*lines, four], 5, "not covered"),
        ([header.replace('"sequence":"4"', '"sequence":"3"'), one, two, three], 0, "signature"),
    ]:
        verdict = verify_export(changed, None)
        assert (verdict.intact, verdict.broken_sequence) == (False, sequence), verdict
        assert how in verdict.problem
    assert "not by 0123" in verify_export(lines, "0123").problem


@on_sqlite
async def test_another_format_is_refused_by_name(lines):
    for first in ("", "[]", "hello", lines[1]):
        with refused("INVALID_ARGUMENT", "not the header"):
            verify_export([first], None)
    with refused("INVALID_ARGUMENT", "version 2"):
        verify_export([lines[0].replace('"version":1', '"version":2')], None)
