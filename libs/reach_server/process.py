"""Runs a service as a process: its loop, log, signals and exit status."""

import asyncio
import gc
import os
import signal
import sys
import threading
from collections.abc import Callable, Coroutine
from typing import Any, NoReturn

from agentreach.wire.errors import ReachError
from reach_server import logs
from reach_server.settings import ServiceSettings

if sys.platform == "win32":
    from asyncio import new_event_loop
else:
    from uvloop import new_event_loop


SHUTDOWN_LIMIT_S = 10.0
# Tasks make many short-lived objects without cycles; the default threshold rescans them often.
GC_THRESHOLD = 50_000


def run_service[Settings: ServiceSettings](
    name: str,
    settings_type: type[Settings],
    serve: Callable[[Settings], Coroutine[Any, Any, None]],
) -> NoReturn:
    """SIGTERM and SIGINT cancel `serve`. A failure is the log event "fatal" and exit status 1."""
    logs.configure(name, "info")
    status = 0
    try:
        settings = settings_type.from_environment()
        logs.configure(name, settings.log_level)
        gc.freeze()
        gc.set_threshold(GC_THRESHOLD)
        new_event_loop().run_until_complete(_until_stopped(serve(settings), settings))
    except ReachError as error:
        logs.warning("fatal", reason=error.reason, message=error.message)
        status = 1
    except Exception as error:
        logs.exception("fatal", reason="INTERNAL", message=repr(error))
        status = 1
    # A thread that is stuck on an absent database must not hold up the exit.
    os._exit(status)


async def _until_stopped(service: Coroutine[Any, Any, None], settings: ServiceSettings) -> None:
    loop = asyncio.get_running_loop()
    serving = asyncio.create_task(service)

    def stop() -> None:
        if not serving.cancelling():
            logs.info("stopping")
            serving.cancel()
            loop.call_later(SHUTDOWN_LIMIT_S, os._exit, 0)

    def stop_at_end_of_stdin() -> None:
        while os.read(0, 1024):
            pass
        loop.call_soon_threadsafe(stop)

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: loop.call_soon_threadsafe(stop))
    if settings.exit_with_stdin:
        threading.Thread(target=stop_at_end_of_stdin, daemon=True).start()
    await asyncio.wait([serving])
    if not serving.cancelled():
        serving.result()
