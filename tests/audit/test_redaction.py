import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agentreach.v1.audit_pb2 import Record
from reach_audit.redaction import REDACTED, redact

SECRET_NAMES = [
    *("password", "PASSWORD", "db_passwd", "passphrase", "pwd", "password_confirmation"),
    *("token", "accessToken", "refresh_tokens", "api_key", "X-API-Key", "apiKey", "private_key"),
    *("Authorization", "client_secret", "credentials", "Set-Cookie", "AWS_SECRET_ACCESS_KEY"),
]
PLAIN_NAMES = ["max_tokens", "token_count", "key", "keyword", "passenger", "secretary", "author"]


def redacted(**fields):
    record = Record(**fields)
    redact(record)
    return record


@pytest.mark.parametrize("field", ["input_json", "context_json", "output_json"])
def test_usual_names_are_redacted_and_lookalikes_are_not(field):
    for name in SECRET_NAMES + PLAIN_NAMES:
        text = getattr(redacted(**{field: json.dumps({"a": [{name: "x"}]})}), field)
        assert json.loads(text) == {"a": [{name: REDACTED if name in SECRET_NAMES else "x"}]}


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (r'{"\u0070\u0061ssword" : "x"}', r'{"\u0070\u0061ssword" : "[redacted]"}'),
        (
            '{"n":9007199254740993,"f":1.10,"token":1e400,"t":"销售😀"}',
            '{"n":9007199254740993,"f":1.10,"token":"[redacted]","t":"销售😀"}',
        ),
        ('{"secret":{"a":["}",1]},"b":2}', '{"secret":"[redacted]","b":2}'),
        ('{"token":"a","token":"b"}', '{"token":"[redacted]","token":"[redacted]"}'),
        ('{"token": "cut o', '{"token": "[redacted]"'),
        (r'{"body":"{\"token\":\"x\"}"}', r'{"body":"{\"token\":\"[redacted]\"}"}'),
        ('["password", "token"]', '["password", "token"]'),
    ],
)
def test_only_the_secret_changes(before, after):
    assert redacted(input_json=before).input_json == after


def test_fields_that_a_schema_marks_are_redacted():
    record = redacted(input_json='{"pin":1234,"口令":"x","n":1}', secret_fields=["pin", "口令"])
    assert json.loads(record.input_json) == {"pin": REDACTED, "口令": REDACTED, "n": 1}


def test_a_secret_is_redacted_where_it_is_repeated():
    secret = 'hunter"2\n'
    record = redacted(
        input_json=json.dumps({"password": secret, "token": 7}),
        output_json=json.dumps({"echo": f"got {secret}", "n": "7"}),
        detail=f"{secret!r} and {json.dumps(secret)} and 7 failed 17 times",
        reason="see /login?api_key=abc&page=2",
    )
    assert json.loads(record.output_json) == {"echo": "got [redacted]", "n": "7"}
    assert record.detail == """'[redacted]' and "[redacted]" and [redacted] failed 17 times"""
    assert record.reason == "see /login?api_key=[redacted]&page=2"


@pytest.mark.parametrize("unit", ['\\"', '"token":[', '"token":"secret{}",', "a-", '" '])
@pytest.mark.timeout(60)
def test_awkward_text_costs_no_more_than_its_length(unit):
    text = '{"token":"hunter2","' + "".join(unit.format(n) for n in range(50_000))
    assert "hunter2" not in redacted(input_json=text, detail=text[:2000]).input_json


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text('ab"\\{}[]:, 销', max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["token", "Password", *PLAIN_NAMES]), inner, max_size=3)
    ),
    max_leaves=10,
)


@given(values, st.sampled_from([None, 1]))
def test_editing_the_text_equals_editing_the_value(value, indent):
    def expected(node):
        if isinstance(node, dict):
            return {k: expected(v) if k in PLAIN_NAMES else REDACTED for k, v in node.items()}
        return [expected(item) for item in node] if isinstance(node, list) else node

    text = json.dumps(value, indent=indent)
    assert json.loads(redacted(input_json=text).input_json) == expected(value)
