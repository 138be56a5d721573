"""Finds ports for a mesh that was given none."""

import random
import socket

# Below the ports that the system gives to outgoing connections, so that one of those cannot take
# a service's port while it restarts.
_CANDIDATES = range(10_000, 32_000)
# A service takes a while to bind its ports, and until then they look free.
_given: set[int] = set()


def is_free(port: int) -> bool:
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError:
        return False
    return True


def first_in_use(first: int, count: int) -> int | None:
    return next((port for port in range(first, first + count) if not is_free(port)), None)


def free_block(count: int) -> int:
    """The first of `count` consecutive free ports."""
    while True:
        first = random.SystemRandom().choice(_CANDIDATES)
        block = range(first, first + count)
        if _given.isdisjoint(block) and first_in_use(first, count) is None:
            _given.update(block)
            return first
