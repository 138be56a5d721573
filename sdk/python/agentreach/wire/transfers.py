"""A client's uploads and downloads: a chunk at a time, hashed on the way, and through outages."""

import asyncio
import hashlib
import itertools
import os
import re
import stat
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import grpc

from agentreach.v1.common_pb2 import File
from agentreach.v1.files_pb2 import DownloadRequest, UploadRequest, UploadResponse
from agentreach.v1.files_pb2_grpc import FileServiceStub
from agentreach.wire.channels import Metadata
from agentreach.wire.errors import ReachError
from agentreach.wire.ids import new_id
from agentreach.wire.limits import FILE_CHUNK_BYTES, FILE_PART_BYTES, check_file_names
from agentreach.wire.retry import is_outage, through_outages
from agentreach.wire.streams import accepted

MAX_SAVED_NAME_BYTES = 200  # leaves room for a number within the 255 of most file systems
_NOT_IN_FILE_NAMES = re.compile(r"[^\w.,+=@() -]")

# Gives a channel to an executor for one try, and turns gRPC's failures into ReachError.
Dial = Callable[[], AbstractAsyncContextManager[tuple[grpc.aio.Channel, Metadata]]]


@dataclass(frozen=True)
class Transfers:
    dial: Dial
    patience_s: float

    async def upload(self, path: Path, name: str) -> File:
        check_file_names([name])
        with await asyncio.to_thread(_open_regular, path) as source:
            try:
                return await self._upload(source, name)
            except ReachError as error:
                if not is_outage(error):
                    raise
            # Only now does the patience start, because the first try may have outlasted it.
            uploaded: File = await through_outages(self.patience_s)(self._upload, source, name)
            return uploaded

    async def download(self, file: File, to: str | os.PathLike[str]) -> Path:
        """Replaces the file `to`, or adds one to the folder `to`, once the hash is found right."""
        to, mode = await asyncio.to_thread(_destination, to)
        into_folder = await asyncio.to_thread(to.is_dir)
        partial = (to if into_folder else to.parent) / f".{new_id()}.part"
        try:
            sink = await asyncio.to_thread(_create, partial, mode)
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(to)) from None
        try:
            with sink:
                sha256 = await self._download(file, sink)
            if sha256 != file.sha256:
                message = f"the bytes of {file.name!r} do not have the hash that it was stored with"
                raise ReachError("FILE_DAMAGED", message)
            if into_folder:
                to = await asyncio.to_thread(_claim, to, local_name(file.name))
            return await asyncio.to_thread(partial.replace, to)
        finally:
            partial.unlink(missing_ok=True)

    async def _upload(self, source: BinaryIO, name: str) -> File:
        before = os.fstat(source.fileno())
        source.seek(0)

        def read() -> bytes:
            data = source.read(FILE_CHUNK_BYTES)
            now = os.fstat(source.fileno())
            if (now.st_size, now.st_mtime_ns) != (before.st_size, before.st_mtime_ns):
                raise ReachError("INVALID_ARGUMENT", f"{name!r} changed while it was being sent")
            return data

        async def chunks() -> AsyncIterator[bytes]:
            while data := await asyncio.to_thread(read):
                yield data

        return await self.send(name, before.st_size, chunks())

    async def send(self, name: str, size: int, chunks: AsyncIterable[bytes]) -> File:
        """One try at an upload, from chunks of at most FILE_CHUNK_BYTES."""
        digest, unconfirmed = hashlib.sha256(), 0

        async def send(request: UploadRequest) -> None:
            with suppress(asyncio.InvalidStateError):  # It has ended; the next read says why.
                await call.write(request)

        async def receive() -> File:
            if not isinstance(response := await call.read(), UploadResponse):
                raise ReachError("UNAVAILABLE", "the upload was broken off", retryable=True)
            return response.file

        async with self.dial() as (channel, metadata):
            call = FileServiceStub(channel).Upload(metadata=metadata)
            try:
                await accepted(call)
                await send(UploadRequest(file=File(name=name, size=size)))
                await receive()
                async for data in chunks:
                    await asyncio.to_thread(digest.update, data)
                    await send(UploadRequest(data=data))
                    if (unconfirmed := unconfirmed + len(data)) >= FILE_PART_BYTES:
                        unconfirmed -= FILE_PART_BYTES
                        await receive()
                await send(UploadRequest(sha256=digest.hexdigest()))
                file = await receive()
                await call.read()  # its end, which a cancel would turn into a failure
                return file
            finally:
                call.cancel()

    async def _download(self, file: File, sink: BinaryIO) -> str:
        digest = hashlib.sha256()
        request = DownloadRequest(task_id=file.task_id, file_id=file.file_id)

        def write(data: bytes) -> None:
            digest.update(data)
            sink.write(data)

        async def go_on() -> bool:
            """False after an outage that followed progress, which renews the patience."""
            request.offset = sink.tell()
            try:
                async with self.dial() as (channel, metadata):
                    call = FileServiceStub(channel).Download(request, metadata=metadata)
                    try:
                        async for response in call:
                            await asyncio.to_thread(write, response.data)
                    finally:
                        call.cancel()
            except ReachError as error:
                if is_outage(error) and sink.tell() > request.offset:
                    return False
                raise
            return True

        patiently: Callable[..., Awaitable[bool]] = through_outages(self.patience_s)
        while not await patiently(go_on):
            pass
        return digest.hexdigest()


def local_name(name: str) -> str:
    """A name that somebody else chose, made safe: not a path, hidden, an option or a device."""
    safe = _NOT_IN_FILE_NAMES.sub("_", name).encode()[-MAX_SAVED_NAME_BYTES:]
    text = safe.decode(errors="ignore").lstrip(". -").rstrip(". ") or "file"
    device = re.fullmatch(r"(?i)(con|prn|aux|nul|com\d|lpt\d) *(\..*)?", text)
    return f"_{text}" if device else text


def _destination(to: str | os.PathLike[str]) -> tuple[Path, int]:
    """The folder or file to write, and the permissions of a file that is to be replaced."""
    path = Path(to)
    if os.fspath(to).endswith(("/", os.sep)):
        path.mkdir(parents=True, exist_ok=True)
    if path.is_dir() or not path.exists():
        return path, 0o666
    if not path.is_file():
        raise ReachError("INVALID_ARGUMENT", f"{path} is neither a folder nor a regular file")
    return path.resolve() if path.is_symlink() else path, path.stat().st_mode & 0o777


def _create(path: Path, mode: int) -> BinaryIO:
    return open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode))


def _open_regular(path: Path) -> BinaryIO:
    if not stat.S_ISREG(path.stat().st_mode):  # Opening a pipe would wait for its writer.
        raise ReachError("INVALID_ARGUMENT", f"{path} is not a regular file")
    return path.open("rb")


def _claim(folder: Path, name: str) -> Path:
    """Creates an empty file under that name, or under a numbered one if it is taken."""
    path = wanted = folder / name
    for number in itertools.count(2):
        with suppress(FileExistsError):
            path.touch(exist_ok=False)
            break
        path = wanted.with_stem(f"{wanted.stem} ({number})")
    return path
