"""The gateway's REACH_* variables. REACH_PORT is its HTTP port."""

from reach_server.settings import ServiceSettings


class GatewaySettings(ServiceSettings):
    # The registry as clients reach it, when that is not REACH_ADDRESS.
    public_address: str | None = None
    # The host names that it answers to, with commas. Unset: loopback names, or any name when it
    # listens beyond loopback.
    http_hosts: str = ""
