"""Gives the spans of a trace, as far as the asker may see its tasks."""

import time
from functools import partial

import sqlalchemy as sa

from agentreach.v1.trace_pb2 import GetTraceResponse
from agentreach.wire.errors import ReachError
from reach_executor.core import spans
from reach_executor.store.traces import in_trace
from reach_model.identity import Caller
from reach_server.sql import Database

MAX_TRACE_TASKS = 1_000


async def get_trace(database: Database, wanted: str, viewer: Caller) -> GetTraceResponse:
    return await database.read(partial(_read, wanted=wanted, viewer=viewer))


def _read(connection: sa.Connection, wanted: str, viewer: Caller) -> GetTraceResponse:
    tasks = in_trace(connection, viewer, wanted, MAX_TRACE_TASKS + 1)
    if not tasks:
        message = f"there is no task or trace {wanted[:64]!r} that you may see"
        raise ReachError("NOT_FOUND", message)
    return GetTraceResponse(
        trace_id=tasks[0].request.trace_id,
        spans=spans.waterfall(tasks[:MAX_TRACE_TASKS]),
        truncated=len(tasks) > MAX_TRACE_TASKS,
        read_at_us=time.time_ns() // 1000,
    )
