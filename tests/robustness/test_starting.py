import asyncio
import http.client
from contextlib import closing

from reach_server.auth import Authenticator
from reach_server.server import Server
from reach_server.settings import ServiceSettings
from tests.support.waiting import eventually


async def test_a_service_that_is_still_being_built_is_not_ready():
    async def verify(token):
        raise AssertionError(token)

    def readiness():
        with closing(http.client.HTTPConnection(server.replica.metrics_address)) as connection:
            connection.request("GET", "/readyz")
            response = connection.getresponse()
            return response.status, response.read()

    server = Server("executor", ServiceSettings(), Authenticator(verify), lambda: None)
    assert readiness() == (503, b"starting\n")
    serving = asyncio.create_task(server.serve())
    await eventually(lambda: readiness() == (200, b"ok\n"))
    serving.cancel()
    await asyncio.wait([serving])
