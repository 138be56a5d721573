"""The RPCs of FileService."""

import asyncio
import time
from collections.abc import AsyncIterator
from weakref import WeakValueDictionary

from msgspec.structs import replace

from agentreach.v1 import files_pb2 as pb
from agentreach.v1.files_pb2_grpc import FileServiceStub
from agentreach.wire.errors import ReachError
from agentreach.wire.limits import check_file_names
from reach_executor.api.lookup import PEER_TIMEOUT_S, Asker, Lookup, Patience, Peer
from reach_executor.core import admission, files, inputs, records
from reach_executor.core.task import File, Task
from reach_executor.engine import Engine
from reach_executor.files.access import FileAccess
from reach_executor.files.vault import Vault
from reach_executor.journal import Journal
from reach_executor.live import Live
from reach_executor.outbox import Outbox
from reach_model.identity import Caller
from reach_server.rpc import Stream, current_token

TRANSFERS_PER_CALLER = 8  # at once; each holds a few parts in memory, and further ones wait


class FileService:
    def __init__(
        self,
        vault: Vault,
        access: FileAccess,
        lookup: Lookup,
        engine: Engine,
        journal: Journal,
        outbox: Outbox,
    ) -> None:
        self._vault = vault
        self._access = access
        self._lookup = lookup
        self._engine = engine
        self._journal = journal
        self._outbox = outbox
        self._turns: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()

    async def upload(
        self, stream: Stream[pb.UploadRequest, pb.UploadResponse], caller: Caller
    ) -> None:
        async def on_stored(size: int) -> None:
            await stream.write(pb.UploadResponse(stored_bytes=size))

        requests = aiter(stream)
        announced = (await anext(requests, pb.UploadRequest())).file
        check_file_names([announced.name])
        async with self._turn(caller):
            self._check_auditable()
            file = await self._vault.store(announced.size, caller.subject, requests, on_stored)
        await self._audit(file := replace(file, name=announced.name), "uploaded", caller, None)
        await stream.write(pb.UploadResponse(stored_bytes=file.size, file=files.message(file, "")))

    async def download(
        self, request: pb.DownloadRequest, caller: Caller
    ) -> AsyncIterator[pb.DownloadResponse]:
        async with self._turn(caller):
            asker = Asker(caller, current_token.get())
            file, task = await self._access.readable(request.task_id, request.file_id, asker)
            if request.offset > file.size:
                raise ReachError("INVALID_ARGUMENT", f"the file has only {file.size:,} bytes")
            self._check_auditable()
            await self._audit(file, "downloaded", caller, task)
            async for data in self._vault.read(file, request.offset):
                yield pb.DownloadResponse(data=data)

    async def attach_file(
        self, request: pb.AttachFileRequest, caller: Caller
    ) -> pb.AttachFileResponse:
        async def ask(peer: Peer) -> pb.AttachFileResponse:
            stub = FileServiceStub(peer.channel)
            return await stub.AttachFile(request, metadata=peer.metadata, timeout=PEER_TIMEOUT_S)

        asker, patience = Asker(caller, current_token.get()), Patience()
        task_id, secret = admission.read_parent_token(request.dispatch_token)
        [file] = files.given([request.file])
        while True:
            found = await self._lookup.find(task_id)
            admission.check_parent(found.task if found else None, secret, caller)
            assert found is not None
            if isinstance(found, Live):
                break
            if answer := await self._lookup.at_owner(found, asker, ask):
                return answer
            patience.check()
        await self._access.pass_to(task_id, [request.file], asker)
        if self._engine.stopped:
            raise ReachError("UNAVAILABLE", "this replica is shutting down", retryable=True)
        attempt = admission.check_parent(found.task, secret, caller).attempt  # We have waited.
        assert attempt is not None
        files.check_room(found.task, file)
        self._engine.apply(found, inputs.FileAttached(attempt.number, file))
        await self._journal.flush()
        return pb.AttachFileResponse(file=files.message(file, task_id))

    def _turn(self, caller: Caller) -> asyncio.Semaphore:
        return self._turns.setdefault(caller.subject, asyncio.Semaphore(TRANSFERS_PER_CALLER))

    def _check_auditable(self) -> None:
        if problem := self._journal.problem:
            raise problem
        if self._engine.stopped:
            raise ReachError("UNAVAILABLE", "this replica is shutting down", retryable=True)
        if self._outbox.full:
            raise ReachError("OVERLOADED", "the audit service is far behind", retryable=True)

    async def _audit(self, file: File, outcome: str, caller: Caller, task: Task | None) -> None:
        record = records.file(task, file, outcome, caller.subject, time.time_ns() // 1000)
        self._journal.put(record, record.ByteSize())
        await self._journal.flush()
