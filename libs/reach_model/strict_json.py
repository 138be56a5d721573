"""JSON that access is decided on, which must mean the same to every parser."""

import json
from collections import Counter
from typing import Any

from agentreach.wire.errors import ReachError


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key[:100]!r} appears twice in one object")
    return members


_decode = json.JSONDecoder(object_pairs_hook=_without_duplicates).decode


def loads_unambiguous(text: str, what: str) -> Any:
    """Refuses duplicate keys: a condition would see the last, and an agent perhaps the first."""
    try:
        return _decode(text)
    except ValueError as error:
        raise ReachError("INVALID_ARGUMENT", f"the {what} cannot be read: {error}") from None
