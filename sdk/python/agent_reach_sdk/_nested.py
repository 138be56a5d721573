"""The way from a running handler to the mesh."""

import hashlib
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec

from agent_reach_sdk import _commands
from agent_reach_sdk._attempt import Attempt
from agent_reach_sdk._calls import Calls
from agent_reach_sdk._slots import Slots
from agentreach.v1 import executor_pb2
from agentreach.v1.executor_pb2 import Command, Reply
from agentreach.wire import jsontext


class NestedLine:
    """The calls of one attempt, which holds no slot while it waits for them."""

    def __init__(self, attempt: Attempt, calls: Calls, slots: Slots) -> None:
        self.link = calls.link
        self._attempt = attempt
        self._calls = calls
        self._slots = slots
        self._made: Counter[bytes] = Counter()

    async def submit(self, command: Command, size: int) -> executor_pb2.Task:
        self._attempt.check_live()
        request = command.submit
        if not request.idempotency_key:
            asked = (request.question.text, request.question.schema_json)
            payload = jsontext.loads(request.payload_json or "{}")
            files = sorted((file.name, file.sha256) for file in request.files)
            parts = (request.skill, request.session_id, asked, files, payload)
            call = hashlib.sha256(msgspec.json.encode(parts, order="sorted")).digest()
            request.occurrence = self._made[call]
            self._made[call] += 1
        return _commands.task_of(await self.ask(command, size))

    def folder(self) -> Path:
        attempt = self._attempt
        if attempt.ended:
            return self._calls.folder()
        if attempt.scratch is None:
            attempt.scratch = TemporaryDirectory(prefix="reach-", ignore_cleanup_errors=True)
        return Path(attempt.scratch.name)

    async def ask(self, command: Command, size: int = 0) -> Reply:
        attempt = self._attempt
        if attempt.ended:  # A child's handle may outlive the handler that made it.
            return await self._calls.ask(command, size)
        attempt.check_live()
        reply = self._calls.ask_at(
            attempt.stream.way.executor if attempt.stream else "", command, size
        )
        reply.add_done_callback(lambda _: attempt.wake())
        attempt.nested_waits += 1
        self._slots.release(attempt)
        try:
            try:
                while not (reply.done() or attempt.cancelled):
                    await attempt.changed()
            finally:
                attempt.nested_waits -= 1
                reply.cancel()
            await self._slots.reclaim(attempt)
        finally:
            self._slots.seize(attempt)
        if attempt.cancelled:
            attempt.check_live()
        return reply.result()
