"""The REACH_* variables that every service reads."""

import socket
from pathlib import Path
from typing import Literal, Self

from pydantic import Field, SecretStr, ValidationError, model_validator
from pydantic_settings import BaseSettings, SettingsConfigDict, SettingsError

from agentreach.wire.channels import Tls, read_token
from agentreach.wire.credentials import is_loopback
from agentreach.wire.errors import ReachError


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


class ServiceSettings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="REACH_", env_ignore_empty=True)

    host: str = "127.0.0.1"
    port: int = Field(default=0, ge=0, le=65535)
    metrics_port: int = Field(default=0, ge=0, le=65535)
    # How others reach this replica, when not by `host` and `port`.
    advertise_host: str | None = None
    advertise_port: int | None = None

    # The registry, as HOST:PORT or several of them separated by commas.
    address: str = "127.0.0.1:7700"
    token: SecretStr | None = None
    token_file: Path | None = None

    ca_file: Path | None = None
    cert_file: Path | None = None
    key_file: Path | None = None
    mutual_tls: bool = False
    # The operator's word that something else, such as a service mesh, encrypts the traffic.
    network_encrypts: bool = False

    log_level: Literal["debug", "info", "warning", "error"] = "info"
    # A supervisor holds the other end of stdin, so that its death, even by SIGKILL, ends us.
    exit_with_stdin: bool = False

    @model_validator(mode="after")
    def _check_transport(self) -> Self:
        if (self.cert_file is None) != (self.key_file is None):
            raise ValueError("set both REACH_CERT_FILE and REACH_KEY_FILE, or neither")
        if self.mutual_tls and not (self.cert_file and self.ca_file):
            raise ValueError("REACH_MUTUAL_TLS needs REACH_CA_FILE and REACH_CERT_FILE")
        if not (is_loopback(self.host) or self.cert_file or self.network_encrypts):
            raise ValueError(
                f"refusing to listen on {self.host} without TLS; set REACH_CERT_FILE and "
                "REACH_KEY_FILE, or REACH_NETWORK_ENCRYPTS=true if the network encrypts traffic"
            )
        if self.host in ("0.0.0.0", "::") and not self.advertise_host:
            raise ValueError(f"REACH_HOST={self.host} needs REACH_ADVERTISE_HOST")
        return self

    @classmethod
    def from_environment(cls) -> Self:
        try:
            return cls()
        except SettingsError as error:
            raise ReachError("INVALID_ARGUMENT", str(error)) from None
        except ValidationError as error:
            problem = error.errors()[0]
            variable = "".join(f"REACH_{str(part).upper()}: " for part in problem["loc"][:1])
            message = problem["msg"].removeprefix("Value error, ")
            raise ReachError("INVALID_ARGUMENT", variable + message) from None

    @property
    def address_family(self) -> socket.AddressFamily:
        return socket.AF_INET6 if ":" in self.host else socket.AF_INET

    @property
    def tls(self) -> Tls | None:
        if self.ca_file is None and self.cert_file is None:
            return None
        return Tls(self.ca_file, self.cert_file, self.key_file)

    def read_token(self) -> str:
        """The file is read each time, because Kubernetes replaces it."""
        if self.token is not None:
            return self.token.get_secret_value()
        if self.token_file is None:
            message = "set REACH_TOKEN or REACH_TOKEN_FILE to a token with the service role"
            raise ReachError("INVALID_ARGUMENT", message)
        return read_token(self.token_file)
