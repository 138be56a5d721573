"""Streams what a handler that is a generator yields."""

from collections.abc import Callable, Generator
from contextlib import closing
from typing import Any


def emit_all(chunks: Generator[str, None, Any], emit: Callable[[str], object]) -> Any:
    """Returns what the generator returns."""
    with closing(chunks):
        try:
            while True:
                emit(next(chunks))
        except StopIteration as end:
            return end.value
