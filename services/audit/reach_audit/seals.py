"""Proof that a stretch of the chain was written by the audit service.

Anyone who can write to the database can compute hashes. So each batch also gets a seal, made with
the audit key, that ties its last record to the one before its first. Anchoring and pruning follow
the seals and believe nothing else that the database says.
"""

import hmac
from typing import NamedTuple

from reach_model.audit_chain import BrokenChain, Link, pack
from reach_server.tokens import SigningKey


class StoredBatch(NamedTuple):
    sequence: int
    hash: str
    batch_id: str
    stored_at_ms: int
    seal: str

    @property
    def link(self) -> Link:
        return Link(self.sequence, self.hash)


class Seals:
    def __init__(self, key: SigningKey) -> None:
        self._secret = hmac.digest(key.private.private_bytes_raw(), b"audit seals", "sha256")

    def batch(self, before: Link, last: Link, batch_id: str, stored_at_ms: int) -> StoredBatch:
        seal = self._seal("batch", before, last, batch_id, stored_at_ms)
        return StoredBatch(*last, batch_id, stored_at_ms, seal)

    def pruned(self, last: Link) -> str:
        """Replaces the seal of the last batch that was pruned, whose row stays as a marker."""
        return self._seal("pruned", last)

    def follow(self, before: Link, batch: StoredBatch) -> Link:
        if batch != self.batch(before, batch.link, batch.batch_id, batch.stored_at_ms):
            raise forged(before, batch.sequence)
        return batch.link

    def _seal(self, *values: object) -> str:
        return hmac.digest(self._secret, pack(values), "sha256").hex()


def forged(before: Link, last_sequence: int) -> BrokenChain:
    first = before.sequence + 1
    which = f"records {first} to {last_sequence}" if last_sequence > first else f"record {first}"
    return BrokenChain(first, f"{which}: rewritten, or not written by the audit service")
