"""Deletes what is no longer needed. Every replica may; the guards make that safe."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import NoReturn

from agentreach.v1.common_pb2 import Agent
from agentreach.wire.errors import ReachError
from agentreach.wire.ids import now_ms
from reach_model.decision import RESTART_MS
from reach_registry import keys
from reach_registry.catalog import MAX_DEPARTED, Catalog
from reach_registry.grants import needed_until_ms
from reach_registry.mirror import Mirror
from reach_registry.store import Write

SWEEP_INTERVAL_S = 30.0
KNOWN_OFFLINE_MS = 7 * 24 * 3600 * 1000
# A subject's tasks and records outlast its tokens, so its name is not free for an owner to take.
NAME_KEPT_MS = 400 * 24 * 3600 * 1000
# Another replica's clock may be behind ours.
CLOCK_SKEW_MS = 10 * 60 * 1000


async def keep_sweeping(mirror: Mirror, catalog: Catalog) -> NoReturn:
    while True:
        await asyncio.sleep(SWEEP_INTERVAL_S)
        with suppress(ReachError):
            await sweep(mirror, catalog, now_ms())


async def sweep(mirror: Mirror, catalog: Catalog, now: int) -> None:
    garbage = [*mirror.blobs.garbage(now), *((key, [key]) for key in outdated(catalog, now))]
    for guard, revision, doomed in [(key, mirror.revision_of(key), d) for key, d in garbage]:
        await mirror.store.commit({guard: revision}, Write(dict.fromkeys(doomed)))


def outdated(catalog: Catalog, now: int) -> Iterator[str]:
    # Some agents take a new id at every start, so of those that were alike only the last are kept.
    alike = Counter[str]()
    for key, departure in sorted(catalog.departed.items(), key=lambda it: -it[1].registered_at_ms):
        alike[offering := keys.offering_of(key)] += 1
        kept_ms = KNOWN_OFFLINE_MS if alike[offering] <= MAX_DEPARTED else RESTART_MS
        if now > departure.registered_at_ms + kept_ms:
            yield key
    now -= CLOCK_SKEW_MS
    for name, item in catalog.forgotten.items():
        if now > Agent.FromString(item.value).registered_at_ms + KNOWN_OFFLINE_MS:
            yield keys.FORGOTTEN + name
    yield from (key for key, entry in catalog.revocations.items() if now > needed_until_ms(entry))
    for key, held in catalog.subjects.items():
        if now > held.expires_at_ms + NAME_KEPT_MS:
            yield key
