"""Turns SIGTERM and SIGINT into calls, for every agent of the process that is serving."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_listeners: list[Callable[[], object]] = []
_replaced: dict[signal.Signals, Any] = {}


@contextmanager
def on_stop_signal(listener: Callable[[], object]) -> Iterator[None]:
    """Off the main thread, the listener hears signals only while the main thread serves too."""
    is_main = threading.current_thread() is threading.main_thread()
    if is_main and not _replaced:
        for number in (signal.SIGTERM, signal.SIGINT):
            _replaced[number] = signal.signal(number, _notify)
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)
        while is_main and _replaced and not _listeners:
            number, handler = _replaced.popitem()
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def _notify(number: int, frame: object) -> None:
    for listener in list(_listeners):
        listener()
