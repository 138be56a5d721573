from reach_router.search.settings import SearchSettings
from reach_router.service import serve
from reach_server.process import run_service

run_service("router", SearchSettings, serve)
