"""Cuts text of any length into chunks that a task may emit."""

from collections.abc import Iterator

from agentreach.wire.limits import MAX_CHUNK_BYTES

MAX_CHUNK_CHARS = MAX_CHUNK_BYTES // 4  # a character takes up to four bytes


def chunks_of(text: str) -> Iterator[str]:
    for start in range(0, len(text), MAX_CHUNK_CHARS):
        yield text[start : start + MAX_CHUNK_CHARS]
