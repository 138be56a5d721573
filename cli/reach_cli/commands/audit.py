"""`reach audit list`."""

from typing import Annotated

import typer

from agentreach.v1 import audit_pb2
from reach_cli import options
from reach_cli.connection import connect
from reach_cli.output import brief, elapsed, local_time, print_json, print_table, status
from reach_cli.terminal import Part, note
from reach_model.plain import plain

KINDS = (
    "call",
    "refusal",
    "attempt",
    "late_result",
    "approval",
    "file",
    "registration",
    "document",
    "token",
    "drain",
)
Moment = Annotated[
    str | None, typer.Option(metavar="WHEN", help="An age such as 15m, or an ISO 8601 time.")
]


async def list_records(
    trace: Annotated[str, typer.Option(metavar="ID")] = "",
    task: Annotated[str, typer.Option(metavar="ID")] = "",
    agent: Annotated[str, typer.Option(metavar="ID", help="As the caller or the provider.")] = "",
    skill: Annotated[str, typer.Option(metavar="NAME")] = "",
    kind: Annotated[str, typer.Option(help=f"{', '.join(KINDS)}.")] = "",
    since: Moment = None,
    until: Moment = None,
    limit: Annotated[int, typer.Option(min=1, metavar="N", help="The newest N records.")] = 100,
    as_json: options.AsJson = False,
) -> None:
    """They are printed oldest first. --json adds inputs, outputs and hashes."""
    request = audit_pb2.QueryRequest(
        trace_id=trace,
        task_id=task,
        agent_id=agent,
        skill=skill,
        kind=kind,
        since_at_ms=options.moment_ms(since, "--since"),
        until_at_ms=options.moment_ms(until, "--until"),
    )
    async with connect() as mesh:
        newest = await mesh.collect(mesh.audit.Query, request, "records", limit + 1)
    records = newest[:limit][::-1]
    if as_json:
        print_json([plain(record) for record in records])
    elif records:
        headings = ("TIME", "KIND", "OUTCOME", "CALLER", "SKILL", "AGENT", "DETAIL")
        print_table(headings, map(_row, records))
    else:
        unknown_kind = kind and kind not in KINDS
        note("no records" + (f"; the usual kinds are {', '.join(KINDS)}" if unknown_kind else ""))
    if len(newest) > limit:
        note(f"these are the newest {limit}; raise --limit for more")


def _row(record: audit_pb2.Record) -> tuple[Part, ...]:
    details = (
        record.error_reason,
        elapsed(record.duration_ms) if record.duration_ms else "",
        record.rule,
        "" if record.error_reason else record.detail,
    )
    return (
        local_time(record.happened_at_ms),
        record.kind,
        status(record.outcome),
        record.caller,
        record.skill,
        record.agent_id,
        brief(", ".join(filter(None, details))),
    )
