"""Semantic versions and the npm-style ranges that pin them."""

import re
from functools import lru_cache

from semantic_version import NpmSpec, Version

UNVERSIONED = "0.0.0"
MAX_VERSION_CHARS = 128

_SHORT = re.compile(r"[0-9]+(\.[0-9]+)?")
_LEADING_V = re.compile(r"(?<![\w.+-])[vV](?=[0-9])")
_SPACE_AFTER_OPERATOR = re.compile(r"(?<=[<>=^~])\s+")


@lru_cache(maxsize=4096)
def parse_version(text: str) -> Version:
    """Also takes `2`, `1.4` and `v1.4.0`. Raises ValueError."""
    bare = _LEADING_V.sub("", _bounded(text))
    try:
        return Version.coerce(bare) if _SHORT.fullmatch(bare) else Version(bare)
    except ValueError:
        raise ValueError(f"{text!r} is not a version such as 1.4.0") from None


@lru_cache(maxsize=4096)
def parse_range(text: str) -> NpmSpec:
    """Raises ValueError."""
    bare = _SPACE_AFTER_OPERATOR.sub("", _LEADING_V.sub("", _bounded(text)))
    try:
        return NpmSpec(" ".join(bare.replace(",", " ").split()))
    except ValueError, AttributeError:  # The library raises the second for a bad `A - B`.
        raise ValueError(f"{text!r} is not a version range such as ^1.4 or >=1.2 <2") from None


@lru_cache(maxsize=4096)
def in_range(version: str, wanted: str) -> bool:
    """An empty range holds every version."""
    return not wanted or bool(parse_range(wanted).match(parse_version(version)))


def _bounded(text: str) -> str:
    if len(text) > MAX_VERSION_CHARS:
        raise ValueError(f"a version or range has at most {MAX_VERSION_CHARS} characters")
    return text.strip()
