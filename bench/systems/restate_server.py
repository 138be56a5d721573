"""A Restate service in Python, called through the server's HTTP ingress.

The server keeps its defaults, which fsync its log, except that it stays on loopback and sends no
telemetry. Calls carry no idempotency key, which spares it work that the mesh does.

With the option `steps`, a call goes to a handler that calls the echo that many times in a row.
"""

import json
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import aiohttp
import hypercorn.asyncio
import restate

from bench.systems import Client, Config, Payload, Site
from reach_cli.local.ports import free_block
from tools.daemons import accepts, ask_http
from tools.programs import find

ECHO_PATH = "/Echo/echo"
CHAIN_PATH = "/Echo/chain"
SERVER_CONFIG = """
disable-telemetry = true
log-filter = "warn"
node-name = "bench"
listen-mode = "tcp"
bind-ip = "127.0.0.1"
advertised-host = "127.0.0.1"
bind-address = "{node}"
advertised-address = "http://{node}/"

[admin]
bind-address = "{admin}"
advertised-address = "http://{admin}/"
disable-web-ui = true

[ingress]
bind-address = "{ingress}"
advertised-address = "http://{ingress}/"
"""


def deploy(site: Site) -> None:
    port = free_block(4)
    worker, node, admin, ingress = (f"127.0.0.1:{port + offset}" for offset in range(4))
    site.config |= {"worker": worker, "ingress": ingress}
    file = site.directory / "restate.toml"
    file.write_text(SERVER_CONFIG.format(node=node, admin=admin, ingress=ingress))
    command = (find("restate-server"), "--config-file", file, "--no-logo")
    # RESTATE_* variables would override the file.
    server = site.run("restate", *command, cwd=site.directory, env={"PATH": os.environ["PATH"]})
    site.start_worker().wait_until(lambda: accepts(port))
    deployment = json.dumps({"uri": f"http://{worker}"})
    server.wait_until(lambda: ask_http(admin, "/deployments", deployment))
    server.wait_until(lambda: ask_http(ingress, ECHO_PATH, "{}"))


async def serve(config: Config) -> None:
    service = restate.Service("Echo")

    async def echo(context: restate.Context, payload: Payload) -> Payload:
        return payload

    async def chain(context: restate.Context, payload: Payload) -> Payload:
        for _ in range(config["steps"]):
            payload = await context.service_call(handler, arg=payload)
        return payload

    handler = service.handler()(echo)
    service.handler()(chain)
    settings = hypercorn.Config()
    settings.bind = [config["worker"]]
    settings.h2_max_concurrent_streams = settings.keep_alive_max_requests = 2**31 - 1
    app: Any = restate.app([service])
    await hypercorn.asyncio.serve(app, settings)


@asynccontextmanager
async def connect(config: Config) -> AsyncIterator[Client]:
    path = CHAIN_PATH if "steps" in config else ECHO_PATH

    async def echo(payload: Payload) -> Any:
        async with session.post(path, json=payload) as response:
            return await response.json()

    async with aiohttp.ClientSession(
        f"http://{config['ingress']}",
        connector=aiohttp.TCPConnector(limit=0),
        raise_for_status=True,
    ) as session:
        yield Client(echo, priming_calls=200)  # Enough to reach each of its partitions.
