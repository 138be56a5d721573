"""What keeps the registry's memory and store from growing without end."""

from contextlib import aclosing

from agentreach.v1.audit_pb2 import Record
from agentreach.v1.common_pb2 import Agent, Identity
from agentreach.v1.registry_pb2 import TOPIC_AGENTS, Entry, Removal, Revocation
from reach_model.decision import RESTART_MS
from reach_registry import feed, grants, keys, outbox
from reach_registry.catalog import MAX_DEPARTED, Catalog
from reach_registry.outages import Outages
from reach_registry.presence import remember_skills
from reach_registry.store import Item, Write
from reach_registry.sweeper import outdated
from tests.support.client import refused

DAY_MS = grants.DAY_MS


def catalog_of(messages):
    catalog = Catalog(feed.Feed())
    catalog.apply(1, {key: Item(value.SerializeToString(), 1) for key, value in messages.items()})
    return catalog


async def test_a_watcher_that_falls_far_behind_gets_a_snapshot_instead(monkeypatch):
    monkeypatch.setattr(feed, "MAX_BACKLOG", 10)
    source = feed.Feed()
    async with aclosing(source.watch([TOPIC_AGENTS])) as messages:
        assert (await anext(messages)).snapshot
        for n in range(20):
            source.publish(TOPIC_AGENTS, Entry(key=str(n)))
            source.publish(TOPIC_AGENTS, Removal(key=str(n - 1)))
        message = await anext(messages)
    assert (message.snapshot, message.entries, message.removals) == (True, [Entry(key="19")], [])


def test_entries_are_swept_only_once_nothing_needs_them():
    catalog = catalog_of(
        {
            "departed/a": Agent(skills=[{"name": "x"}]),
            "revoked/day": Revocation(token_id=grants.token_id("id", DAY_MS)),
            "revoked/unknown": Revocation(token_id="id"),
            "revoked/subject": Revocation(subject="ann"),
            "from-a-later-release/a": Agent(),
        }
    )
    assert not set(outdated(catalog, DAY_MS))
    assert set(outdated(catalog, 7 * DAY_MS)) == {"revoked/day"}
    assert set(outdated(catalog, 3650 * DAY_MS)) == {"revoked/day", "departed/a"}
    assert len(set(outdated(catalog, 3700 * DAY_MS))) == 4


def test_agents_that_take_a_new_id_at_every_start_leave_few_departures_behind():
    write = Write()
    remember_skills(write, Agent(agent_id="rare", skills=[{"name": "y"}]))
    for n in range(30):
        remember_skills(write, Agent(agent_id=str(n), skills=[{"name": "x"}]))
    departures = {key: Agent.FromString(value) for key, value in write.values.items()}
    for moment, departure in enumerate(departures.values()):
        departure.registered_at_ms = moment
    catalog = catalog_of(departures)
    assert not set(outdated(catalog, RESTART_MS))
    swept = {departures[key].agent_id for key in outdated(catalog, 2 * RESTART_MS)}
    assert swept == {str(n) for n in range(30 - MAX_DEPARTED)}


def test_a_name_stays_taken_long_after_its_tokens_expire():
    catalog = catalog_of({keys.SUBJECTS + "ann": Identity(expires_at_ms=DAY_MS)})
    assert not set(outdated(catalog, 400 * DAY_MS))
    assert set(outdated(catalog, 402 * DAY_MS)) == {keys.SUBJECTS + "ann"}


def test_a_full_outbox_refuses_new_changes_but_not_removals(monkeypatch):
    monkeypatch.setattr(outbox, "MAX_BATCHES", 1)
    full, write = outbox.Outbox(None, catalog_of({keys.OUTBOX + "a": Record()})), Write()
    with refused("OVERLOADED", "audit"):
        full.record_or_refuse(write, Record())
    full.record(write, Record())
    assert len(write.values) == 1


def test_an_outage_excuses_silence_for_one_lease_if_it_could_have_cost_a_heartbeat():
    outages = Outages()

    def in_contact(start, end):
        for half_seconds in range(2 * start, 2 * end + 1):
            outages.note_contact(half_seconds / 2)

    in_contact(0, 44)
    assert outages.excuse(45, now=44)
    in_contact(44, 100)
    assert not outages.excuse(45, now=100)
    assert outages.excuse(3, now=105)
    in_contact(105, 107)
    assert outages.excuse(3, now=107)
    assert not outages.excuse(45, now=107)
    in_contact(107, 109)
    assert not outages.excuse(3, now=109)
