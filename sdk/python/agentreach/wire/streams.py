"""The client's end of a two-way stream."""

import asyncio
from collections.abc import Awaitable, Callable

import grpc

from agentreach.wire.batcher import Batcher
from agentreach.wire.status import reach_errors
from agentreach.wire.tasks import first_to_end

# The initial metadata of a two-way stream whose token was found good.
ACCEPTED = ("reach-accepted", "1")


async def accepted[Request, Response](call: grpc.aio.StreamStreamCall[Request, Response]) -> None:
    """Waits until the server has taken the stream, and raises if it has refused it.

    A write that meets a refusal makes grpc.aio replace the refusal's status with INTERNAL.
    """
    if (await call.initial_metadata()).get(ACCEPTED[0]) is None:
        await call.read()


async def exchange[Request, Response, Item](
    call: grpc.aio.StreamStreamCall[Request, Response],
    outgoing: Batcher[Item],
    pack: Callable[[list[Item]], Request],
    receive: Callable[[Response], Awaitable[object] | None],
) -> None:
    """Sends batches and hands over responses until the stream ends. Raises ReachError."""

    async def write(items: list[Item]) -> None:
        try:
            await call.write(pack(items))
        except grpc.aio.AioRpcError, asyncio.InvalidStateError:
            # Only the reading half learns the true status, and it is about to.
            await asyncio.Event().wait()

    async def read() -> None:
        async for response in call:
            if (pending := receive(response)) is not None:
                await pending

    try:
        with reach_errors():
            await accepted(call)
            await first_to_end(read(), outgoing.run(write))
    finally:
        call.cancel()
