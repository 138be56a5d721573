"""The back-off of every reconnect loop."""

import random
import time
from collections.abc import Awaitable, Callable
from typing import NoReturn

from tenacity import (
    AsyncRetrying,
    RetryCallState,
    retry_if_exception,
    stop_after_delay,
    wait_exponential,
)

from agentreach.wire.errors import ReachError
from agentreach.wire.status import reach_errors

# Not the module's own, which a program may have seeded: its replicas would all act at once.
DICE = random.SystemRandom()

# Capped well below the shortest lease, so that a client is back before it expires.
_LONGEST_WAIT = wait_exponential(multiplier=0.05, max=1.0)
_HEALTHY_AFTER_S = 2.0


def _backoff(state: RetryCallState) -> float:
    return DICE.uniform(0, _LONGEST_WAIT(state))


def is_outage(error: BaseException) -> bool:
    return isinstance(error, ReachError) and error.reason in ("UNAVAILABLE", "STORE_UNAVAILABLE")


def through_outages(for_s: float) -> AsyncRetrying:
    """`await through_outages(10)(call, request)` retries while the mesh cannot be reached."""
    return AsyncRetrying(
        retry=retry_if_exception(is_outage),
        wait=_backoff,
        stop=stop_after_delay(for_s),
        reraise=True,
    )


async def keep_running(
    connection: Callable[[], Awaitable[object]], on_error: Callable[[ReachError], object]
) -> NoReturn:
    """Runs `connection` again whenever it ends or fails with a gRPC error or a ReachError."""
    while True:
        async for attempt in AsyncRetrying(
            retry=retry_if_exception(lambda error: isinstance(error, ReachError)), wait=_backoff
        ):
            with attempt:
                started = time.monotonic()
                try:
                    with reach_errors():
                        await connection()
                    raise ReachError("UNAVAILABLE", "the stream ended", retryable=True)
                except ReachError as error:
                    on_error(error)
                    # A connection that lasted starts the back-off afresh.
                    if time.monotonic() - started < _HEALTHY_AFTER_S:
                        raise
