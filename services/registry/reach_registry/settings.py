"""The registry's own REACH_* variables."""

from pathlib import Path
from typing import Self

from pydantic import model_validator

from agentreach.wire.channels import Tls
from agentreach.wire.credentials import is_loopback
from reach_server.settings import ServiceSettings


class RegistrySettings(ServiceSettings):
    signing_key_file: Path
    # HOST:PORT of each member, separated by commas.
    etcd: str = ""
    etcd_prefix: str = "/agent-reach/"
    etcd_ca_file: Path | None = None
    etcd_cert_file: Path | None = None
    etcd_key_file: Path | None = None
    # Where the embedded store lives, when there is no etcd.
    data_dir: Path | None = None
    # CIDRs and host patterns, separated by commas.
    endpoint_allow: str = ""
    # For fetching issuers' keys: a CA besides the system's, and a token for Kubernetes' own API.
    jwks_ca_file: Path | None = None
    jwks_token_file: Path | None = None

    @model_validator(mode="after")
    def _check_store(self) -> Self:
        if not self.etcd_members and self.data_dir is None:
            raise ValueError("set REACH_ETCD, or REACH_DATA_DIR to use the embedded store")
        if (self.etcd_cert_file is None) != (self.etcd_key_file is None):
            raise ValueError("set both REACH_ETCD_CERT_FILE and REACH_ETCD_KEY_FILE, or neither")
        for member in self.etcd_members:
            host, _, port = member.rpartition(":")
            if not host or "/" in host or not port.isdecimal():
                raise ValueError(f"REACH_ETCD: {member!r} is not HOST:PORT")
            # Whoever can write to etcd can add a signing key.
            if not (is_loopback(host.strip("[]")) or self.etcd_tls or self.network_encrypts):
                raise ValueError(
                    f"refusing to reach etcd at {member} without TLS; set REACH_ETCD_CA_FILE, "
                    "or REACH_NETWORK_ENCRYPTS=true if the network encrypts traffic"
                )
        return self

    @property
    def etcd_members(self) -> list[str]:
        return self.etcd.replace(",", " ").split()

    @property
    def etcd_tls(self) -> Tls | None:
        if self.etcd_ca_file is None and self.etcd_cert_file is None:
            return None
        return Tls(self.etcd_ca_file, self.etcd_cert_file, self.etcd_key_file)
