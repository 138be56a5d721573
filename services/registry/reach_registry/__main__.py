from reach_registry.service import serve
from reach_registry.settings import RegistrySettings
from reach_server.process import run_service

run_service("registry", RegistrySettings, serve)
