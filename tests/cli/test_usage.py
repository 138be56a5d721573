"""What the command does before it reaches a mesh."""

import json
import stat
import subprocess
import sys
from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reach_cli import options
from reach_cli.local.ports import free_block
from reach_cli.main import COMMANDS
from reach_cli.output import json_text, print_table
from reach_cli.terminal import printable


def test_help_loads_neither_grpc_nor_any_command():
    script = "import sys, reach_cli.main as m; m.run(['--help']); print(*sys.modules)"
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert "Run a mesh on this machine." in printed
    heavy = {"grpc", "google.protobuf", "pydantic", "rich", "asyncio", "reach_cli.commands"}
    assert not heavy & set(printed.splitlines()[-1].split())


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(reach, command):
    assert f"Usage: reach {command} " in reach(*command.split(), "--help").out


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["aply"], 2, "did you mean 'apply'?"),
        (["task", "stop"], 2, "reach task --help"),
        (["call"], 2, "SKILL"),
        (["call", "x", "--paylod", "{}"], 2, "--payload"),
        (["call", "\udcff"], 2, "not valid UTF-8"),
        (["serve", "nothing"], 2, "'registry'"),
        (["dev", "--port", "70000"], 2, "--port"),
        (["call", "x", "--payload", "{'a': 1}"], 1, "payload is not valid JSON"),
        (["call", "x", "--payload", "[" * 5000 + "]" * 5000], 1, "nested"),
        (["call", "x", "--payload", "@absent.json"], 1, "absent.json: No such file"),
        (["call", "x", "--context", "mode"], 1, "KEY=TEXT"),
        (["call", "x", "--context", "a=1", "--context", "a=2"], 1, "twice"),
        (["call", "x", "--context", "a:=yes"], 1, "not valid JSON"),
        (["call", "x", "--timeout", "soon"], 1, "--timeout takes a duration"),
        (["call", "x", "--timeout", "0"], 1, "--timeout takes a duration"),
        (["call", "x", "--timeout", "99d"], 1, "at most 30d"),
        (["preview", "x", "--as", ""], 1, "--as ID"),
        (["audit", "list", "--since", "yesterday"], 1, "--since takes an age"),
        (["get", "things"], 1, "choose from agents"),
        (["get", "tasks", "--state", "done"], 1, "succeeded"),
        (["get", "agents", "--skill", "x"], 1, "tasks only"),
        (["apply", "-f", "absent.yaml"], 1, "absent.yaml"),
        (["apply", "-f", ""], 1, "-f needs"),
        (["revoke"], 1, "SUBJECT or --id"),
        (["demo", "--etcd-program", "absent"], 1, "is not a program"),
        (["get", "agents"], 1, "no mesh is running here; start one with `reach dev`"),
    ],
)
def test_bad_input_gets_one_line_that_names_the_cause(reach, arguments, status, cause):
    result = reach(*arguments, status=status)
    assert result.out == ""
    assert result.err.count("\n") == 1
    assert cause in result.err


def test_a_malformed_payload_file_is_reported_with_its_line(reach, tmp_path):
    path = tmp_path / "payload.json"
    path.write_text('{\r\n"周报周报周报周报": 1,\r\n"b": x,\r\n"c": 3\r\n}', "utf-8-sig")
    assert f"{path}:3: " in reach("call", "x", "--payload", f"@{path}", status=1).err


def test_an_address_where_nothing_listens_is_named_without_grpc_noise(reach, monkeypatch):
    address = f"127.0.0.1:{free_block(1)}"
    monkeypatch.setenv("REACH_ADDRESS", address)
    monkeypatch.setenv("REACH_TOKEN", "token")
    assert reach("call", "x", status=1).err == (
        f"error: UNAVAILABLE: no mesh answers at {address} (Connection refused); is it running?\n"
    )


def test_context_is_text_unless_marked_as_json():
    pairs = ["id=007", "url=a=b", "level:=3", "empty="]
    expected = {"id": "007", "url": "a=b", "level": 3, "empty": ""}
    assert json.loads(options.context_json(pairs)) == expected


def test_durations_and_times_are_read_in_their_units():
    read = [options.duration_ms(text, "") for text in ("90", "1.5s", "250ms", "2m", "1h", "1d")]
    assert read == [90_000, 1500, 250, 120_000, 3_600_000, 86_400_000]
    noon = datetime(2027, 1, 31, 12, tzinfo=UTC).timestamp() * 1000
    assert options.moment_ms("2027-01-31T20:00+08:00", "") == noon


@given(st.text(st.characters(codec="utf-8") | st.sampled_from("\x1b\x9b\r\n\u202e\\")))
def test_printed_text_has_no_controls_and_printed_json_keeps_its_value(text):
    for printed in (printable(text), json_text(text)):
        assert not set(printed) & set("\x1b\x9b\x07\x08\r\n\u202e")
    assert json.loads(json_text({"text": text}, indent=2)) == {"text": text}


def test_columns_line_up_beside_wide_characters(capsys):
    print_table(("A", "B"), [("周报", "x"), ("", "y")])
    assert capsys.readouterr().out == "A     B\n周报  x\n-     y\n"


def test_keygen_again_renews_the_tokens_and_keeps_the_keys(reach, tmp_path):
    reach("keygen", tmp_path / "keys")
    before = {path: path.read_bytes() for path in (tmp_path / "keys").iterdir()}
    listed = reach("keygen", tmp_path / "keys", "--json").json
    assert {entry["file"] for entry in listed} == set(map(str, before))
    for path, content in before.items():
        assert (path.read_bytes() == content) == (path.suffix == ".key")
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
