"""Passes a client's message on to the other gateways, one of which may hold its call."""

import asyncio
import ssl

import aiohttp
from starlette.requests import Request

from agentreach.v1 import registry_pb2
from reach_gateway.settings import GatewaySettings
from reach_server import logs
from reach_server.peers import Peers

PASSED_ON = "reach-passed-on"
TIMEOUT_S = 10.0
_KEPT_HEADERS = ("authorization", "host", "mcp-session-id", "mcp-protocol-version")


class Siblings:
    def __init__(self, settings: GatewaySettings, peers: Peers) -> None:
        self._peers = peers
        self._tls: ssl.SSLContext | None = None
        if settings.cert_file:
            self._tls = ssl.create_default_context(cafile=settings.ca_file)
            self._tls.load_cert_chain(settings.cert_file, settings.key_file)

    async def tell(self, request: Request, body: str) -> None:
        gateways = [each for each in self._peers.replicas.values() if each.service == "gateway"]
        if PASSED_ON in request.headers or len(gateways) < 2:
            return
        headers = {name: request.headers[name] for name in _KEPT_HEADERS if name in request.headers}
        async with aiohttp.ClientSession(
            headers=headers | {PASSED_ON: "1"}, timeout=aiohttp.ClientTimeout(TIMEOUT_S)
        ) as session:
            await asyncio.gather(*(self._post(session, gateway, body) for gateway in gateways))

    async def _post(
        self, session: aiohttp.ClientSession, gateway: registry_pb2.Replica, body: str
    ) -> None:
        try:
            async with session.post(
                f"{'https' if self._tls else 'http'}://{gateway.address}/mcp",
                data=body,
                ssl=self._tls or False,
                server_hostname=(gateway.server_name or None) if self._tls else None,
                allow_redirects=False,
                raise_for_status=True,
            ):
                pass
        except (aiohttp.ClientError, TimeoutError) as error:
            logs.warning("mcp_message_not_passed_on", gateway=gateway.address, message=str(error))
