"""What the engine hands to the journal."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from msgspec.structs import replace

from agentreach.wire.errors import ReachError
from reach_executor.core import admission, inputs
from reach_executor.core.fleet import Fleet
from reach_executor.core.task import Wait
from reach_executor.core.transitions import NEVER
from reach_executor.engine import Engine
from reach_executor.live import Live
from reach_model.plan import Provider
from tests.executor.test_core import grant, new_task


async def test_a_parents_slots_are_committed_with_the_change_that_moved_them():
    groups = []
    journal = SimpleNamespace(put=lambda writes, size=0: groups.append(writes))
    engine = Engine(journal, Fleet(), Mock(), Mock())
    engine.scheduler = Mock()
    offer, parent, below = grant(), Live(new_task()), new_task()
    limited = Provider("a", "a", "http://127.0.0.1", 1, 3_000)
    engine.add(parent)
    engine.apply(parent, inputs.Start(offer, limited, ""))
    request = replace(below.request, origin=admission.origin_below(parent.task))
    engine.add(child := Live(replace(below, id="cd" * 16, request=request)))
    groups.clear()
    engine.apply(child, inputs.Cancel(""))
    assert [[write.change.task.id for write in group] for group in groups] == [
        [child.task.id, parent.task.id]
    ]


@pytest.mark.parametrize("fate", ["stored", "key taken", "store away"])
@pytest.mark.parametrize("news", ["failure", "approval"])
async def test_a_notice_is_sent_only_about_a_task_that_was_stored(news, fate):
    queued = []
    journal = SimpleNamespace(put=lambda item, size=0: queued.append(item))
    engine = Engine(journal, Fleet(), Mock(), Mock())
    engine.scheduler, engine.attached, offer = Mock(), Mock(), grant()
    start = inputs.Start(offer, offer.providers[0], "")
    engine.scheduler.place = lambda notice: engine.apply(notice, start)
    task = replace(new_task(), fallback_action="notify_scheduler", deadline_ms=0)
    engine.add(live := Live(task))
    live.reply = Mock()
    engine.apply(live, inputs.Queued())
    wait = Wait(task.id, "s", "caller", "caller", "", "", NEVER, "")
    engine.apply(live, inputs.Tick() if news == "failure" else inputs.NeedsPerson(wait, ""))

    writes = [write for item in queued if not callable(item) for write in item]
    if fate == "store away":
        engine.store_failed(ReachError("STORE_UNAVAILABLE", "away"), [])
    commit = SimpleNamespace(duplicates={task.id} if fate == "key taken" else (), denied={})
    engine.committed(engine.still_wanted(writes), commit)
    assert engine.attached.dispatch.call_count == (fate == "stored")
