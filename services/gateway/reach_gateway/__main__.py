from reach_gateway.server import serve
from reach_gateway.settings import GatewaySettings
from reach_server.process import run_service

run_service("gateway", GatewaySettings, serve)
