"""Neither bridge sends a secret in the clear. Every way to connect is replaced here."""

import httpx2
import pytest

from agentreach.wire.errors import ReachError
from reach_agents.a2a.remote import find
from reach_cli.commands import attach_mcp

KEY = ["X-Key: hunter2"]


class WouldConnectError(Exception):
    pass


def stop(*_):
    raise WouldConnectError


@pytest.fixture
def attach(monkeypatch):
    monkeypatch.setattr(attach_mcp, "find_target", lambda: None)
    monkeypatch.setattr(attach_mcp, "connect", stop)
    return lambda url, header: attach_mcp.attach_mcp([url], header=header)


@pytest.mark.parametrize(
    ("url", "header"),
    [
        ("http://tools.invalid/mcp", KEY),
        ("HTTP://tools.invalid/mcp?key=hunter2", KEY),
        ("http://localhost@tools.invalid/mcp", KEY),
        ("http://ann:hunter2@tools.invalid/mcp", None),
    ],
)
async def test_a_secret_for_plain_http_is_refused_before_connecting(attach, url, header):
    with pytest.raises(ReachError, match="only over https:// or on loopback") as raised:
        await attach(url, header)
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    ("url", "header"),
    [
        ("https://tools.invalid/mcp", KEY),
        ("http://localhost/mcp", KEY),
        ("http://[::1]/mcp", KEY),
        ("http://tools.invalid/mcp", None),
    ],
)
async def test_https_loopback_and_urls_without_secrets_are_accepted(attach, url, header):
    with pytest.raises(WouldConnectError):
        await attach(url, header)


@pytest.mark.parametrize(
    "urls", [("http://agent.invalid",), ("https://agent.invalid", "http://agent.invalid")]
)
async def test_an_a2a_token_follows_the_same_rule(urls):
    headers = {"Authorization": "Bearer hunter2"}
    async with httpx2.AsyncClient(headers=headers, transport=httpx2.MockTransport(stop)) as http:
        with pytest.raises(ReachError, match="a token is sent only over https://"):
            await find(http, *urls)
