"""Lets a command that has child processes clean up, however it is told to stop."""

import signal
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
