"""A submit that its caller can give up without losing the task's id, and without starting one."""

import asyncio

from google.protobuf.message import Message

from agentreach.v1.executor_pb2 import SubmitRequest, Task
from agentreach.wire.errors import ReachError
from reach_gateway.mesh import Mesh


class Submission(Mesh):
    """`reply` outlives a cancelled `accepted()`, since only it can say what there is to cancel."""

    def __init__(self, mesh: Mesh, request: SubmitRequest, token: str) -> None:
        super().__init__(mesh.peers)
        self.sessions = mesh.sessions
        self._given_up = False
        self.reply = asyncio.create_task(self.submit(request, token))
        # After a disconnect nobody may await it, and asyncio would log its error as overlooked.
        self.reply.add_done_callback(lambda reply: reply.cancelled() or reply.exception())

    async def accepted(self) -> Task:
        try:
            return await asyncio.shield(self.reply)
        except asyncio.CancelledError:
            self._given_up = True
            raise

    async def _send(self, request: Message, token: str, timeout_s: float) -> object:
        # Not even as a retry: if no earlier send arrived, this one would start the work.
        if self._given_up:
            raise ReachError("CANCELLED", "the call was given up before the mesh confirmed it")
        return await super()._send(request, token, timeout_s)
