"""Lets a command that has child processes clean up, however it is told to stop."""

import asyncio
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

_STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def interrupt_on_stop_signals() -> None:
    """The first raises KeyboardInterrupt. Later ones are ignored, so the clean-up finishes."""

    def interrupt(*_: object) -> NoReturn:
        for number in _STOPS:
            signal.signal(number, lambda *_: None)
        raise KeyboardInterrupt

    for number in _STOPS:
        # `nohup` asks for a hang-up to be ignored.
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, interrupt)


@contextmanager
def stop_then_hurry(hurry: Callable[[], object]) -> Iterator[asyncio.Event]:
    """The first SIGINT or SIGTERM sets the event, and each later one calls `hurry`."""
    from agent_reach_sdk._signals import on_stop_signal  # slow, and `reach dev` needs no SDK

    stop, loop = asyncio.Event(), asyncio.get_running_loop()

    def signalled() -> None:
        if stop.is_set():
            hurry()
        stop.set()

    with on_stop_signal(lambda: loop.call_soon_threadsafe(signalled)):
        yield stop
