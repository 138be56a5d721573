"""A disk that is full for one process."""

import resource
from contextlib import contextmanager


@contextmanager
def full_disk(pid):
    """Its log cannot grow either."""
    before = resource.prlimit(pid, resource.RLIMIT_FSIZE)
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (0, before[1]))
    try:
        yield
    finally:
        resource.prlimit(pid, resource.RLIMIT_FSIZE, before)
