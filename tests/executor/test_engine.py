"""What the engine hands to the journal."""

from types import SimpleNamespace
from unittest.mock import Mock

from msgspec.structs import replace

from reach_executor.core import admission, inputs
from reach_executor.core.fleet import Fleet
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
