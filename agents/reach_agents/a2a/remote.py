"""Finds an A2A agent by its card, and offers its skills."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import httpx2
from a2a.client import A2ACardResolver, Client, ClientConfig, ClientFactory
from a2a.types import AgentCard, AgentSkill
from a2a.utils.errors import A2AError

from agent_reach_sdk import AsyncAgent, AsyncTaskContext, ReachError
from reach_agents.a2a.call import Call
from reach_agents.urls import check_url, origin_of

BINDINGS = ["JSONRPC", "HTTP+JSON"]
CONNECT_TIMEOUT_S = 10.0
CARD_TIMEOUT_S = 30.0


@dataclass(frozen=True)
class Remote:
    card: AgentCard
    client: Client


def http_client(token: str) -> httpx2.AsyncClient:
    """`token` is the remote agent's own. The mesh's never comes here."""
    return httpx2.AsyncClient(
        headers={"Authorization": f"Bearer {token}"} if token else {},
        timeout=httpx2.Timeout(None, connect=CONNECT_TIMEOUT_S),  # The mesh bounds each task.
        # A reused connection that has gone stale would look like a write that was cut off.
        limits=httpx2.Limits(max_connections=None, max_keepalive_connections=0),
        follow_redirects=False,
    )


async def find(http: httpx2.AsyncClient, url: str, endpoint: str = "") -> Remote:
    """Calls go only to where the card came from, or to `endpoint`."""
    for given in filter(None, (url, endpoint)):
        check_url(given, "a token" if "authorization" in http.headers else "")
    is_card = urlsplit(url).path.endswith(".json")
    resolver = A2ACardResolver(http, url, "") if is_card else A2ACardResolver(http, url)
    try:
        card = await resolver.get_agent_card(http_kwargs={"timeout": CARD_TIMEOUT_S})
    except A2AError as error:
        raise ReachError("UNAVAILABLE", str(error).partition("\n")[0]) from None
    usable = [each for each in card.supported_interfaces if each.protocol_binding in BINDINGS]
    if not usable:
        raise _invalid(f"the card offers neither {' nor '.join(BINDINGS)}")
    if endpoint:
        chosen = [each for each in usable if each.url == endpoint] or usable[:1]
        chosen[0].url = endpoint
    elif not (chosen := [each for each in usable if origin_of(each.url) == origin_of(url)]):
        raise _invalid(
            f"the card sends calls to {usable[0].url[:300]!r}, which is not where it came from; "
            "pass --endpoint with the URL that you trust"
        )
    trusted = AgentCard(supported_interfaces=chosen)
    card.ClearField("supported_interfaces")
    card.MergeFrom(trusted)
    config = ClientConfig(httpx_client=http, supported_protocol_bindings=BINDINGS)
    try:
        return Remote(card, ClientFactory(config).create(card))
    except ValueError:
        raise _invalid("the card offers no version of A2A that is supported") from None


def offer(
    agent: AsyncAgent,
    remote: Remote,
    prefix: str,
    read_only: Collection[str],
    idempotent: Collection[str],
) -> None:
    known = [skill.id for skill in remote.card.skills]
    if not known:
        raise _invalid("the card lists no skills")
    if unknown := {*read_only, *idempotent} - {*known, "*"}:
        raise _invalid(f"the card has no skill {min(unknown)!r}; it has {', '.join(known):.1000}")
    for skill in remote.card.skills:
        reads, repeats = (not {skill.id, "*"}.isdisjoint(each) for each in (read_only, idempotent))
        agent.skill(
            prefix + skill.id,
            description=skill.description or skill.name,
            tags=list(skill.tags),
            examples=list(skill.examples),
            scope="read_only" if reads else "write",
            idempotent=repeats,
        )(_handler(remote, skill, repeatable=reads or repeats))


def _handler(remote: Remote, skill: AgentSkill, *, repeatable: bool) -> Any:
    async def run(ctx: AsyncTaskContext, text: str = "", data: Any = None) -> dict[str, Any]:
        call = Call(ctx, remote.client, skill.id, remote.card.capabilities.streaming, repeatable)
        return await call.run(text, data)

    return run


def _invalid(message: str) -> ReachError:
    return ReachError("INVALID_ARGUMENT", message)
