"""The store on etcd, through aetcd's stubs: its own client has no TLS and only one endpoint."""

import asyncio
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import groupby
from typing import Any, NoReturn

import grpc
from aetcd import rpc

from agentreach.wire.channels import CLIENT_OPTIONS, Tls
from agentreach.wire.errors import ReachError
from agentreach.wire.tasks import first_to_end
from reach_registry.store import Item, Lease, OnChanges, Write, lease_lost, unavailable

QUICK_TIMEOUT_S = 3.0  # a ping or a renewal, which touch no disk
TIMEOUT_S = 8.0  # just over etcd's own
PAGE_KEYS = 2000
# Without it a member that is cut off from the leader keeps its streams open, and silent.
_NEEDS_LEADER = (("hasleader", "true"),)
# A page is bounded in keys, not in bytes.
_OPTIONS = list((dict(CLIENT_OPTIONS) | {"grpc.max_receive_message_length": -1}).items())


class _Member:
    def __init__(self, address: str, tls: Tls | None) -> None:
        self.address = address
        self.channel = (
            grpc.aio.secure_channel(address, grpc.ssl_channel_credentials(*tls.read()), _OPTIONS)
            if tls
            else grpc.aio.insecure_channel(address, _OPTIONS)
        )
        self.kv = rpc.KVStub(self.channel)
        self.leases = rpc.LeaseStub(self.channel)
        self.watches = rpc.WatchStub(self.channel)


class EtcdStore:
    """Talks to one member at a time, and moves to the next when a call to it fails."""

    def __init__(self, addresses: Sequence[str], prefix: str, tls: Tls | None = None) -> None:
        self._members = [_Member(address, tls) for address in addresses]
        self._turn = 0
        self._moved = asyncio.Event()
        self._prefix = prefix.encode()
        self._end = self._prefix[:-1] + bytes([self._prefix[-1] + 1])
        self._unsent: asyncio.Queue[int] = asyncio.Queue()
        self._renewals: dict[int, asyncio.Future[bool | ReachError]] = {}

    async def run(self) -> NoReturn:
        """Carries every renewal on one stream."""
        while True:
            self._unsent.put_nowait(await self._unsent.get())
            try:
                with self._member() as member:
                    call = member.leases.LeaseKeepAlive(metadata=_NEEDS_LEADER)
                    await self._stream(call, self._send_renewals(call), self._read_renewals(call))
            except ReachError as error:
                self._unsent = asyncio.Queue()
                while self._renewals:
                    self._renewals.popitem()[1].set_result(error)

    async def close(self) -> None:
        for member in self._members:
            await member.channel.close()

    async def ping(self) -> None:
        request = rpc.RangeRequest(key=self._prefix, count_only=True)
        with self._member() as member:
            await member.kv.Range(request, metadata=_NEEDS_LEADER, timeout=QUICK_TIMEOUT_S)

    async def snapshot(self) -> tuple[int, dict[str, Item]]:
        request = rpc.RangeRequest(key=self._prefix, range_end=self._end, limit=PAGE_KEYS)
        items: dict[str, Item] = {}
        while True:
            with self._member() as member:
                page = await member.kv.Range(request, metadata=_NEEDS_LEADER, timeout=TIMEOUT_S)
            request.revision = request.revision or page.header.revision
            items.update((self._name(pair), _item(pair)) for pair in page.kvs)
            if not page.more:
                return request.revision, items
            request.key = page.kvs[-1].key + b"\0"

    async def watch(self, after: int, on_changes: OnChanges) -> NoReturn:
        create = rpc.WatchCreateRequest(
            key=self._prefix, range_end=self._end, start_revision=after + 1
        )

        async def read() -> None:
            await _write(call, rpc.WatchRequest(create_request=create))
            async for response in call:
                if response.canceled:
                    raise unavailable(
                        response.cancel_reason or "the watch fell behind a compaction"
                    )
                for revision, events in groupby(response.events, lambda e: e.kv.mod_revision):
                    changes = {
                        self._name(event.kv): _item(event.kv) if event.type == event.PUT else None
                        for event in events
                    }
                    on_changes(revision, changes)

        with self._member() as member:
            call = member.watches.Watch(metadata=_NEEDS_LEADER)
            await self._stream(call, read())

    async def commit(self, guards: Mapping[str, int], write: Write) -> int | None:
        request = rpc.TxnRequest()
        for key, revision in guards.items():
            request.compare.add(key=self._key(key), target=rpc.Compare.MOD, mod_revision=revision)
        for key, value in write.values.items():
            if value is None:
                request.success.add(request_delete_range={"key": self._key(key)})
            else:
                put = {"key": self._key(key), "value": value, "lease": write.leases.get(key, 0)}
                request.success.add(request_put=put)
        if not write.values:
            # etcd answers a transaction with no operation from the member's own, maybe old, state.
            request.success.add(request_range={"key": self._prefix, "count_only": True})
        with self._member() as member:
            response = await member.kv.Txn(request, metadata=_NEEDS_LEADER, timeout=TIMEOUT_S)
        return response.header.revision if response.succeeded else None

    async def grant(self, ttl_s: int) -> Lease:
        with self._member() as member:
            granted = await member.leases.LeaseGrant(
                rpc.LeaseGrantRequest(TTL=ttl_s), metadata=_NEEDS_LEADER, timeout=TIMEOUT_S
            )
        return Lease(granted.ID, granted.TTL)

    async def renew(self, lease: int) -> bool:
        if lease not in self._renewals:
            self._renewals[lease] = asyncio.get_running_loop().create_future()
            self._unsent.put_nowait(lease)
        answered, _ = await asyncio.wait([self._renewals[lease]], timeout=QUICK_TIMEOUT_S)
        outcome = answered.pop().result() if answered else unavailable("etcd does not answer")
        if isinstance(outcome, ReachError):
            raise ReachError.from_proto(outcome.to_proto())
        return outcome

    async def _send_renewals(self, call: Any) -> NoReturn:
        while True:
            await _write(call, rpc.LeaseKeepAliveRequest(ID=await self._unsent.get()))

    async def _read_renewals(self, call: Any) -> None:
        async for response in call:
            self._renewals.pop(response.ID).set_result(response.TTL > 0)

    async def _stream(self, call: Any, *jobs: Any) -> NoReturn:
        """A stream to a frozen member would not notice by itself for a long time."""
        try:
            await first_to_end(*jobs, self._moved.wait())
        finally:
            call.cancel()
        raise unavailable("the connection to etcd was lost")

    @contextmanager
    def _member(self) -> Iterator[_Member]:
        turn = self._turn
        member = self._members[turn % len(self._members)]
        try:
            yield member
        except grpc.aio.AioRpcError as failure:
            code, details = failure.code(), failure.details() or ""
            if code == grpc.StatusCode.NOT_FOUND:
                raise lease_lost() from None
            if code == grpc.StatusCode.INVALID_ARGUMENT and "too " in details:
                raise ReachError("TOO_LARGE", f"etcd refused the write: {details}") from None
            # A full or busy cluster is the same at every member.
            if turn == self._turn and code != grpc.StatusCode.RESOURCE_EXHAUSTED:
                self._turn += 1
                self._moved.set()
                self._moved = asyncio.Event()
            raise unavailable(f"etcd at {member.address}: {details}") from None

    def _key(self, name: str) -> bytes:
        return self._prefix + name.encode()

    def _name(self, pair: Any) -> str:
        return str(pair.key[len(self._prefix) :], errors="replace")


def _item(pair: Any) -> Item:
    return Item(pair.value, pair.mod_revision, pair.lease)


async def _write(call: Any, request: object) -> None:
    # Only the reading half learns why a stream failed.
    with suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
        await call.write(request)
