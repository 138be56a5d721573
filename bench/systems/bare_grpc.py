"""One unary grpc.aio call, with no mesh and nothing stored: what a hop costs.

With `chunks`, each call streams that many messages before its answer.
"""

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import grpc

from agentreach.wire.channels import SERVER_OPTIONS, open_channel
from bench.systems import CHUNK, Client, Config, Payload, Site
from reach_cli.local.ports import free_block
from tools.daemons import accepts


def _encode(payload: Payload) -> bytes:
    return json.dumps(payload).encode()


def deploy(site: Site) -> None:
    port = free_block(1)
    site.config["address"] = f"127.0.0.1:{port}"
    site.start_worker().wait_until(lambda: accepts(port))


async def serve(config: Config) -> None:
    async def echo(payload: Payload, context: object) -> Payload:
        return payload

    async def stream(request: bytes, context: object) -> AsyncIterator[bytes]:
        for _ in range(config["chunks"]):
            yield CHUNK.encode()
        yield request

    methods: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
        "Echo": grpc.unary_unary_rpc_method_handler(echo, json.loads, _encode),
        "Stream": grpc.unary_stream_rpc_method_handler(stream),
    }
    server = grpc.aio.server(options=SERVER_OPTIONS)
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Bench", methods)])
    server.add_insecure_port(config["address"])
    await server.start()
    await server.wait_for_termination()


@asynccontextmanager
async def connect(config: Config) -> AsyncIterator[Client]:
    async def streamed(payload: Payload) -> Any:
        stream: Any = channel.unary_stream("/Bench/Stream")
        *chunks, answer = [message async for message in stream(_encode(payload))]
        return len(chunks) == config["chunks"] and json.loads(answer)

    async with open_channel(config["address"], None) as channel:
        echo = channel.unary_unary("/Bench/Echo", _encode, json.loads)
        yield Client(streamed if "chunks" in config else echo)
