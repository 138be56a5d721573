"""The bytes of files, as numbered parts.

Each part is an object of its own. A multipart upload that an executor's death interrupts could be
neither listed nor deleted.
"""

import asyncio
import os
import shutil
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

from obstore.exceptions import BaseError
from obstore.store import LocalStore, S3Store

from agentreach.wire.errors import ReachError
from reach_server import logs

THREADS = 8
RETRIES = 3  # Clients try again too, so a bucket that is away should be reported soon.


class Blobs:
    """`location` is a folder or s3://BUCKET/PREFIX. Nothing here blocks the event loop."""

    def __init__(self, location: str) -> None:
        self._threads = ThreadPoolExecutor(THREADS, "files")
        self._folder: Path | None = None
        self._store: S3Store | LocalStore
        try:
            if location.startswith("s3://"):
                patience = {"max_retries": RETRIES, "retry_timeout": timedelta(seconds=10)}
                self._store = S3Store.from_url(location, retry_config=patience)  # type: ignore[arg-type]
            elif "://" in location:
                raise ValueError("it takes a folder or s3://BUCKET/PREFIX")
            else:
                self._folder = Path(location).expanduser().resolve()
                self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                self._store = LocalStore(self._folder)
        except (BaseError, OSError, ValueError) as error:
            message = f"cannot use REACH_FILE_STORE: {str(error).partition(chr(10))[0]}"
            raise ReachError("INVALID_ARGUMENT", message) from None

    async def put(self, file_id: str, part: int, data: bytes) -> None:
        def put() -> None:
            self._store.put(key := _key(file_id, part), data, use_multipart=False)
            if self._folder and sys.platform != "win32":
                # obstore leaves this out, and a committed task must not lose its file.
                for path in (self._folder / key, self._folder / file_id, self._folder):
                    _sync(path)

        await self._run(put)

    async def get(self, file_id: str, part: int) -> memoryview:
        def get() -> memoryview:
            try:
                return memoryview(self._store.get(_key(file_id, part)).bytes())
            except FileNotFoundError:
                message = "part of the file is missing; do all executors share REACH_FILE_STORE?"
                raise ReachError("FILE_DAMAGED", message) from None

        return await self._run(get)

    async def delete(self, file_id: str) -> None:
        def delete() -> None:
            if self._folder:
                # obstore does not list the half-written part that a crash leaves behind.
                with suppress(FileNotFoundError):
                    shutil.rmtree(self._folder / file_id)
            else:
                self._store.delete([part["path"] for part in self._store.list(file_id).collect()])

        await self._run(delete)

    async def _run[T](self, job: Callable[[], T]) -> T:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, job)
        except (BaseError, OSError) as error:
            logs.warning("file_store_failed", message=str(error).partition("\n")[0])
            message = "the file store failed; the executor's log says why"
            raise ReachError("STORE_UNAVAILABLE", message, retryable=True) from None


def _key(file_id: str, part: int) -> str:
    return f"{file_id}/{part:06}"


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
