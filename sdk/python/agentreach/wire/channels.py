"""Channel and server options, which only work as a pair, and the credentials of a call."""

from dataclasses import dataclass
from pathlib import Path

import grpc

from agentreach.wire.errors import ReachError
from agentreach.wire.limits import KIB, MAX_MESSAGE_BYTES

Metadata = tuple[tuple[str, str], ...]

# Names the replica that the registry should relay a call to.
REPLICA_HEADER = "reach-replica"

# A sender that hears nothing pings, and on a slow link the ping times out behind its own data.
# A receiver speaks after each half of this window. gRPC adds up to 1 MiB for a large message.
_WINDOW_BYTES = 256 * KIB

_BOTH_ENDS: list[tuple[str, int]] = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.keepalive_timeout_ms", 5_000),
    # This one, not keepalive_timeout_ms, decides when a frozen peer is dropped.
    ("grpc.http2.ping_timeout_ms", 5_000),
    ("grpc.http2.max_pings_without_data", 0),
    # Tuning the window takes a ping each way for every lone message, such as a heartbeat.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", _WINDOW_BYTES),
    ("grpc.http2.max_frame_size", _WINDOW_BYTES),
]
CLIENT_OPTIONS = [
    *_BOTH_ENDS,
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1_000),
    # Otherwise even loopback traffic follows http_proxy.
    ("grpc.enable_http_proxy", 0),
    # Otherwise a new channel inherits the back-off of an old one to the same address.
    ("grpc.use_local_subchannel_pool", 1),
]
SERVER_OPTIONS = [
    *_BOTH_ENDS,
    # Later than the client's ping, which then serves both ends.
    ("grpc.keepalive_time_ms", 11_000),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
    # Otherwise a second server shares a port that is in use, without an error.
    ("grpc.so_reuseport", 0),
]


def read_secret(path: Path | str, what: str) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        message = f"cannot read the {what} {path}: {error.strerror}"
        raise ReachError("INVALID_ARGUMENT", message) from None


def read_token(path: Path | str) -> str:
    return read_secret(path, "token file").decode("utf-8-sig", errors="replace").strip()


@dataclass(frozen=True)
class Tls:
    """PEM files. Without a CA the system's roots are used; a certificate makes it mutual."""

    ca_file: Path | None = None
    cert_file: Path | None = None
    key_file: Path | None = None

    def read(self) -> tuple[bytes | None, bytes | None, bytes | None]:
        """Returns the CA, the key and the certificate."""
        return (
            read_secret(self.ca_file, "CA file") if self.ca_file else None,
            read_secret(self.key_file, "key file") if self.key_file else None,
            read_secret(self.cert_file, "certificate file") if self.cert_file else None,
        )


def open_channel(address: str, tls: Tls | None, server_name: str = "") -> grpc.aio.Channel:
    """The certificate must hold `server_name` if there is one, else the host in `address`."""
    if tls is None:
        return grpc.aio.insecure_channel(address, CLIENT_OPTIONS)
    credentials = grpc.ssl_channel_credentials(*tls.read())
    named = [("grpc.ssl_target_name_override", server_name)] if server_name else []
    return grpc.aio.secure_channel(address, credentials, [*CLIENT_OPTIONS, *named])


def bearer(token: str) -> Metadata:
    return (("authorization", f"Bearer {token}"),)
