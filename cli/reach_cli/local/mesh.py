"""Starts and stops the services of one mesh, and makes its keys and tokens."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

from reach_cli.local.keys import TOKEN_LIFETIME_S, ensure_key, mint, service_token
from reach_cli.local.ports import free_block
from reach_cli.local.process import START_TIMEOUT_S, ServiceProcess, wait_until_ready
from reach_server.tokens import SigningKey

SERVICES = ("registry", "gateway", "router", "executor", "audit")
# Each part stops before those that it needs for a clean stop.
STOP_ORDER = (("gateway", "executor"), ("router", "audit"), ("registry",))
PORTS_PER_SERVICE = 2  # its own, then its /metrics
CONSOLE_LIFETIME_S = 24 * 3600
PORT_COUNT = PORTS_PER_SERVICE * len(SERVICES)
# Settings for a mesh that is to download nothing and spend no time on embeddings.
WITHOUT_MODEL = {"REACH_SEARCH_MODEL": "off"}
# A shell may hold these for another mesh; this one is on loopback, in clear text.
_NOT_INHERITED = ("REACH_CA_FILE", "REACH_CERT_FILE", "REACH_KEY_FILE", "REACH_PUBLIC_ADDRESS")


class LocalMesh:
    """Keeps its state in `directory`, unless given an `etcd` address or a `database` URL.

    `first_port` 0 picks free ports. `settings` are further REACH_* variables for every service.
    """

    def __init__(
        self,
        directory: Path,
        *,
        etcd: str | None = None,
        database: str | None = None,
        first_port: int = 0,
        services: Sequence[str] = SERVICES,
        settings: Mapping[str, str] | None = None,
    ) -> None:
        self.directory = directory.resolve()
        (self.directory / "logs").mkdir(parents=True, exist_ok=True)
        self._key = SigningKey.load(ensure_key(self.directory, "signing"))
        self._etcd = etcd
        self._database = database
        self._settings = dict(settings or {})
        first_port = first_port or free_block(PORT_COUNT)
        self.address = f"127.0.0.1:{first_port}"
        self.http_url = f"http://127.0.0.1:{first_port + PORTS_PER_SERVICE}"
        self.admin_token = self.token("admin", kind="human", roles=["admin"], provides=["*"])
        self.processes: list[ServiceProcess] = []
        for service in services:
            self._define(service, first_port + PORTS_PER_SERVICE * SERVICES.index(service), {})

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def __getitem__(self, service: str) -> ServiceProcess:
        """The service's first replica."""
        return next(process for process in self.processes if process.service == service)

    @property
    def env(self) -> dict[str, str]:
        """The variables that make a client this mesh's admin."""
        return {
            "REACH_ADDRESS": self.address,
            "REACH_HTTP": self.http_url,
            "REACH_TOKEN": self.admin_token,
        }

    @property
    def console_link(self) -> str:
        """Signs in as the admin. It is printed, so its token is not the long-lived one."""
        token = self.token("admin", kind="human", roles=["admin"], lifetime_s=CONSOLE_LIFETIME_S)
        return f"{self.http_url}/#token={token}"

    def token(
        self,
        subject: str,
        *,
        kind: str = "agent",
        roles: Sequence[str] = (),
        provides: Sequence[str] = (),
        lifetime_s: float = TOKEN_LIFETIME_S,
    ) -> str:
        return mint(self._key, subject, kind, roles, provides, lifetime_s)

    def start(self, store_patience_s: float = START_TIMEOUT_S) -> None:
        try:
            for process in self.processes:
                process.start()
            wait_until_ready(self.processes, store_patience_s)
        except BaseException:
            self.stop()
            raise

    def add_replica(self, service: str, **settings: str) -> ServiceProcess:
        """Starts one more replica on free ports, without waiting for it."""
        process = self._define(service, free_block(PORTS_PER_SERVICE), settings)
        process.start()
        return process

    def stop(self) -> None:
        for services in STOP_ORDER:
            stopping = [process for process in self.processes if process.service in services]
            for process in stopping:
                process.terminate()
            for process in stopping:
                process.wait_stopped()

    def kill(self) -> None:
        """Quicker than `stop`, for a mesh whose data is about to be thrown away."""
        for process in self.processes:
            process.kill()

    def _define(self, service: str, port: int, extra: Mapping[str, str]) -> ServiceProcess:
        settings = {
            **dict.fromkeys(_NOT_INHERITED, ""),
            "REACH_HOST": "127.0.0.1",
            "REACH_ADDRESS": self.address,
            "REACH_TOKEN": service_token(self._key, service),
        }
        if service == "registry":
            settings["REACH_SIGNING_KEY_FILE"] = str(ensure_key(self.directory, "signing"))
            settings["REACH_ETCD"] = self._etcd or ""
            settings["REACH_DATA_DIR"] = "" if self._etcd else str(self.directory)
        if service in ("executor", "audit"):
            settings["REACH_DATABASE"] = (
                self._database or f"sqlite:///{self.directory}/{service}.db"
            )
        if service == "executor" and not os.environ.get("REACH_FILE_STORE"):
            settings["REACH_FILE_STORE"] = str(self.directory / "files")
        if service == "audit":
            settings["REACH_AUDIT_KEY_FILE"] = str(ensure_key(self.directory, "audit"))
        replicas = sum(process.service == service for process in self.processes)
        log = self.directory / "logs" / f"{service}{f'-{replicas + 1}' if replicas else ''}.log"
        process = ServiceProcess(service, port, {**settings, **self._settings, **extra}, log)
        self.processes.append(process)
        return process
