"""Which addresses the mesh may connect to on an agent's word."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network
from urllib.parse import urlsplit

from agentreach.wire.errors import ReachError
from reach_model.patterns import matches_any

Address = IPv4Address | IPv6Address

MAX_ENDPOINT_CHARS = 2000
_DEFAULT_PORTS = {"http": 80, "https": 443, "grpc": None, "grpcs": None}
_EXCLUDED = {
    ip_network(network): what
    for what, networks in {
        "a cloud metadata address": (
            "169.254.169.254",
            "100.100.100.200",
            "168.63.129.16",
            "192.0.0.192",
            "fd00:ec2::254",
            "fd20:ce::254",
        ),
        "a link-local address": ("169.254.0.0/16", "fe80::/10"),
        "an unspecified address": ("0.0.0.0/8", "::"),
        "a multicast or broadcast address": ("224.0.0.0/4", "255.255.255.255", "ff00::/8"),
    }.items()
    for network in networks
}
# IPv4-mapped and NAT64: the last 32 bits are the IPv4 address that is reached.
_IPV4_INSIDE = (ip_network("::ffff:0:0/96"), ip_network("64:ff9b::/96"))


@dataclass(frozen=True, slots=True)
class Endpoint:
    scheme: str
    host: str
    port: int

    @property
    def is_ip(self) -> bool:
        return _address(self.host) is not None


def parse(endpoint: str) -> Endpoint:
    def invalid(why: object) -> ReachError:
        return ReachError("INVALID_ARGUMENT", f"the endpoint is not valid: {why}")

    if len(endpoint) > MAX_ENDPOINT_CHARS:
        raise invalid(f"it is over {MAX_ENDPOINT_CHARS:,} characters long")
    # URL parsers disagree about these, so the host that is checked might not be the one dialled.
    if not endpoint.isprintable() or " " in endpoint or "\\" in endpoint:
        raise invalid("it holds a space, a backslash or a control character")
    try:
        url = urlsplit(endpoint)
        port = url.port
    except ValueError as error:
        raise invalid(error) from None
    if "@" in url.netloc:
        raise invalid("it holds credentials, which everyone who lists the agent would see")
    if url.scheme not in _DEFAULT_PORTS or not url.hostname:
        raise invalid(f"{endpoint!r} is not an http://, https://, grpc:// or grpcs:// URL")
    if port is None:
        port = _DEFAULT_PORTS[url.scheme]
    if not port:
        raise invalid(f"{endpoint!r} needs a port from 1 to 65535")
    if url.scheme.startswith("grpc") and (url.path.strip("/") or url.query or url.fragment):
        raise invalid(f"{endpoint!r} must be {url.scheme}://HOST:PORT, with no path")
    return Endpoint(url.scheme, url.hostname, port)


class AllowList:
    """`allow` holds CIDRs and host patterns. Empty, it allows all but the excluded ranges.

    Only a CIDR that lies inside an excluded range opens it; nothing opens the mesh's own ports.
    """

    def __init__(self, allow: Sequence[str] = ()) -> None:
        self._networks: list[IPv4Network | IPv6Network] = []
        self._hosts: list[str] = []
        for entry in filter(None, map(str.strip, allow)):
            try:
                self._networks.append(ip_network(entry, strict=False))
            except ValueError:
                if "/" in entry or ":" in entry:
                    message = f"REACH_ENDPOINT_ALLOW: {entry!r} is not a CIDR or a host pattern"
                    raise ReachError("INVALID_ARGUMENT", message) from None
                self._hosts.append(_plain(entry))

    def check(self, host: str, ip: str, port: int, own: Collection[tuple[str, int]]) -> None:
        """`ip` is an address that `host` resolved to, and `own` is where the mesh listens."""
        if why := self._objection(host, _address(ip), port, own):
            raise ReachError("ENDPOINT_FORBIDDEN", f"the endpoint {host} port {port} is {why}")

    def _objection(
        self, host: str, address: Address | None, port: int, own: Collection[tuple[str, int]]
    ) -> str | None:
        if address is None:
            return "not an IP address"
        # A service that listens on every interface is also reached through loopback.
        if any(port == at and (address.is_loopback or address == _address(ip)) for ip, at in own):
            return "one of the mesh's own services"
        covering = [network for network in self._networks if address in network]
        for excluded, what in _EXCLUDED.items():
            if address in excluded and all(net.prefixlen < excluded.prefixlen for net in covering):
                return what
        restricted = self._networks or self._hosts
        if restricted and not covering and not matches_any(self._hosts, _plain(host)):
            return "outside REACH_ENDPOINT_ALLOW"
        return None


def _plain(host: str) -> str:
    return host.lower().removesuffix(".")


def _address(text: str) -> Address | None:
    try:
        address = ip_address(text.partition("%")[0])
    except ValueError:
        return None
    if any(address in network for network in _IPV4_INSIDE):
        return IPv4Address(address.packed[-4:])
    return address
