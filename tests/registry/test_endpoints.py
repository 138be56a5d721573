"""The allow-list as a pure function: nothing is sent to these addresses."""

import pytest

from reach_model.endpoints import AllowList, Endpoint, parse
from tests.support.client import refused

OWN = [("10.0.0.5", 7700), ("registry.internal", 7701)]


@pytest.mark.parametrize(
    ("text", "endpoint"),
    [
        ("HTTP://Agent.Internal/run?a=1", Endpoint("http", "agent.internal", 80)),
        ("https://[::1]", Endpoint("https", "::1", 443)),
        ("grpcs://agent:9/", Endpoint("grpcs", "agent", 9)),
    ],
)
def test_an_endpoint_names_a_scheme_host_and_port(text, endpoint):
    assert parse(text) == endpoint


@pytest.mark.parametrize(
    "text",
    [
        *("", "agent:80", "file:///x", "http://", "http://a:0", "http://a:70000", "http://[::1"),
        *("grpc://agent", "grpc://agent:1/path", "http://u:p@a", "http://a\\b", "http://a\n"),
    ],
)
def test_anything_else_is_refused(text):
    with refused("INVALID_ARGUMENT"):
        parse(text)


@pytest.mark.parametrize(
    "ip",
    [
        *("169.254.169.254", "169.254.1.1", "100.100.100.200", "fd00:ec2::254", "fe80::1%eth0"),
        *("0.0.0.0", "::", "224.0.0.1", "ff02::1", "::ffff:169.254.169.254", "64:ff9b::a9fe:a9fe"),
    ],
)
@pytest.mark.parametrize("allow", [[], ["*"], ["0.0.0.0/0", "::/0"]])
def test_excluded_addresses_are_refused_even_by_a_wide_list(ip, allow):
    with refused("ENDPOINT_FORBIDDEN"):
        AllowList(allow).check("agent", ip, 80, OWN)


@pytest.mark.parametrize("ip", ["10.0.0.5", "::ffff:10.0.0.5", "127.0.0.1", "::1"])
def test_only_the_meshs_own_port_is_refused_on_its_host(ip):
    AllowList().check("agent", ip, 8301, OWN)
    with refused("ENDPOINT_FORBIDDEN", "own services"):
        AllowList().check("agent", ip, 7700, OWN)


def test_a_list_admits_only_its_networks_and_hosts():
    allowed = AllowList(["10.1.0.0/16", " *.Agents.example", "", "169.254.7.0/24"])
    for host, ip in [("a", "10.1.2.3"), ("a.agents.example.", "192.0.2.1"), ("a", "169.254.7.7")]:
        allowed.check(host, ip, 80, OWN)
    with refused("ENDPOINT_FORBIDDEN", "REACH_ENDPOINT_ALLOW"):
        allowed.check("a.agents.example.org", "10.2.0.1", 80, OWN)
    with refused("INVALID_ARGUMENT"):
        AllowList(["10.1.0.0/33"])
