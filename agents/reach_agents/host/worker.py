"""A worker process: `python -m reach_agents.host.worker SOCKET_FD LIFELINE_FD [MODULE...]`.

It runs one call at a time, so that killing it stops that call alone.
"""

import asyncio
import fcntl
import importlib
import inspect
import itertools
import os
import signal
import socket
import sys
import threading
import traceback
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import NoReturn

from agentreach.wire.errors import CallError, ReachError
from agentreach.wire.limits import MAX_TEXT_CHARS
from reach_agents.host import frames, loading
from reach_agents.host.context import HostedContext
from reach_agents.host.frames import Frame


class Worker:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._sending = threading.Lock()
        self._orders: SimpleQueue[Frame] = SimpleQueue()
        self._waiting: dict[int, Future[Frame]] = {}
        self._ids = itertools.count()
        self._operations: dict[str, loading.Runnable] = {}
        self._running: object = None
        self._pid = os.getpid()
        # One loop for life, since handlers keep clients that are bound to it.
        self._loop = asyncio.new_event_loop()

    @property
    def _is_forked(self) -> bool:
        """A handler's copy shares the socket, and what it sent would answer the next call."""
        return os.getpid() != self._pid

    def serve(self) -> NoReturn:
        threading.Thread(target=self._listen, daemon=True).start()
        while True:
            order = self._orders.get()
            line = self._run(**order["run"]) if "run" in order else self._load(**order["load"])
            if self._is_forked:
                sys.exit()
            with self._sending:
                self._running = None
                self._connection.sendall(line)

    def _listen(self) -> None:
        with suppress(OSError):
            for line in self._connection.makefile("rb"):
                frame = frames.decode(line)
                if "id" not in frame:
                    self._orders.put(frame)
                elif (reply := self._waiting.pop(frame["id"])).set_running_or_notify_cancel():
                    reply.set_result(frame)
        os.killpg(0, signal.SIGKILL)

    def _load(
        self, root: str, file: str, name: str, operations: list[str], from_config: bool
    ) -> bytes:
        loading.forget(Path(root))
        try:
            name, self._operations = loading.load(
                Path(root), Path(file), name, operations, from_config
            )
        except BaseException as error:
            lines = [
                f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == file
            ]
            if isinstance(error, SyntaxError) and error.filename == file:
                lines.append(error.lineno)
            place = f"{file}:{lines[-1]}" if lines else file
            return _failure(ReachError("SKILL_ERROR", f"{place}: {_describe(error)}"))
        declared = {
            operation: loading.declaration(runnable).hex()
            for operation, runnable in self._operations.items()
        }
        return frames.encode({"done": {"name": name, "operations": declared}})

    def _run(self, operation: str, payload_json: str, facts: Frame) -> bytes:
        run = self._running = object()

        def tell(frame: Frame) -> None:
            if self._is_forked:
                raise RuntimeError("a forked process cannot use the handler's context")
            line = frames.encode(frame)
            with self._sending:
                # A thread that the handler left behind must not speak for the next caller's task.
                if self._running is not run:
                    raise ReachError("STALE_ATTEMPT", "this call's handler has returned")
                self._connection.sendall(line)

        def ask(frame: Frame) -> Future[Frame]:
            number = next(self._ids)
            reply = self._waiting[number] = Future()
            try:
                tell(frame | {"id": number})
            except ReachError:
                del self._waiting[number]
                raise
            return reply

        try:
            runnable = self._operations[operation]
            context = HostedContext(facts, tell, ask, runnable.is_async)
            output = runnable.call(context if runnable.takes_context else None, payload_json)
            if inspect.isawaitable(output):
                output = self._loop.run_until_complete(output)
        except ReachError as error:
            return _failure(error)
        except BaseException as error:
            if self._is_forked:
                raise
            traceback.print_exc()
            details = {"type": type(error).__name__}
            return _failure(ReachError("SKILL_ERROR", _describe(error), details=details))
        try:
            return frames.encode({"done": output}, "output")
        except ReachError as error:
            reason = "TOO_LARGE" if error.reason == "TOO_LARGE" else "INVALID_OUTPUT"
            return _failure(ReachError(reason, error.message))


def _describe(error: BaseException) -> str:
    if isinstance(error, ReachError):
        return error.message
    return f"{type(error).__name__}: {error}".removesuffix(": ")


def _failure(error: ReachError) -> bytes:
    message = str(error.message)[:MAX_TEXT_CHARS].encode(errors="replace").decode()
    fields: Frame = frames.error_fields(error) | {"message": message}
    fields["retryable"] &= not isinstance(error, CallError)
    return frames.encode({"failed": fields})


def _die_with_the_host(lifeline: int) -> None:
    """The kernel kills the group when the pipe closes, even while a handler holds the GIL."""
    os.set_inheritable(lifeline, False)
    if sys.platform == "linux":
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


if __name__ == "__main__":
    sys.dont_write_bytecode = True
    _die_with_the_host(int(sys.argv[2]))
    _connection = socket.socket(fileno=int(sys.argv[1]))
    _connection.set_inheritable(False)
    for _module in sys.argv[3:]:
        importlib.import_module(_module)
    Worker(_connection).serve()
