"""Keeps the vectors of skills on disk, so that a restart embeds only what is new."""

import hashlib
import sqlite3
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from reach_router.search.embedders import Vectors
from reach_server import logs

MAX_VECTORS = 100_000  # the newest are kept: 200 MB with the default model


class VectorCache:
    """Routers may share one. When it fails, search goes on without it."""

    def __init__(self, directory: str, model_identity: str) -> None:
        self._model_identity = model_identity
        self._database: sqlite3.Connection | None = None
        with self._optional():
            folder = Path(directory).expanduser()
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._database = sqlite3.connect(folder / "vectors.db", check_same_thread=False)
            weakref.finalize(self, self._database.close)
            self._database.executescript(
                "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;"
                "CREATE TABLE IF NOT EXISTS vectors (key BLOB UNIQUE, vector BLOB);"
                "DELETE FROM vectors"
                f" WHERE rowid <= (SELECT max(rowid) FROM vectors) - {MAX_VECTORS}"
            )

    def get(self, texts: Sequence[str]) -> dict[str, Vectors]:
        found = {}
        if self._database:
            with self._optional():
                for text in texts:
                    query = "SELECT vector FROM vectors WHERE key = ?"
                    if row := self._database.execute(query, [self._key(text)]).fetchone():
                        found[text] = np.frombuffer(row[0], np.float32)
        return found

    def put(self, vectors: Mapping[str, Vectors]) -> None:
        if self._database:
            rows = [(self._key(text), vector.tobytes()) for text, vector in vectors.items()]
            with self._optional(), self._database:
                self._database.executemany("INSERT OR REPLACE INTO vectors VALUES (?, ?)", rows)

    def _key(self, text: str) -> bytes:
        return hashlib.sha256(f"{self._model_identity}\0{text}".encode()).digest()

    @contextmanager
    def _optional(self) -> Iterator[None]:
        try:
            yield
        except (OSError, RuntimeError, sqlite3.Error) as error:
            logs.warning("search_cache_unusable", message=str(error))
            self._database = None
