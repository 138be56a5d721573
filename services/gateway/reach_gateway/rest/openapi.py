"""The OpenAPI description, derived from the endpoints and the protos so that it cannot drift."""

from collections.abc import Collection, Mapping, Sequence
from importlib.metadata import version
from typing import Any

from google.protobuf.descriptor import Descriptor, FieldDescriptor
from starlette.routing import compile_path

from agentreach.v1 import common_pb2, executor_pb2
from agentreach.wire.errors import ReachError
from reach_gateway.problems import problem
from reach_gateway.rest import agents
from reach_gateway.rest.endpoint import Endpoint
from reach_gateway.rest.reading import enum_words, is_map, json_fields, scalar_type

Json = dict[str, Any]

_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", dict: "object"}
_PUBLIC = {
    "/v1/discovery": "Where the registry is",
    "/v1/dispatch-keys": "The JWKS that verifies the dispatch tokens sent to endpoints",
}


def describe(groups: Mapping[str, Sequence[Endpoint]]) -> Json:
    schemas = _Schemas()
    paths: dict[str, Json] = {
        path: {"get": {"summary": summary, "security": [], "responses": {"200": _json({})}}}
        for path, summary in _PUBLIC.items()
    }
    for group, endpoints in groups.items():
        for endpoint in endpoints:
            operation = {"tags": [group], **_operation(endpoint, schemas)}
            paths.setdefault(compile_path(endpoint.path)[1], {})[endpoint.verb.lower()] = operation
    schemas.reference(executor_pb2.Event.DESCRIPTOR)
    example = problem(ReachError("NOT_FOUND", ""))
    members = {name: {"type": _TYPES[type(value)]} for name, value in example.items()}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Agent-Reach", "version": version("agent-reach-mesh")},
        "security": [{"token": []}],
        "paths": paths,
        "components": {
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
            "schemas": {"Problem": {"type": "object", "properties": members}, **schemas.named},
        },
    }


def _operation(endpoint: Endpoint, schemas: _Schemas) -> Json:
    request: Any = endpoint.rpc.DESCRIPTOR
    documented = endpoint.documented
    parameters = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        for name in endpoint.path_fields
    ]
    body = documented.get("requestBody")
    fields = schemas.object(request, endpoint.hidden)
    if endpoint.serve is agents.register:
        body = _json(_registration(schemas))
    elif endpoint.json_body:
        body = _json(fields | {"additionalProperties": False})
    else:
        parameters += [
            {"name": name, "in": "query", "schema": schema}
            for name, schema in fields["properties"].items()
        ]
    answer = documented.get("answer") or _json(schemas.reference(endpoint.answer_type))
    refusal = _json({"$ref": "#/components/schemas/Problem"}, "application/problem+json")
    words = [word for word in endpoint.path.split("/")[2:] if not word.startswith("{")]
    return {
        "operationId": "_".join([endpoint.verb.lower(), *words, *endpoint.path_fields[:1]]),
        "summary": endpoint.summary,
        "parameters": [*parameters, *documented.get("parameters", ())],
        **({"requestBody": body} if body else {}),
        "responses": {
            **{
                str(each): answer | {"description": "OK"}
                for each in documented.get("statuses", [200])
            },
            "default": refusal | {"description": "A refusal or a failure"},
        },
    }


def _registration(schemas: _Schemas) -> Json:
    agent = schemas.object(common_pb2.Agent.DESCRIPTOR, agents.SET_BY_THE_MESH)
    capability = schemas.object(common_pb2.Skill.DESCRIPTOR, ("name",))
    capability["properties"]["skill"] = {"type": "string"}
    agent["properties"] |= {
        "capabilities": {"type": "array", "items": capability},
        "status": {"enum": list(agents.STATUSES)},
        "metadata": {"type": "object"},
    }
    return agent | {"required": ["agent_id", "endpoint"]}


def _json(schema: Json, media_type: str = "application/json") -> Json:
    return {"description": "JSON", "content": {media_type: {"schema": schema}}}


class _Schemas:
    def __init__(self) -> None:
        self.named: dict[str, Json] = {}

    def reference(self, message: Descriptor) -> Json:
        if message.name not in self.named:
            self.named[message.name] = {}
            self.named[message.name] = self._as_shown(message)
        return {"$ref": f"#/components/schemas/{message.name}"}

    def object(self, message: Descriptor, hidden: Collection[str] = ()) -> Json:
        fields = json_fields(message).items()
        properties = {name: self._field(field) for name, field in fields if name not in hidden}
        return {"type": "object", "properties": properties}

    def _as_shown(self, message: Descriptor) -> Json:
        """Two answers are not shown field for field."""
        schema = self.object(message)
        properties = schema["properties"]
        if message.name == "SkillListing":
            del properties["skill"]
            properties |= self.object(common_pb2.Skill.DESCRIPTOR)["properties"]
        elif message.name == "PreviewResponse":
            reason = {"type": ["string", "null"]}
            properties |= {"left_out": properties["candidates"], "reason": reason}
        return schema

    def _field(self, field: FieldDescriptor) -> Json:
        if field.name.endswith("_json"):
            return {"description": "Any JSON value."}
        if is_map(field):
            return {"type": "object", "additionalProperties": {"type": "string"}}
        if field.message_type:
            single = self.reference(field.message_type)
        elif field.enum_type:
            single = {"enum": [*enum_words(field.enum_type), None]}
        else:
            single = {"type": _TYPES[scalar_type(field)]}
        if field.is_repeated:
            return {"type": "array", "items": single}
        return {"anyOf": [single, {"type": "null"}]} if field.has_presence else single
