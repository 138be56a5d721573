"""Finds the mesh, the token and the TLS settings that a client should use."""

import ipaddress
import os
import re
import shlex
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from urllib.parse import quote, urlsplit

from agentreach.wire import jsontext
from agentreach.wire.channels import Tls, read_token
from agentreach.wire.errors import ReachError
from agentreach.wire.status import HUNG_UP

DISCOVERY_TIMEOUT_S = 5
MAX_DISCOVERY_BYTES = 64 * 1024

_ADDRESS = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9._-]+)):([0-9]{1,5})")
_TOKEN = re.compile(r"[!-~]+")
_TRUE = ("1", "true", "t", "yes", "y", "on")


@dataclass(frozen=True)
class Target:
    """The registry's HOST:PORT. `token()` reads its source afresh, and raises if there is none."""

    address: str
    tls: Tls | None
    token: Callable[[], str] = field(repr=False)

    def tls_for(self, address: str) -> Tls | None:
        """The settings for another service of the same mesh."""
        return self.tls or _tls_for(address)


def find_target(address: str | None = None, token: str | None = None) -> Target:
    """Takes the arguments, else the REACH_* variables, else a stored login or `reach dev`.

    Blocks while it asks a gateway, if the address is an http(s):// URL.
    """
    address = (
        address or _variable("REACH_ADDRESS") or _live_dev().get("REACH_ADDRESS", "")
    ).strip()
    if not address:
        message = "no mesh is running here; start one with `reach dev`, or set REACH_ADDRESS"
        raise ReachError("UNAVAILABLE", message)
    needs_tls = False
    if address.lower().startswith(("http://", "https://")):
        address, needs_tls = _ask_gateway(address)
    tls = _tls_for(address) or (Tls() if needs_tls else None)
    was_dev = _is_at(_live_dev(), address)
    return Target(address, tls, partial(_find_token, address, token, was_dev=was_dev))


def dev_dir() -> Path:
    return Path(_variable("REACH_DEV_DIR") or Path.home() / ".agent-reach" / "dev").expanduser()


def save_login(address: str, token: str) -> None:
    """Keeps the token for the registry at HOST:PORT, in a file that only its owner can read."""
    path, token = _login_file(address), _checked(token, "the token")
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as draft:
        draft.write(token)
    Path(draft.name).replace(path)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip()


def _host_and_port(address: str) -> tuple[str, int]:
    found = _ADDRESS.fullmatch(address.lower())
    if not found or not 0 < int(found[3]) < 65536:
        message = f"the address {address!r} is neither HOST:PORT nor an http(s):// URL"
        raise ReachError("INVALID_ARGUMENT", message)
    host = found[1] or found[2]
    return "127.0.0.1" if host == "localhost" else host, int(found[3])


def _configured_tls() -> Tls | None:
    ca, cert, key = (_variable(f"REACH_{name}_FILE") for name in ("CA", "CERT", "KEY"))
    if bool(cert) != bool(key):
        message = "set both REACH_CERT_FILE and REACH_KEY_FILE, or neither"
        raise ReachError("INVALID_ARGUMENT", message)
    return Tls(*(Path(name) if name else None for name in (ca, cert, key))) if ca or cert else None


def is_private(host: str) -> bool:
    """Whether clear text to this host is safe from others."""
    return is_loopback(host) or _variable("REACH_NETWORK_ENCRYPTS").lower() in _TRUE


def _tls_for(address: str) -> Tls | None:
    host, _ = _host_and_port(address)
    return _configured_tls() or (None if is_private(host) else Tls())


def _ask_gateway(url: str) -> tuple[str, bool]:
    # Imported here because they would slow every start down.
    import http.client
    import ssl
    import urllib.error
    import urllib.request

    tls = _configured_tls() or Tls()
    try:
        parts = urlsplit(url)
        host = parts.hostname or ""
        handlers: list[urllib.request.BaseHandler] = []
        if is_loopback(host):
            handlers.append(urllib.request.ProxyHandler({}))
        if parts.scheme == "https":
            context = ssl.create_default_context(cafile=tls.ca_file)
            if tls.cert_file:
                context.load_cert_chain(tls.cert_file, tls.key_file)
            handlers.append(urllib.request.HTTPSHandler(context=context))
        opener = urllib.request.build_opener(*handlers)
        with opener.open(f"{url.rstrip('/')}/v1/discovery", timeout=DISCOVERY_TIMEOUT_S) as reply:
            answer = jsontext.loads(reply.read(MAX_DISCOVERY_BYTES).decode())
        address, needs_tls = str(answer["address"]), bool(answer.get("tls"))
    except OSError as error:
        cause = error.reason if isinstance(error, urllib.error.URLError) else error
        if isinstance(cause, ssl.SSLCertVerificationError):
            cause = f"its certificate is not trusted ({cause.verify_message}); check REACH_CA_FILE"
        elif isinstance(cause, ConnectionResetError | BrokenPipeError | ssl.SSLEOFError):
            cause = HUNG_UP
        message = f"cannot reach the gateway at {url}: {cause}"
        raise ReachError("UNAVAILABLE", message, retryable=True) from None
    except ReachError, ValueError, KeyError, TypeError, http.client.HTTPException:
        message = (
            f"{url} is not an Agent-Reach gateway; give a registry as HOST:PORT, without http://"
        )
        raise ReachError("INVALID_ARGUMENT", message) from None
    # Anyone on the path could have written this answer, naming a host with a valid certificate.
    authentic = parts.scheme == "https" or tls.ca_file or is_private(host)
    if not authentic and _host_and_port(address)[0] != host:
        message = f"{url} names another host, {address}, in clear text; use https:// or HOST:PORT"
        raise ReachError("INVALID_ARGUMENT", message)
    return address, needs_tls


def _find_token(address: str, given: str | None, *, was_dev: bool) -> str:
    if given is not None:
        return _checked(given, "the token")
    dev = _live_dev()
    is_dev = _is_at(dev, address)
    # A shell that has sourced the dev mesh's `env` may go on to name another mesh.
    if (token := _variable("REACH_TOKEN")) and (is_dev or token != dev.get("REACH_TOKEN")):
        return _checked(token, "REACH_TOKEN")
    login = _login_file(address)
    if path := _variable("REACH_TOKEN_FILE") or (login.exists() and str(login)):
        return _checked(read_token(path), f"the token file {path}")
    if is_dev:
        return dev["REACH_TOKEN"]
    if was_dev:
        raise ReachError("UNAVAILABLE", f"`reach dev` at {address} is not running", retryable=True)
    raise ReachError(
        "UNAUTHENTICATED",
        f"no token for the mesh at {address}, and it is not a running `reach dev`; "
        "set REACH_TOKEN or REACH_TOKEN_FILE, or run `reach login`",
    )


def _is_at(dev: dict[str, str], address: str) -> bool:
    return bool(dev) and _host_and_port(dev["REACH_ADDRESS"]) == _host_and_port(address)


def _checked(token: str, source: str) -> str:
    if not _TOKEN.fullmatch(token := token.strip()):
        raise ReachError("UNAUTHENTICATED", f"{source} must be one word of ASCII characters")
    return token


def _login_file(address: str) -> Path:
    host, port = _host_and_port(address)
    return Path.home() / ".agent-reach" / "logins" / quote(f"{host}:{port}", safe="")


def _live_dev() -> dict[str, str]:
    """The variables of the local `reach dev`, or none unless it is running.

    After SIGKILL its file stays behind, and anyone may have taken its port.
    """
    try:
        words = shlex.split((dev_dir() / "env").read_text(), comments=True)
        if not _is_locked(dev_dir() / "lock"):
            return {}
    except OSError, ValueError:
        return {}
    found = dict(word.split("=", 1) for word in words if "=" in word)
    return found if {"REACH_ADDRESS", "REACH_TOKEN"} <= found.keys() else {}


def _is_locked(path: Path) -> bool:
    import fcntl  # Absent on Windows, where clients run too.

    with path.open("rb") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False
