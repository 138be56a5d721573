"""Name patterns, in which `*` stands for any text and nothing else is special."""

from collections.abc import Iterable


def matches(pattern: str, name: str) -> bool:
    """`name` may itself be a pattern: then this says that `pattern` covers all that it does."""
    if "*" not in pattern:
        return pattern == name
    first, *middle, last = pattern.split("*")
    position, end = len(first), len(name) - len(last)
    if position > end or not name.startswith(first) or not name.endswith(last):
        return False
    for part in middle:
        found = name.find(part, position, end)
        if found < 0:
            return False
        position = found + len(part)
    return True


def matches_any(patterns: Iterable[str], name: str) -> bool:
    return any(matches(pattern, name) for pattern in patterns)
