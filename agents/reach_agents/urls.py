"""Checks the URL of a server that is being attached."""

import httpx2

from agentreach.wire.credentials import is_loopback
from agentreach.wire.errors import ReachError


def origin_of(url: str) -> tuple[str, str, int] | None:
    """Parsed by the library that will connect, so that the two cannot disagree."""
    try:
        parsed = httpx2.URL(url)
    except httpx2.InvalidURL:
        return None
    default_port = {"http": 80, "https": 443}.get(parsed.scheme)
    if not (default_port and parsed.host):
        return None
    return parsed.scheme, parsed.host, parsed.port or default_port


def check_url(url: str, secret: str) -> None:
    """`secret` names what is sent with each request, if anything is."""
    if (origin := origin_of(url)) is None:
        raise ReachError("INVALID_ARGUMENT", f"{url!r} is not an http:// or https:// URL")
    scheme, host, _ = origin
    if httpx2.URL(url).userinfo:  # It becomes an Authorization header.
        secret = secret or "a login in the URL"
    if secret and scheme == "http" and not is_loopback(host):
        message = f"{secret} is sent only over https:// or on loopback, not to http://{host}"
        raise ReachError("INVALID_ARGUMENT", message)
