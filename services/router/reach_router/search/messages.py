"""What the router and its search process say to each other, over a pair of pipes."""

import struct

import msgspec

LENGTH = struct.Struct("<I")


class Setup(msgspec.Struct, tag=True):
    """Comes first. Without a `model`, `why_lexical` tells callers the reason."""

    model: str
    why_lexical: str
    url: str
    api_key: str
    cache_dir: str
    log_level: str


class Update(msgspec.Struct, tag=True):
    # A serialized Skill for each slot, or None to empty it.
    skills: dict[int, bytes | None]


class Query(msgspec.Struct, tag=True):
    number: int
    text: str
    top_k: int
    # The slots that the caller may see, as an array of C ints.
    slots: bytes


class Answer(msgspec.Struct):
    number: int
    # Names and scores, best first.
    matches: list[tuple[str, float]]
    by_meaning: bool
    notice: str
    indexing: bool


def frame(message: Setup | Update | Query | Answer) -> bytes:
    body = msgspec.msgpack.encode(message)
    return LENGTH.pack(len(body)) + body
