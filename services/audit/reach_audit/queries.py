"""Finds a page of records, newest first, at a cost that does not grow with their number."""

import re
from itertools import chain
from typing import Any

import sqlalchemy as sa

from agentreach.v1.audit_pb2 import QueryRequest, QueryResponse
from agentreach.wire.errors import ReachError
from reach_audit.schema import indexable, read_body, records, series
from reach_audit.store import BEFORE_ALL, body, body_size, fitting_a_page
from reach_model.identity import Caller
from reach_server.sql import matching

DEFAULT_PAGE_SIZE = 100
MAX_PAGE_SIZE = 1000
# A filter that many series pass usually fills its page from this many of the newest records.
RECENT_RECORDS = 3000

Condition = sa.ColumnElement[bool]
Position = tuple[int, int]  # at_ms, sequence

_newest_first = (records.c.at_ms.desc(), records.c.sequence.desc())
_positions = sa.select(records.c.at_ms, records.c.sequence).order_by(*_newest_first)


def find(connection: sa.Connection, request: QueryRequest, caller: Caller) -> QueryResponse:
    size = min(request.page_size or DEFAULT_PAGE_SIZE, MAX_PAGE_SIZE)
    found = _locate(connection, request, caller, size + 1)
    wanted = [sequence for _, sequence in found[:size]]
    sizes = _column(connection, body_size, wanted)
    page = list(fitting_a_page((sequence, sizes.get(sequence, 0)) for sequence in wanted))
    bodies = _column(connection, body, page)
    stored = (read_body(sequence, bodies[sequence]) for sequence in page if sequence in bodies)
    return QueryResponse(
        # The record decides who sees it; the indexed columns only stand in for its names.
        records=[record for record in stored if caller.may_see_call(record.caller, record.skill)],
        next_page_token="{}:{}".format(*found[len(page) - 1]) if len(found) > len(page) else "",
    )


def _locate(
    connection: sa.Connection, request: QueryRequest, caller: Caller, count: int
) -> list[Position]:
    period, names = _period(request), _series_conditions(request, caller)
    ids = _equal(records, request, "task_id", "trace_id")
    if ids or not names:
        visible = [_in_series(records.c.series, names)] if names else []
        return _fetch(connection, _positions.where(*ids, *period, *visible).limit(count))
    found = _among_newest(connection, period, names, count)
    return found if len(found) == count else _merge_series(connection, period, names, count)


def _among_newest(
    connection: sa.Connection, period: list[Condition], names: list[Condition], count: int
) -> list[Position]:
    window = _positions.add_columns(records.c.series).where(*period).limit(RECENT_RECORDS)
    at_ms, sequence, series_id = window.subquery().c
    matches = sa.select(at_ms, sequence).where(_in_series(series_id, names))
    return _fetch(connection, matches.order_by(at_ms.desc(), sequence.desc()).limit(count))


def _merge_series(
    connection: sa.Connection, period: list[Condition], names: list[Condition], count: int
) -> list[Position]:
    """Reads the series in the order of their newest records, until the rest are too old."""
    times = sa.select(records.c.at_ms).where(records.c.series == series.c.id, *period)
    newest = times.order_by(*_newest_first).limit(1).scalar_subquery().label("newest")
    candidates = sa.select(series.c.id, newest).where(*names).order_by(newest.desc().nulls_last())
    of_one = _positions.where(
        records.c.series == sa.bindparam("id"), records.c.at_ms >= sa.bindparam("oldest"), *period
    ).limit(count)
    found: list[Position] = []
    with connection.execute(candidates) as rows:
        leading = rows.fetchmany(count)
        if len(leading) == count and leading[-1].newest is not None:
            # Many series that went quiet together: one window costs less than a read of each.
            until_then = [records.c.at_ms <= leading[0].newest, *period]
            if len(page := _among_newest(connection, until_then, names, count)) == count:
                return page
        for series_id, newest_ms in chain(leading, rows):
            oldest = found[-1][0] if len(found) == count else BEFORE_ALL
            if newest_ms is None or newest_ms < oldest:
                break
            found += _fetch(connection, of_one, id=series_id, oldest=oldest)
            found = sorted(found, reverse=True)[:count]
    return found


def _period(request: QueryRequest) -> list[Condition]:
    conditions = [records.c.at_ms >= request.since_at_ms] if request.since_at_ms else []
    ends = [(request.until_at_ms, BEFORE_ALL)] if request.until_at_ms else []
    if request.page_token:
        token = re.fullmatch(r"(-?[0-9]{1,18}):([0-9]{1,18})", request.page_token)
        if token is None:
            raise ReachError("INVALID_ARGUMENT", "page_token is not one that Query returned")
        ends.append((int(token[1]), int(token[2])))
    if ends:
        # One upper bound, because SQLite seeks by only one of several.
        end = sa.tuple_(*(sa.literal(part, sa.BigInteger) for part in min(ends)))
        conditions.append(sa.tuple_(records.c.at_ms, records.c.sequence) < end)
    return conditions


def _series_conditions(request: QueryRequest, caller: Caller) -> list[Condition]:
    conditions = _equal(series, request, "kind", "skill")
    if agent := indexable(request.agent_id):
        conditions.append((series.c.caller == agent) | (series.c.agent_id == agent))
    if not caller.has_role("admin", "auditor"):
        own_calls = series.c.caller == indexable(caller.subject)
        conditions.append(own_calls | matching(series.c.skill, caller.owned))
    return conditions


def _equal(table: sa.Table, request: QueryRequest, *fields: str) -> list[Condition]:
    given = {field: getattr(request, field) for field in fields}
    return [table.c[field] == indexable(value) for field, value in given.items() if value]


def _in_series(column: sa.ColumnElement[bytes], names: list[Condition]) -> Condition:
    # Not a join or EXISTS, which a planner may turn round to read every record of a series.
    return sa.select(sa.and_(*names)).where(series.c.id == column).scalar_subquery()


def _fetch(
    connection: sa.Connection, query: sa.Select[Any, Any], **values: object
) -> list[Position]:
    return [(at_ms, sequence) for at_ms, sequence in connection.execute(query, values).all()]


def _column(
    connection: sa.Connection, column: sa.ColumnElement[Any], sequences: list[int]
) -> dict[int, Any]:
    query = sa.select(records.c.sequence, column).where(records.c.sequence.in_(sequences))
    return dict(connection.execute(query).all())
