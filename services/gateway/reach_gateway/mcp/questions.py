"""A task's questions as requests to an MCP client, and its replies as answers. Pure."""

from typing import Any

from mcp import MCPError, types
from mcp.types import methods
from mcp.types.version import LATEST_HANDSHAKE_VERSION
from pydantic import ValidationError

from agentreach.v1.executor_pb2 import Question
from agentreach.wire import jsontext
from agentreach.wire.errors import ReachError

# In a question's schema: the client's model is to answer, in at most this many tokens.
SAMPLING_KEYWORD = "x-mcp-sampling"
FIELD = "answer"  # of a form for a question that does not ask for an object

Request = types.ElicitRequest | types.CreateMessageRequest


def request_for(
    question: Question, client: types.ClientCapabilities | None, problem: str
) -> Request | None:
    """None if the client cannot show it. `problem` is why the last answer was refused."""
    schema = _schema(question)
    text = "\n\n".join(filter(None, (question.text, problem)))
    if type(tokens := schema.get(SAMPLING_KEYWORD)) is int:
        if not client or client.sampling is None:
            message = f"{question.asked_by!r} needs a client that offers sampling"
            needed: dict[str, Any] = {"requiredCapabilities": {"sampling": {}}}
            raise MCPError(types.MISSING_REQUIRED_CLIENT_CAPABILITY, message, needed)
        prompt = types.SamplingMessage(role="user", content=types.TextContent(text=text))
        asked = types.CreateMessageRequestParams(messages=[prompt], max_tokens=tokens)
        return types.CreateMessageRequest(params=asked)
    can = client.elicitation if client else None
    if can is None or (can.form is None and can.url is not None):
        return None
    form = {"type": "object", "properties": {FIELD: {"type": "string", **schema}}}
    form |= {"required": [FIELD]}
    if schema.get("type") == "object":
        form = {key: schema[key] for key in form if key in schema}
    try:
        params = {"mode": "form", "message": text, "requestedSchema": form}
        methods.parse_server_request("elicitation/create", LATEST_HANDSHAKE_VERSION, params)
    except ValidationError:  # A form has only flat fields.
        return None
    return types.ElicitRequest(params=types.ElicitRequestFormParams.model_validate(params))


def answer_in(reply: object, question: Question) -> str | None:
    """As JSON text, or None if the person declined."""
    if isinstance(reply, types.ElicitResult):
        if reply.action != "accept":
            return None
        content = reply.content or {}
        whole = _schema(question).get("type") == "object"
        return jsontext.dumps(content if whole else content.get(FIELD))
    if isinstance(text := getattr(reply, "content", None), types.TextContent):
        return jsontext.dumps(text.text)
    raise ReachError("INVALID_INPUT", "the reply holds no text")


def _schema(question: Question) -> dict[str, Any]:
    schema = jsontext.loads(question.schema_json or "{}", "schema")
    return schema if isinstance(schema, dict) else {}
