"""The little of etcd that the registry needs, which the embedded stand-in offers too.

A store that cannot be reached raises STORE_UNAVAILABLE. From `commit` that means that the outcome
is unknown.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, NoReturn, Protocol

from agentreach.wire.errors import ReachError

MAX_OPERATIONS = 128  # etcd's default, for guards and for changes
MAX_WRITE_BYTES = 1536 * 1024  # etcd's default


class Item(NamedTuple):
    value: bytes
    # When it was last written.
    revision: int
    lease: int = 0


class Lease(NamedTuple):
    id: int
    ttl_s: int


# What one revision did to each key; None is a deletion.
Changes = dict[str, Item | None]
OnChanges = Callable[[int, Changes], None]


@dataclass
class Write:
    """Values by key; None deletes. A key in `leases` goes when that lease does."""

    values: dict[str, bytes | None] = field(default_factory=dict)
    leases: dict[str, int] = field(default_factory=dict)

    @property
    def size(self) -> int:
        return sum(len(key) + len(value or b"") for key, value in self.values.items())


class Store(Protocol):
    async def run(self) -> NoReturn:
        """Must be running for the other methods to work."""

    async def ping(self) -> None:
        """Returns only if the store could take a write now."""

    async def snapshot(self) -> tuple[int, dict[str, Item]]:
        """Everything, as of one revision."""

    async def watch(self, after: int, on_changes: OnChanges) -> NoReturn:
        """Reports each later revision in order. When it raises, take a new snapshot."""

    async def commit(self, guards: Mapping[str, int], write: Write) -> int | None:
        """Writes if each guarded key is at its revision (0: absent); otherwise returns None.

        Returns the store's revision. Raises LEASE_LOST if a lease in the write is gone.
        """

    async def grant(self, ttl_s: int) -> Lease:
        """The lease may be longer than was asked for."""

    async def renew(self, lease: int) -> bool:
        """False once the lease is gone; it cannot be revived."""


def unavailable(why: str) -> ReachError:
    message = f"the registry's store is unavailable: {why}"
    return ReachError("STORE_UNAVAILABLE", message, retryable=True)


def lease_lost() -> ReachError:
    return ReachError("LEASE_LOST", "the lease has expired; register again")
