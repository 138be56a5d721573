"""One HTTP endpoint: which RPC it makes, and how the two are translated."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from google.protobuf.descriptor import Descriptor
from google.protobuf.message import Message
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import compile_path

from agentreach.wire.errors import ReachError
from reach_gateway.mesh import METHODS, RPC_TIMEOUT_S, Mesh
from reach_gateway.messages import json_response, read_body
from reach_gateway.rest.reading import fill, fill_from_url, members_of
from reach_model.plain import plain


@dataclass(frozen=True)
class Exchange:
    http: Request
    token: str
    mesh: Mesh
    endpoint: Endpoint

    async def request(self) -> Any:
        """The RPC's request: from the path, and from the body of a POST or else the query."""
        endpoint, http = self.endpoint, self.http
        request = endpoint.rpc(**endpoint.defaults, **endpoint.fixed)
        if endpoint.json_body:
            if http.query_params:
                raise ReachError("INVALID_ARGUMENT", "send the fields in the body, not in the URL")
            fill(request, members_of(await read_body(http) or "{}"), endpoint.hidden)
        else:
            fill_from_url(request, http.query_params.multi_items(), endpoint.hidden)
        fill_from_url(request, http.path_params.items())
        return request

    async def answer(self, request: Message) -> Response:
        endpoint = self.endpoint
        response = await self.mesh.call(request, self.token, endpoint.timeout_s)
        return json_response(endpoint.show(getattr(response, endpoint.part or "_", response)))


async def pass_on(exchange: Exchange) -> Response:
    return await exchange.answer(await exchange.request())


@dataclass(frozen=True)
class Endpoint:
    verb: str
    path: str
    summary: str
    rpc: type[Message]
    part: str = ""  # answer with this field of the response, rather than all of it
    show: Callable[[Any], object] = plain
    serve: Callable[[Exchange], Awaitable[Response]] = pass_on
    fixed: Mapping[str, object] = field(default_factory=dict)
    defaults: Mapping[str, object] = field(default_factory=dict)
    left_out: tuple[str, ...] = ()  # fields of the request that this endpoint does not take
    timeout_s: float = RPC_TIMEOUT_S
    # Where it differs from what the RPC implies: parts of its OpenAPI operation.
    documented: Mapping[str, Any] = field(default_factory=dict)

    @cached_property
    def path_fields(self) -> tuple[str, ...]:
        return tuple(compile_path(self.path)[2])

    @cached_property
    def hidden(self) -> frozenset[str]:
        return frozenset((*self.path_fields, *self.fixed, *self.left_out))

    @cached_property
    def json_body(self) -> bool:
        return self.verb == "POST" and "requestBody" not in self.documented

    @property
    def answer_type(self) -> Descriptor:
        response: Any = METHODS[self.rpc.DESCRIPTOR.name][1].output_type
        return response.fields_by_name[self.part].message_type if self.part else response  # type: ignore[no-any-return]
