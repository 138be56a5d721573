"""Stores, reads and deletes files, without regard to who may."""

import asyncio
import hashlib
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import NoReturn

from msgspec.structs import replace

from agentreach.v1.files_pb2 import UploadRequest
from agentreach.wire.errors import ReachError
from agentreach.wire.ids import new_id, now_ms
from agentreach.wire.limits import FILE_CHUNK_BYTES, FILE_PART_BYTES
from reach_executor.core.task import File
from reach_executor.files import ledger
from reach_executor.files.blobs import Blobs
from reach_server.sql import Database

SWEEP_EVERY_S = 60.0
RENEW_EVERY_MS = 60_000
UNUSED_FILES_OF_FULL_SIZE = 5  # what one uploader may store that no task uses

Stored = Callable[[int], Awaitable[object]]


class Vault:
    def __init__(self, database: Database, location: str, max_bytes: int) -> None:
        """Without a `location`, every file is refused."""
        self._database = database
        self._configured = Blobs(location) if location else None
        self._max_bytes = max_bytes

    @property
    def _blobs(self) -> Blobs:
        if self._configured is None:
            message = "this mesh stores no files; its executors need REACH_FILE_STORE"
            raise ReachError("INVALID_ARGUMENT", message)
        return self._configured

    async def store(
        self, size: int, uploader: str, requests: AsyncIterator[UploadRequest], on_stored: Stored
    ) -> File:
        """Tells `on_stored` of 0 bytes once the upload is accepted, and then of every part."""
        blobs, write = self._blobs, self._database.write
        if size > self._max_bytes:
            message = f"the file is {size:,} bytes; the limit is {self._max_bytes:,}"
            raise ReachError("TOO_LARGE", message)
        file, room = File("", size, "", new_id()), UNUSED_FILES_OF_FULL_SIZE * self._max_bytes
        await write(lambda connection: ledger.begin(connection, file, uploader, room, now_ms()))
        try:
            await on_stored(0)
            sha256 = await self._receive(file, requests, on_stored)
            await write(partial(ledger.renew, file_id=file.id, now_ms=now_ms(), sha256=sha256))
        except BaseException:
            # The row stays for a sweep, which also finds a part that was still being written.
            with suppress(ReachError):
                await write(partial(ledger.discard, file_id=file.id))
                await blobs.delete(file.id)
            raise
        return replace(file, sha256=sha256)

    async def read(self, file: File, offset: int) -> AsyncIterator[bytes]:
        while offset < file.size:
            part, start = divmod(offset, FILE_PART_BYTES)
            data = await self._blobs.get(file.id, part)
            if len(data) != min(FILE_PART_BYTES, file.size - part * FILE_PART_BYTES):
                raise ReachError("FILE_DAMAGED", "part of the file has changed in the file store")
            for position in range(start, len(data), FILE_CHUNK_BYTES):
                yield bytes(data[position : position + FILE_CHUNK_BYTES])
            offset = (part + 1) * FILE_PART_BYTES

    async def sweep(self, now: int) -> None:
        database = self._database
        while ids := await database.read(partial(ledger.unwanted, now_ms=now)):
            ids = await database.write(partial(ledger.condemn, file_ids=ids, now_ms=now))
            for file_id in ids:
                await self._blobs.delete(file_id)
            await database.write(partial(ledger.forget, file_ids=ids))

    async def keep_swept(self) -> NoReturn:
        while True:
            with suppress(ReachError):  # A store is away; the next sweep finds the same files.
                await self.sweep(now_ms())
            await asyncio.sleep(SWEEP_EVERY_S)

    async def _receive(
        self, file: File, requests: AsyncIterator[UploadRequest], on_stored: Stored
    ) -> str:
        digest, waiting = hashlib.sha256(), bytearray()
        stored, renewed_at = 0, now_ms()

        async def store_part() -> None:
            nonlocal stored, renewed_at
            if (now := now_ms()) > renewed_at + RENEW_EVERY_MS:
                await self._database.write(partial(ledger.renew, file_id=file.id, now_ms=now))
                renewed_at = now
            part = bytes(memoryview(waiting)[:FILE_PART_BYTES])
            del waiting[:FILE_PART_BYTES]
            await asyncio.to_thread(digest.update, part)
            await self._blobs.put(file.id, stored // FILE_PART_BYTES, part)
            stored += len(part)

        async for request in requests:
            if not request.HasField("data"):
                break
            if len(data := request.data) > FILE_CHUNK_BYTES:
                raise ReachError("TOO_LARGE", f"send at most {FILE_CHUNK_BYTES:,} bytes at a time")
            waiting += data
            if stored + len(waiting) > file.size:
                break
            if len(waiting) >= FILE_PART_BYTES:
                await store_part()
                await on_stored(stored)
        else:
            raise ReachError("INVALID_ARGUMENT", "the upload ended without its sha256")
        if (size := stored + len(waiting)) != file.size:
            message = f"{file.size:,} bytes were announced, but {size:,} arrived"
            raise ReachError("FILE_DAMAGED", message)
        if waiting:
            await store_part()
        if request.sha256.lower() != digest.hexdigest():
            raise ReachError("FILE_DAMAGED", "the bytes that arrived do not have that sha256")
        return digest.hexdigest()
