"""The options that several commands share, and how their text is read."""

import json
import math
import re
import sys
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from agentreach.wire import jsontext
from agentreach.wire.errors import ReachError
from agentreach.wire.ids import now_ms
from agentreach.wire.limits import MAX_PAYLOAD_BYTES, MAX_TIMEOUT_MS

MAX_LIFETIME_MS = 3650 * 24 * 3600 * 1000
_UNITS_MS = {"ms": 1, "s": 1000, "m": 60_000, "h": 3_600_000, "d": 86_400_000}
_DURATION = re.compile(r"(\d{1,12}(?:\.\d+)?) ?(ms|s|m|h|d)?")

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
ActingAs = Annotated[
    str | None, typer.Option("--as", metavar="ID", help="Act as this agent. Needs admin.")
]
Skill = Annotated[str, typer.Argument(metavar="SKILL", help="The skill's name.")]
TaskId = Annotated[str, typer.Argument(metavar="ID", help="The task's id.")]
Payload = Annotated[
    str | None, typer.Option(metavar="JSON", help="The input: JSON, @FILE, or - for stdin.")
]
Context = Annotated[
    list[str] | None,
    typer.Option(metavar="K=V", help="Text for conditions to read; K:=JSON for other values."),
]
Version = Annotated[str, typer.Option(metavar="RANGE", help="A version range, such as ^1.2.")]
Timeout = Annotated[
    str | None, typer.Option(metavar="DURATION", help="Bounds the task. Default: 15m.")
]
Reason = Annotated[str, typer.Option(metavar="TEXT", help="Why, for the audit record.")]
Ttl = Annotated[str, typer.Option(metavar="DURATION", help="How long a token lasts.")]


def invalid(message: str) -> ReachError:
    return ReachError("INVALID_ARGUMENT", message)


def read_text(path: str) -> str:
    """A file, or stdin for `-`."""
    name = "stdin" if path == "-" else path
    if path == "-" and sys.stdin is None:
        raise invalid("stdin is closed")
    with sys.stdin.buffer if path == "-" else Path(path).expanduser().open("rb") as file:
        content = file.read(MAX_PAYLOAD_BYTES + 1)
    if len(content) > MAX_PAYLOAD_BYTES:
        raise ReachError("TOO_LARGE", f"{name} is over the limit of {MAX_PAYLOAD_BYTES:,} bytes")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise invalid(f"{name} is not UTF-8 text") from None


def payload_json(option: str | None) -> str:
    if option is None:
        return ""
    if option != "-" and not option.startswith("@"):
        jsontext.check(option, "payload")
        return option.strip()
    path = option.removeprefix("@")
    text, where = read_text(path), "stdin" if path == "-" else path
    try:
        json.loads(text)  # Unlike the mesh's parser, this one counts lines.
    except json.JSONDecodeError as error:
        problem = f"{error.msg}, column {error.colno}"
        raise invalid(f"{where}:{error.lineno}: the payload is not valid JSON: {problem}") from None
    except ValueError, RecursionError:
        pass  # Past a limit, which the check below names.
    jsontext.check(text, f"payload in {where}")
    return text.strip()


def context_json(pairs: Sequence[str] | None) -> str:
    context: dict[str, object] = {}
    for pair in pairs or ():
        left, equals, value = pair.partition("=")
        key = left.removesuffix(":")
        if not (key and equals):
            raise invalid(f"--context takes KEY=TEXT or KEY:=JSON, not {pair!r}")
        if key in context:
            raise invalid(f"--context gives {key!r} twice")
        if key != left:
            jsontext.check(value, f"context value {key!r}")
        context[key] = value if key == left else msgspec.Raw(value)
    return msgspec.json.encode(context).decode() if context else ""


def duration_ms(text: str, option: str, most_ms: int = MAX_TIMEOUT_MS) -> int:
    """A bare number is seconds."""
    found = _DURATION.fullmatch(text.strip())
    milliseconds = round(float(found[1]) * _UNITS_MS[found[2] or "s"]) if found else 0
    if not milliseconds:
        raise invalid(f"{option} takes a duration such as 30s, 5m, 2h or 7d, not {text!r}")
    if milliseconds > most_ms:
        raise invalid(f"{option} can be at most {most_ms // _UNITS_MS['d']}d")
    return milliseconds


def lifetime_s(ttl: str) -> int:
    return math.ceil(duration_ms(ttl, "--ttl", MAX_LIFETIME_MS) / 1000)


def moment_ms(text: str | None, option: str) -> int:
    """A duration ago, or an ISO 8601 time, which is local unless it names a zone."""
    if text is None:
        return 0
    # A bare number could as well be a date, such as 20270102.
    if (found := _DURATION.fullmatch(text)) and found[2]:
        return now_ms() - duration_ms(text, option, now_ms() - 1)
    try:
        return max(1, round(datetime.fromisoformat(text).timestamp() * 1000))
    except ValueError, OverflowError:
        message = f"{option} takes an age such as 15m or a time such as 2027-01-31T09:00"
        raise invalid(f"{message}, not {text!r}") from None
