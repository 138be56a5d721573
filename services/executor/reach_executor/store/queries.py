"""Reads of the task store."""

from collections import Counter
from collections.abc import Collection, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import sqlalchemy as sa

from agentreach.wire.limits import BATCH_BYTES, MAX_HISTORY_BYTES, MAX_HISTORY_TURNS
from reach_executor.core.task import (
    SUCCEEDED,
    WAITING_APPROVAL,
    AnyEvent,
    StateChanged,
    Task,
    Turn,
    WorkerId,
)
from reach_executor.store.schema import (
    ENDED,
    NOT_SUCCEEDED,
    conversation_key,
    decode_events,
    decode_task,
    executors,
    restore_inputs,
    slots,
    task_log,
    tasks,
)
from reach_model.identity import Caller
from reach_server.sql import matching

PAGES_PER_READ = 256
RECENT_TASKS = 5_000  # usually hold a page of an owner's
SMALL_BYTES = 4096  # a payload or output that is read along with those of other tasks


class Stored(NamedTuple):
    """A task without its payload and output."""

    task: Task
    owner_address: str | None


_WANTED: sa.BindParameter[Any] = sa.bindparam("wanted", expanding=True)
# The newest first, without tempting the planner to walk all tasks in that order.
_BY_SORTING = tasks.c.id.concat("").desc()
_LOG_ROW = sa.select().where(task_log.c.task_id == tasks.c.id).limit(1)
_FIRST_ROW = _LOG_ROW.order_by(task_log.c.last_sequence)
_LAST_ROW = _LOG_ROW.order_by(task_log.c.last_sequence.desc())
_SMALL_INPUTS, _SMALL_LAST_PAGE = (
    row.add_columns(sa.case((sa.func.length(column) <= SMALL_BYTES, column))).scalar_subquery()
    for row, column in ((_FIRST_ROW, task_log.c.inputs), (_LAST_ROW, task_log.c.events))
)
_BY_IDS = (
    sa.select(tasks.c.id, tasks.c.snapshot, executors.c.address)
    .select_from(tasks.outerjoin(executors, executors.c.id == tasks.c.owner))
    .where(tasks.c.id.in_(_WANTED))
)
_BY_KEYS = sa.select(tasks.c.call_key, tasks.c.snapshot, _SMALL_INPUTS).where(
    tasks.c.call_key.in_(_WANTED)
)
_ENDS = sa.select(tasks.c.id, _SMALL_LAST_PAGE).where(tasks.c.id.in_(_WANTED))


def by_ids(connection: sa.Connection, ids: Collection[str]) -> dict[str, Stored]:
    # Ids come from callers, and PostgreSQL fails on some text.
    rows = connection.execute(_BY_IDS, {"wanted": [each for each in ids if each.isalnum()]})
    return {task_id: Stored(decode_task(snapshot), address) for task_id, snapshot, address in rows}


def by_id(connection: sa.Connection, task_id: str) -> Stored | None:
    return by_ids(connection, [task_id]).get(task_id)


def by_keys(connection: sa.Connection, keys: Collection[bytes]) -> dict[bytes, Task]:
    """With their payloads, where those are small."""
    found = {}
    for key, snapshot, inputs in connection.execute(_BY_KEYS, {"wanted": list(keys)}):
        task = decode_task(snapshot)
        found[key] = restore_inputs(task, inputs) if inputs else task
    return found


def small_last_pages(connection: sa.Connection, ids: Collection[str]) -> dict[str, bytes | None]:
    return {row[0]: row[1] for row in connection.execute(_ENDS, {"wanted": list(ids)})}


def take_output(task: Task, last_page: bytes) -> Task:
    end = decode_events(last_page)[-1]
    assert isinstance(end, StateChanged)
    task.output_json, task.ending = end.output_json, end.ending
    return task


def with_payload(connection: sa.Connection, task: Task) -> Task:
    first = sa.select(task_log.c.inputs).where(task_log.c.task_id == task.id)
    inputs = connection.scalar(first.order_by(task_log.c.last_sequence).limit(1))
    return restore_inputs(task, inputs) if inputs else task  # It may just have been pruned.


def with_output(connection: sa.Connection, task: Task) -> Task:
    last = sa.select(task_log.c.events).where(
        task_log.c.task_id == task.id, task_log.c.last_sequence == task.sequence
    )
    page = connection.scalar(last) if task.ended_at_us else None
    return take_output(task, page) if page else task


def unfinished(connection: sa.Connection, ids: Collection[str]) -> list[Task]:
    """With their payloads."""
    joined = tasks.join(task_log, task_log.c.task_id == tasks.c.id)
    query = sa.select(tasks.c.snapshot, task_log.c.inputs).select_from(joined)
    rows = connection.execute(query.where(tasks.c.id.in_(ids), task_log.c.inputs.is_not(None)))
    return [restore_inputs(decode_task(row.snapshot), row.inputs) for row in rows]


def conversation(connection: sa.Connection, task: Task) -> tuple[tuple[Turn, ...], WorkerId | None]:
    """The turns before this one, and who took the last."""
    query = sa.select(tasks.c.snapshot).where(
        tasks.c.conversation == conversation_key(task),
        tasks.c.state == SUCCEEDED,
    )
    turns: list[Turn] = []
    size, preferred = 0, None
    for row in connection.scalars(query.order_by(tasks.c.id.desc()).limit(MAX_HISTORY_TURNS)).all():
        earlier = with_output(connection, with_payload(connection, decode_task(row)))
        preferred = preferred or (earlier.attempt.worker if earlier.attempt else None)
        size += len(earlier.payload_json.encode()) + len(earlier.output_json.encode())
        if size > MAX_HISTORY_BYTES:
            break
        turns.append(Turn(earlier.id, earlier.payload_json, earlier.output_json))
    return tuple(reversed(turns)), preferred


def events_after(connection: sa.Connection, task_id: str, sequence: int) -> list[AnyEvent]:
    """About one batch of them, and at least one if there is one."""
    position = task_log.c.last_sequence
    later = (task_log.c.task_id == task_id, position > sequence)
    sizes = sa.select(position, sa.func.length(task_log.c.events)).where(*later).order_by(position)
    pages = connection.execute(sizes.limit(PAGES_PER_READ)).all()
    if not pages:
        return []
    fitting = sum(total <= BATCH_BYTES for total in accumulate(size for _, size in pages))
    last = pages[max(fitting - 1, 0)][0]
    query = sa.select(task_log.c.events).where(*later, position <= last).order_by(position)
    return [
        event
        for page in connection.scalars(query)
        for event in decode_events(page)
        if event.sequence > sequence
    ]


def newest(
    connection: sa.Connection,
    viewer: Caller,
    *,
    caller: str,
    skill: str,
    state: int,
    before_id: str,
    limit: int,
) -> list[Task]:
    filters: list[sa.ColumnElement[bool] | sa.TextClause] = []
    if caller:
        filters.append(tasks.c.caller == caller)
    if skill:
        filters.append(tasks.c.skill == skill)
    if before_id:
        filters.append(tasks.c.id < before_id)
    matches = sa.select(tasks.c.id).where(*filters).limit(limit)
    sees_all = viewer.has_role("admin", "auditor") or bool(skill and viewer.owns(skill))
    own, ids = tasks.c.caller == viewer.subject, set[str]()
    # These come first, so that a task that ends meanwhile is not missed.
    if state < SUCCEEDED:
        in_state = tasks.c.state == state if state else tasks.c.state < SUCCEEDED
        visible = sa.true() if sees_all else own | matching(tasks.c.skill, viewer.owned)
        still_open = matches.where(in_state, NOT_SUCCEEDED, visible).order_by(_BY_SORTING)
        ids.update(connection.scalars(still_open))
    if not 0 < state < SUCCEEDED:
        ended = matches.where(ENDED).order_by(tasks.c.id.desc())
        if state:
            ended = ended.where(tasks.c.state == state, *[NOT_SUCCEEDED] * (state != SUCCEEDED))
        ids.update(connection.scalars(ended if sees_all else ended.where(own)))
        if viewer.owned and not (sees_all or skill):
            indexed = bool(caller) or state > SUCCEEDED
            ids.update(_of_owned(connection, ended, viewer, before_id, limit, indexed=indexed))
    page = sa.select(tasks.c.snapshot).where(tasks.c.id.in_(sorted(ids)[-limit:]))
    return [decode_task(row) for row in connection.scalars(page.order_by(tasks.c.id.desc()))]


def _of_owned(
    connection: sa.Connection,
    found: sa.Select[Any],
    viewer: Caller,
    before_id: str,
    limit: int,
    *,
    indexed: bool,
) -> Sequence[str]:
    """Walks the filter's own index, else the latest tasks, else all tasks of the owned skills."""
    # The concatenation keeps the planner off the index by skill, which is not in order of id.
    in_order = found.where(matching(tasks.c.skill.concat(""), viewer.owned))
    if indexed:
        return connection.scalars(in_order).all()
    earlier = sa.select(tasks.c.id).order_by(tasks.c.id.desc()).offset(RECENT_TASKS).limit(1)
    oldest = connection.scalar(earlier.where(tasks.c.id < before_id) if before_id else earlier)
    ids = connection.scalars(in_order.where(tasks.c.id > (oldest or ""))).all()
    if len(ids) == limit or oldest is None:
        return ids
    by_skill = found.order_by(None).order_by(_BY_SORTING)
    return connection.scalars(by_skill.where(matching(tasks.c.skill, viewer.owned))).all()


def awaiting_approval(connection: sa.Connection) -> list[Task]:
    query = sa.select(tasks.c.snapshot).where(tasks.c.state == WAITING_APPROVAL, NOT_SUCCEEDED)
    return [decode_task(row) for row in connection.scalars(query.order_by(tasks.c.id))]


def count_slots(connection: sa.Connection, names: Sequence[str]) -> Counter[str]:
    if not names:
        return Counter()
    query = sa.select(slots.c.name, sa.func.count()).where(slots.c.name.in_(names))
    return Counter(dict(connection.execute(query.group_by(slots.c.name)).all()))
