"""Ids and the clock that they sort by."""

import os
import time


def now_ms() -> int:
    return time.time_ns() // 1_000_000


def new_id() -> str:
    """32 hex digits that sort by time, so that an index of them only grows at its end."""
    return f"{time.time_ns() // 1000:014x}{os.urandom(9).hex()}"
