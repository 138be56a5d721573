"""Registers an agent that has an endpoint, from its JSON description."""

import hashlib

import msgspec
from starlette.responses import Response

from agentreach.v1 import registry_pb2
from agentreach.wire.errors import ReachError
from reach_gateway.messages import json_response, read_body
from reach_gateway.rest.endpoint import Exchange
from reach_gateway.rest.reading import fill, items_of, members_of
from reach_model.plain import plain

SET_BY_THE_MESH = ("lease_ms", "registered_at_ms", "drained")
STATUSES = {"active": False, "inactive": True, "draining": True}  # whether it is not ready


async def register(exchange: Exchange) -> Response:
    request = registry_pb2.RegisterRequest()
    agent, members = request.agent, members_of(await read_body(exchange.http))
    for index, capability in enumerate(
        items_of(members.pop("capabilities", msgspec.Raw(b"[]")), "capabilities")
    ):
        fields = members_of(capability, f"capability {index}")
        if "skill" in fields and "name" not in fields:
            fields["name"] = fields.pop("skill")
        fill(agent.skills.add(), fields, path=f"capabilities.{index}.")
    agent.not_ready = _is_not_ready(members.pop("status", msgspec.Raw(b'"active"')))
    fill(agent, members, SET_BY_THE_MESH)
    if not agent.endpoint:
        raise ReachError("INVALID_ARGUMENT", "an agent that registers over HTTP needs an endpoint")
    # So that a restarted service replaces its registration rather than doubling it.
    agent.instance_id = (
        agent.instance_id or hashlib.sha256(agent.endpoint.encode()).hexdigest()[:32]
    )
    return json_response(plain(await exchange.mesh.call(request, exchange.token)))


def _is_not_ready(status: msgspec.Raw) -> bool:
    word = bytes(status).decode().strip('"').lower()
    if word not in STATUSES:
        raise ReachError("INVALID_ARGUMENT", f"status must be one of {', '.join(STATUSES)}")
    return STATUSES[word]
