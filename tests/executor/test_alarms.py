import asyncio

from agentreach.wire.ids import now_ms
from reach_executor.alarms import DEFER_MS, Alarms
from reach_executor.live import Live


async def test_each_alarm_rings_once_at_its_earliest_time_unless_it_was_cleared():
    rung, all_rung = [], asyncio.Event()
    soon, late, moved_up, not_put_off, cleared, cleared_soon = (Live(None) for _ in range(6))

    def wake(live):
        rung.append((live, now_ms()))
        if len(rung) == len(due):
            all_rung.set()

    alarms, start = Alarms(wake), now_ms()
    due = {
        soon: start + 5,
        moved_up: start + 20,
        not_put_off: start + 40,
        late: start + 2 * DEFER_MS,
    }
    alarms.set(moved_up, start + DEFER_MS + 100)
    alarms.set(cleared, start + DEFER_MS + 100)
    alarms.set(cleared_soon, start + 10)
    for live, at_ms in due.items():
        alarms.set(live, at_ms)
    alarms.set(not_put_off, start + DEFER_MS + 100)
    alarms.clear(cleared)
    alarms.clear(cleared_soon)
    await asyncio.wait_for(all_rung.wait(), 30)
    assert sorted(id(live) for live, _ in rung) == sorted(map(id, due))
    assert all(at_ms >= due[live] - 2 for live, at_ms in rung)
