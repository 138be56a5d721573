from reach_router.service import serve
from reach_server.process import run_service
from reach_server.settings import ServiceSettings

run_service("router", ServiceSettings, serve)
