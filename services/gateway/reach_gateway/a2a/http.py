"""Agent cards, and the way into the SDK's JSON-RPC dispatcher."""

import json
from importlib.metadata import version
from typing import Any
from urllib.parse import quote

import msgspec
from a2a import types
from a2a.server.routes.jsonrpc_dispatcher import JsonRpcDispatcher
from a2a.utils.errors import InvalidParamsError
from google.protobuf.json_format import MessageToDict
from starlette.requests import Request
from starlette.responses import Response

from agentreach.v1 import common_pb2
from reach_gateway.a2a.handler import Handler
from reach_gateway.mesh import Mesh
from reach_gateway.messages import PRIVATE, json_response, read_body
from reach_model.a2a_parts import JSON

MODES = ["text/plain", JSON]
SCHEMAS_EXTENSION = "urn:agent-reach:schemas:1"


async def card(request: Request, mesh: Mesh, token: str) -> Response:
    url = f"{_base_url(request)}/a2a"
    if (name := request.path_params.get("skill")) is not None:
        skill = await mesh.describe(name, token)
        made = _card(f"{url}/skills/{quote(name, safe='')}", [skill])
        made.name, made.description = skill.name, skill.description or skill.name
        made.version = skill.version or made.version
        if skill.input_schema_json:
            extension = made.capabilities.extensions.add(uri=SCHEMAS_EXTENSION)
            extension.params["input_schema_json"] = skill.input_schema_json
        return json_response(MessageToDict(made))
    skills = [each.skill async for each in mesh.listings(token)]
    return json_response(MessageToDict(_card(url, skills)))


async def call(request: Request, mesh: Mesh, token: str) -> Response:
    handler = Handler(mesh, token, request, _base_url(request))
    received = _Received(request, await read_body(request))
    response = await JsonRpcDispatcher(handler).handle_requests(received)
    response.headers.update(PRIVATE)
    return response


class _Received(Request):
    """The dispatcher would read a body of any size, and round its integers."""

    def __init__(self, request: Request, text: str) -> None:
        super().__init__(request.scope, request.receive)
        self._text = text

    async def json(self) -> Any:
        body = json.loads(self._text, parse_int=_exact_integer)
        try:
            msgspec.json.encode(body)  # An error may quote any part of it.
        except UnicodeEncodeError:
            raise InvalidParamsError("the body has half of a surrogate pair") from None
        return body


def _exact_integer(text: str) -> int:
    if len(text) > 300 or float(text) != int(text):
        message = (
            f"an integer is past 2^53, which A2A's data rounds; send it in an {JSON} text part"
        )
        raise InvalidParamsError(message, {"reason": "INVALID_INPUT"})
    return int(text)


def _base_url(request: Request) -> str:
    # Behind a proxy that ends TLS, an http:// link would have the token sent in the clear.
    secure = request.headers.get("x-forwarded-proto", "").lower().startswith("https")
    return f"{'https' if secure else request.url.scheme}://{request.url.netloc}"


def _card(url: str, skills: list[common_pb2.Skill]) -> types.AgentCard:
    bearer = types.HTTPAuthSecurityScheme(scheme="Bearer", bearer_format="JWT")
    return types.AgentCard(
        name="Agent-Reach",
        description="The skills of a mesh. Name one as `skill` in the message's metadata.",
        version=version("agent-reach-mesh"),
        supported_interfaces=[
            types.AgentInterface(url=url, protocol_binding="JSONRPC", protocol_version="1.0")
        ],
        capabilities=types.AgentCapabilities(streaming=True, push_notifications=False),
        security_schemes={"token": types.SecurityScheme(http_auth_security_scheme=bearer)},
        security_requirements=[types.SecurityRequirement(schemes={"token": types.StringList()})],
        default_input_modes=MODES,
        default_output_modes=MODES,
        skills=[
            types.AgentSkill(
                id=skill.name,
                name=skill.name,
                description=skill.description or skill.name,
                tags=skill.tags or [skill.category or "skill"],
                examples=[each.description for each in skill.examples if each.description],
            )
            for skill in skills
        ],
    )
