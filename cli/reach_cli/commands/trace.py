"""`reach trace`."""

import math
from typing import Annotated

import typer

from agentreach.v1 import trace_pb2
from reach_cli import options
from reach_cli.connection import connect
from reach_cli.output import brief, elapsed, local_time, print_json, print_table, status
from reach_cli.terminal import Part, Styled, note, say
from reach_model.plain import plain

BAR_CELLS = 30
MAX_INDENT = 12


async def trace(
    wanted: Annotated[str, typer.Argument(metavar="ID", help="A task's or a trace's id.")],
    as_json: options.AsJson = False,
) -> None:
    """It shows the tasks that you may see, finished or not."""
    request = trace_pb2.GetTraceRequest(id=wanted.strip().lower())
    async with connect() as mesh:
        found = await mesh.ask(mesh.executor.GetTrace, request)
    if as_json:
        print_json(plain(found))
        return
    first_us = min(span.started_at_us for span in found.spans)
    whole_us = max(1, *((span.ended_at_us or found.read_at_us) - first_us for span in found.spans))
    say("trace", found.trace_id, Styled(local_time(first_us // 1000), "dim"))
    rows: list[list[Part]] = []
    for span in found.spans:
        start_us = span.started_at_us - first_us
        end_us = max(start_us, (span.ended_at_us or found.read_at_us) - first_us)
        bar = _bar(start_us / whole_us, end_us / whole_us, finished=bool(span.ended_at_us))
        colour = "red" if span.error_reason else "cyan" if span.kind == "task" else "dim"
        name = "  " * min(span.depth, MAX_INDENT) + brief(_name(span), 48)
        rows.append([name, Styled(bar, colour), _took(end_us - start_us), _outcome(span)])
    print_table(("SPAN", "WHEN", "TOOK", "OUTCOME"), rows)
    if found.truncated:
        note("The trace has more tasks than these, which are its oldest.")


def _name(span: trace_pb2.Span) -> str:
    if span.kind == "task":
        return f"{span.skill} for {span.caller}"
    if span.kind == "attempt":
        return f"attempt {span.attempt} on {span.agent_id}"
    return "wait for a person" if span.kind == "wait" else span.kind


def _bar(start: float, end: float, *, finished: bool) -> str:
    first = min(int(start * BAR_CELLS), BAR_CELLS - 1)
    cells = max(1, math.ceil(end * BAR_CELLS) - first)
    return (" " * first + "=" * (cells - 1) + ("=" if finished else ">")).ljust(BAR_CELLS)


def _took(microseconds: int) -> str:
    return f"{microseconds / 1000:.2f} ms" if microseconds < 10_000 else elapsed(microseconds / 1e3)


def _outcome(span: trace_pb2.Span) -> Styled:
    unknown = "(outcome unknown)" if span.outcome_unknown else ""
    task_id = span.task_id if span.kind == "task" else ""
    words = filter(None, (span.outcome, span.error_reason, unknown, task_id))
    return Styled(" ".join(words) or " ", status(span.outcome).style)
