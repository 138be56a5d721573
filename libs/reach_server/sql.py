"""One way to use SQLite or PostgreSQL: durable commits, migrations and bulk writes."""

import asyncio
import sqlite3
import zlib
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, lru_cache
from itertools import batched, chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from sqlalchemy.dialects import postgresql, sqlite

from agentreach.wire.errors import ReachError

if TYPE_CHECKING:
    import psycopg


# Sorts by code point in both databases, which prefix ranges and paging by id rely on.
Name = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
# SQLite only stores a table in key order when the key is exactly INTEGER.
Serial = sa.BigInteger().with_variant(sa.Integer(), "sqlite")

READ_THREADS = 4
# Cheaper than a statement for each row. Every count up to this is a statement to keep prepared.
SQLITE_ROWS_PER_INSERT = 16
_SQLITE_OPTIONS = {"cached_statements": 256}
_POSTGRES_OPTIONS = {
    "connect_timeout": 5,
    "tcp_user_timeout": 10_000,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
}
_POSTGRES_SETTINGS = (
    # A frozen replica must not hold its locks against the peer that replaces it.
    "SET idle_in_transaction_session_timeout = '2s'",
    # Whatever the server's default, a commit that returned is on disk.
    "SELECT set_config('synchronous_commit', 'on', false)"
    " WHERE current_setting('synchronous_commit') = 'off'",
)
_SQLITE_SETTINGS: tuple[str, ...] = (
    "PRAGMA busy_timeout = 5000",
    "PRAGMA journal_mode = WAL",
    "PRAGMA synchronous = FULL",
    # Otherwise, on some builds, deleted payloads stay in the file's free pages.
    "PRAGMA secure_delete = ON",
    # An insert of several rows keeps a journal of its own, which would otherwise go to a file.
    "PRAGMA temp_store = MEMORY",
    "PRAGMA cache_size = -16384",
    "PRAGMA journal_size_limit = 67108864",
)
# sqlite3 binds a bytearray directly, but first searches each `bytes` value for an adapter.
sqlite3.register_adapter(bytes, bytearray)


class Database:
    """`url` is sqlite:///PATH or postgresql://…. Every failure is STORE_UNAVAILABLE."""

    def __init__(self, url: str) -> None:
        self._engine = _create_engine(url)
        self.is_sqlite = self._engine.dialect.name == "sqlite"
        self._failures = (sa.exc.SQLAlchemyError, self._engine.dialect.loaded_dbapi.Error)
        self._readers = ThreadPoolExecutor(READ_THREADS, "sql-read")
        self._writer = ThreadPoolExecutor(1, "sql-write")
        self._write_connection: sa.Connection | None = None

    async def migrate(self, versions: Path, version_table: str) -> None:
        """Runs the Alembic revisions in `versions`. Replicas that start at once take turns."""
        config = Config(attributes={"version_table": version_table})
        config.set_main_option("script_location", str(Path(__file__).parent / "alembic"))
        config.set_main_option("path_separator", "newline")
        config.set_main_option("version_locations", str(versions).replace("%", "%%"))

        def upgrade(connection: sa.Connection) -> None:
            if not self.is_sqlite:
                connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = 0")
            lock(connection, version_table)
            config.attributes["connection"] = connection
            try:
                command.upgrade(config, "head")
            except CommandError as error:
                message = f"the database was written by a newer release: {error}"
                raise ReachError("INVALID_ARGUMENT", message) from None

        await self.write(upgrade)

    async def read[T](self, query: Callable[[sa.Connection], T]) -> T:
        """Runs `query` in a thread. Each statement sees what was committed before it."""

        def run() -> T:
            try:
                with self._engine.connect() as connection:
                    return query(connection.execution_options(isolation_level="AUTOCOMMIT"))
            except self._failures as error:
                raise _unavailable(error) from error

        return await asyncio.get_running_loop().run_in_executor(self._readers, run)

    async def write[T](self, change: Callable[[sa.Connection], T]) -> T:
        """Runs `change` in one transaction. After a failure it may or may not be committed."""
        if self.is_sqlite:
            # sqlite3 gives up the GIL at every row, and a thread then waits up to 5 ms to get it
            # back from a busy event loop. Blocking the loop for a local commit costs far less.
            return self._transact(change)
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._writer, self._transact, change)

    def close(self) -> None:
        self._readers.shutdown()
        self._writer.shutdown()
        if self._write_connection is not None:
            self._write_connection.close()
        self._engine.dispose()

    def _transact[T](self, change: Callable[[sa.Connection], T], *, begin: bool = True) -> T:
        """Begins and commits through the driver: SQLAlchemy's own take a sixth of a commit.

        Without `begin`, SQLite commits each statement by itself.
        """
        connection = self._write_connection
        try:
            connection = self._write_connection = connection or self._engine.connect()
            driver = _driver(connection)
            try:
                if begin and self.is_sqlite:
                    driver.execute("BEGIN IMMEDIATE")
                result = change(connection)
                driver.commit()
            except BaseException:
                with suppress(*self._failures):
                    driver.rollback()
                raise
        except self._failures as error:
            self._write_connection = None
            if connection is not None:
                connection.invalidate()
                connection.close()
            raise _unavailable(error) from error
        return result


@lru_cache(maxsize=4)  # A writing connection is replaced, never reopened.
def _driver(connection: sa.Connection) -> sqlite3.Connection | psycopg.Connection:
    return connection.connection.dbapi_connection  # type: ignore[return-value]


def _unavailable(error: Exception) -> ReachError:
    # The driver's first line names the cause; the rest can quote users' data.
    cause = str(getattr(error, "orig", None) or error).partition("\n")[0]
    return ReachError("STORE_UNAVAILABLE", f"the database cannot be used: {cause}", retryable=True)


def _create_engine(url: str) -> sa.Engine:
    scheme, _, rest = url.partition("://")
    if scheme == "sqlite" and rest.lstrip("/"):
        engine, settings = sa.create_engine(url, connect_args=_SQLITE_OPTIONS), _SQLITE_SETTINGS
    elif scheme in ("postgres", "postgresql", "postgresql+psycopg"):
        try:
            engine = sa.create_engine(
                f"postgresql+psycopg://{rest}", connect_args=_POSTGRES_OPTIONS, pool_pre_ping=True
            )
        except ImportError:
            message = "PostgreSQL needs the driver: install agent-reach-mesh[postgres]"
            raise ReachError("INVALID_ARGUMENT", message) from None
        settings = _POSTGRES_SETTINGS
    else:
        message = "the database URL must be sqlite:///PATH or postgresql://USER@HOST/NAME"
        raise ReachError("INVALID_ARGUMENT", message)

    @sa.event.listens_for(engine, "connect")
    def configure(connection: Any, _: object) -> None:
        if isinstance(connection, sqlite3.Connection):
            connection.isolation_level = None  # `write` begins its own transactions.
        for statement in settings:
            connection.execute(statement)
        connection.commit()

    return engine


def lock(connection: sa.Connection, name: str) -> None:
    """Holds a named lock until the transaction ends. A SQLite write already excludes all others."""
    if connection.dialect.name == "postgresql":
        key = sa.literal(zlib.crc32(name.encode()), sa.BigInteger)
        connection.execute(sa.select(sa.func.pg_advisory_xact_lock(key)))


def matching(column: sa.ColumnElement[str], patterns: Iterable[str]) -> sa.ColumnElement[bool]:
    """Matches exact names and `prefix*`, in a form that can use an index."""
    return sa.or_(
        sa.false(),
        *(
            # Not BETWEEN: PostgreSQL rejects the COLLATE that is rendered on its lower bound.
            (column >= pattern[:-1]) & (column <= pattern[:-1] + "\U0010ffff")
            if pattern.endswith("*")
            else column == pattern
            for pattern in patterns
        ),
    )


class Prepared:
    """A statement that is compiled once and run by the driver.

    On a task's path, SQLAlchemy's work for each statement and row costs more than the database's.
    """

    def __init__(self, statement: sa.Insert | sa.Update | sa.Delete) -> None:
        self._compile = cache(lambda dialect: statement.compile(dialect=dialect))

    def run(self, connection: sa.Connection, **values: object) -> int:
        """Returns the number of rows changed."""
        compiled = self._compile(connection.dialect)
        order = compiled.positiontup
        given = tuple(map(values.__getitem__, order)) if order else values
        return _driver(connection).execute(compiled.string, given).rowcount


class BulkInsert:
    """Inserts tuples in the table's column order, as `Prepared` runs a statement.

    An identity column is left out. A row whose primary key exists gets its `update` columns set.
    Without `update`, a row that breaks any unique constraint is skipped.
    """

    def __init__(self, table: sa.Table, *, update: Sequence[str] = ()) -> None:
        self._table = table
        self._columns = [column for column in table.columns if column.identity is None]
        self._update = update
        self._sql = cache(self._compile)

    def run(self, connection: sa.Connection, rows: Sequence[Sequence[object]]) -> int:
        """Returns the number of rows inserted or updated."""
        if not rows:
            return 0
        driver, dialect = _driver(connection), connection.dialect
        if isinstance(driver, sqlite3.Connection):
            return sum(
                driver.execute(self._sql(dialect, len(some)), [*chain(*some)]).rowcount
                for some in batched(rows, SQLITE_ROWS_PER_INSERT, strict=False)
            )
        columns = [list(column) for column in zip(*rows, strict=True)]
        return driver.execute(self._sql(dialect), columns).rowcount

    def _compile(self, dialect: sa.Dialect, row_count: int = 0) -> str:
        table = self._table
        insert: sqlite.Insert | postgresql.Insert = sqlite.insert(table)
        names = [column.name for column in self._columns]
        if dialect.name == "postgresql":
            # One array for each column, so that a batch is one statement and one round trip.
            types = (column.type.compile(dialect).split()[0] for column in self._columns)
            arrays = ", ".join(f"CAST($array AS {name}[])" for name in types)
            unnest = sa.text(f"unnest({arrays})")
            rows = sa.select(sa.text("*")).select_from(unnest)
            insert = postgresql.insert(table).from_select(names, rows)
        else:
            insert = insert.values([dict.fromkeys(names, 0)] * row_count)
        if self._update:
            changes = {name: insert.excluded[name] for name in self._update}
            insert = insert.on_conflict_do_update(index_elements=table.primary_key, set_=changes)
        else:
            insert = insert.on_conflict_do_nothing()
        return str(insert.compile(dialect=dialect, column_keys=names)).replace("$array", "%b")
