"""Lets a write be larger than one etcd transaction.

Its large values are first stored as the chunks of a blob, which mean nothing by themselves. One
small transaction then points the real keys into the blob, and so commits all of it or none.
"""

from collections.abc import Iterator
from functools import cache

from agentreach.wire.limits import KIB, MIB
from reach_registry import keys
from reach_registry.store import Changes, Write

CHUNK_BYTES = 1 * MIB
INLINE_BYTES = 4 * KIB
# A blob that no commit has used for this long was left by a writer that failed.
ABANDONED_AFTER_MS = 10 * 60 * 1000
# No protobuf message starts with this byte.
_POINTER = b"\0"


def used_key(blob: str) -> str:
    """Put by the commit and guarded by the sweep, so that they cannot both succeed."""
    return f"{keys.BLOBS}{blob}/used"


def split(write: Write, blob: str) -> tuple[dict[str, bytes], Write]:
    """Returns the chunks to store first, and the write that commits them."""
    if write.size <= CHUNK_BYTES:
        return {}, write
    content = bytearray()
    values = {**write.values, used_key(blob): b""}
    for key, value in write.values.items():
        if value is not None and len(value) > INLINE_BYTES:
            values[key] = _POINTER + f"{blob} {len(content)} {len(value)}".encode()
            content += value
    chunks = {
        f"{keys.BLOBS}{blob}/{number:04}": bytes(content[start : start + CHUNK_BYTES])
        for number, start in enumerate(range(0, len(content), CHUNK_BYTES))
    }
    return chunks, Write(values, write.leases)


class Blobs:
    """The reader's side. A blob's name starts with the time at which it was made."""

    def __init__(self) -> None:
        self._parts: dict[str, dict[str, bytes]] = {}
        self._pointers: dict[str, str] = {}

    def resolve(self, changes: Changes) -> Changes:
        """Takes in the changes to blobs, and returns the others with their real values."""
        others: Changes = {}
        for key, item in changes.items():
            if not key.startswith(keys.BLOBS):
                others[key] = item
                continue
            blob = key.split("/")[1]
            if item is not None:
                self._parts.setdefault(blob, {})[key] = item.value
                continue
            del self._parts[blob][key]
            if not self._parts[blob]:
                del self._parts[blob]

        @cache
        def content(blob: str) -> bytes:
            return b"".join(chunk for _, chunk in sorted(self._parts[blob].items()))

        for key, item in others.items():
            self._pointers.pop(key, None)
            if item is not None and item.value.startswith(_POINTER):
                blob, start, length = item.value[1:].decode().split()
                self._pointers[key] = blob
                value = content(blob)[int(start) : int(start) + int(length)]
                others[key] = item._replace(value=value)
        return others

    def garbage(self, now_ms: int) -> Iterator[tuple[str, list[str]]]:
        """The key to guard and the keys to delete, for each blob that nothing needs."""
        for blob in self._parts.keys() - self._pointers.values():
            made_at_ms = int(blob.partition("-")[0])
            if used_key(blob) in self._parts[blob] or now_ms - made_at_ms > ABANDONED_AFTER_MS:
                yield used_key(blob), list(self._parts[blob])
