import pytest
import sqlalchemy as sa

from agentreach.v1.audit_pb2 import AppendRequest, Batch, ExportRequest, QueryRequest
from agentreach.wire.ids import new_id
from reach_audit.anchors import Anchors
from reach_audit.api import AuditApi
from reach_audit.seals import Seals
from reach_audit.store import ChainStore
from reach_audit.trail import Trail
from reach_model.audit_chain import export_header, export_line
from reach_model.identity import Caller
from reach_server.sql import Database
from reach_server.tokens import SigningKey

SERVICE = Caller("reach-executor", roles=("service",))
AUDITOR = Caller("auditor", roles=("auditor",))


class Shelf:
    """The registry's rule for anchors; test_service.py uses the registry itself."""

    anchor = None

    async def get(self):
        return self.anchor

    async def put(self, anchor):
        if self.anchor is None or anchor.sequence >= self.anchor.sequence:
            self.anchor = anchor


class Replica:
    def __init__(self, url, key, shelf):
        self.shelf = shelf
        self.store = ChainStore(Database(url), Seals(key))
        self.anchors = Anchors(self.store, key, shelf)
        self.trail = Trail(self.store, self.anchors)
        self.api = AuditApi(self.store, self.trail)

    async def append(self, *records, batch_id=None):
        batch = Batch(batch_id=batch_id or new_id(), records=records)
        await self.api.append(AppendRequest(batches=[batch]), SERVICE)

    async def pages(self, caller=AUDITOR, **filters):
        pages = [await self.api.query(QueryRequest(**filters), caller)]
        while token := pages[-1].next_page_token:
            pages.append(await self.api.query(QueryRequest(**filters, page_token=token), caller))
        return [list(page.records) for page in pages]

    async def query(self, caller=AUDITOR, **filters):
        return [record for page in await self.pages(caller, **filters) for record in page]

    async def export(self):
        first, *parts = [part async for part in self.api.export(ExportRequest(), AUDITOR)]
        lines = [export_line(record) for part in parts for record in part.records]
        return [export_header(first.anchor, first.key), *lines]

    async def sql(self, *statements):
        for statement in statements:
            run = sa.text(statement) if isinstance(statement, str) else statement
            await self.store.database.write(lambda connection, run=run: connection.execute(run))


@pytest.fixture(scope="session")
def audit_postgres_url(postgres):
    return postgres.create_database()


@pytest.fixture(params=["sqlite", "postgres"])
def new_replica(request, tmp_path):
    """Replicas of one audit service, on an empty database that they have yet to migrate."""
    url = f"sqlite:///{tmp_path}/audit.db"
    if request.param == "postgres":
        import psycopg

        url = request.getfixturevalue("audit_postgres_url")
        with psycopg.connect(url) as connection:
            connection.execute("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
    shared_key, shelf, made = SigningKey(), Shelf(), []

    def make(key=shared_key):
        made.append(Replica(url, key, shelf))
        return made[-1]

    yield make
    for replica in made:
        replica.store.database.close()


@pytest.fixture
async def audit(new_replica):
    replica = new_replica()
    await replica.store.migrate()
    return replica
