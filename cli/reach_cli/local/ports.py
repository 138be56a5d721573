"""Finds ports for a mesh that was given none."""

import os
import random
import socket
from collections import deque

# Below the ports that the system gives to outgoing connections, so that one of those cannot take
# a service's port while it restarts.
_CANDIDATES = range(10_000, 32_000)
# A service takes a while to bind its ports, and until then they look free.
_given: set[int] = set()
# So other processes are told too, by a UDP socket on each of the latest.
_claims: deque[int] = deque()
MAX_CLAIMS = 256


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
        if _given.isdisjoint(block) and all(_claim(port) and is_free(port) for port in block):
            _given.update(block)
            return first


def _claim(port: int) -> bool:
    with socket.socket(type=socket.SOCK_DGRAM) as claim:
        try:
            claim.bind(("127.0.0.1", port))
        except OSError:
            return False
        _claims.append(claim.detach())
    if len(_claims) > MAX_CLAIMS:
        os.close(_claims.popleft())
    return True
