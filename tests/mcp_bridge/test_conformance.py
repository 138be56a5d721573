"""The official conformance suite, through a proxy that adds the token that it does not send."""

import asyncio
import json
from contextlib import asynccontextmanager

import aiohttp
import pytest
from aiohttp import web

from agent_reach_sdk import Agent, ReachError
from tools.programs import find

BOTH = {
    *("tools-list", "tools-call-simple-text", "tools-call-image", "tools-call-audio"),
    *("tools-call-embedded-resource", "tools-call-mixed-content", "tools-call-error"),
    *("tools-call-with-progress", "json-schema-2020-12"),
    *("dns-rebinding-protection", "server-sse-multiple-streams"),
}
IN_SCOPE = {
    "2025-11-25": {
        *BOTH,
        *("server-initialize", "server-session-lifecycle", "ping", "logging-set-level"),
        *("tools-call-with-logging", "tools-call-sampling", "tools-call-elicitation"),
    },
    "2026-07-28": {*BOTH, "server-stateless", "http-header-validation"},
}
# By the start of their names. docs/mcp.md gives the reasons.
OUT_OF_SCOPE = (
    *("resources-", "sep-2164-resource", "prompts-", "completion-", "caching"),
    *("server-sse-polling", "http-custom-header-", "elicitation-sep", "input-required-result-"),
)
TEXT = {"type": "text", "text": "This is a simple text response for testing."}
IMAGE = {"type": "image", "mimeType": "image/png", "data": "aGk="}
RESOURCE = {
    "type": "resource",
    "resource": {"uri": "test://a", "mimeType": "text/plain", "text": "a"},
}
CONTENT = {
    "test_image_content": [IMAGE],
    "test_audio_content": [{"type": "audio", "mimeType": "audio/wav", "data": "aGk="}],
    "test_embedded_resource": [RESOURCE],
    "test_multiple_content_types": [TEXT, IMAGE, RESOURCE],
}
STRING = {"type": "string"}
RICH_SCHEMA = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "type": "object",
    "$defs": {"address": {"$anchor": "addressDef", "type": "object"}},
    "properties": {"address": {"$ref": "#/$defs/address"}, "phone": STRING, "email": STRING},
    "allOf": [{"anyOf": [{"required": ["phone"]}, {"required": ["email"]}]}],
    "if": {"required": ["address"]},
    "then": {"required": ["phone"]},
    "else": {"required": ["email"]},
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def token(mesh):
    """The tools that the suite expects, as ordinary skills."""
    agent = Agent("specimens")

    def offer(name, handler, **fields):
        agent.skill(name, allowed_callers=["suite"], **fields)(handler)

    def fail():
        raise ReachError("SKILL_ERROR", "This tool intentionally returns an error for testing")

    def step(ctx):
        for done in (0, 0.5, 1):
            ctx.progress(done)
            ctx.emit(f"at {done}")
        return "done"

    def sample(ctx, prompt: str = "Hello"):
        return ctx.ask(prompt, schema=STRING | {"x-mcp-sampling": 100})

    def elicit(ctx, message: str = "Who are you?"):
        form = {"type": "object", "properties": {"username": STRING, "email": STRING}}
        return ctx.ask(message, schema=form)

    def giving(content):
        return lambda: {"content": content}

    for name, content in CONTENT.items():
        offer(name, giving(content), output_schema={"x-mcp-tool": {}})
    offer("test_simple_text", lambda: TEXT["text"])
    offer("json_schema_2020_12_tool", lambda **payload: "ok", input_schema=RICH_SCHEMA)
    offer("test_error_handling", fail)
    for name in ("test_tool_with_progress", "test_tool_with_logging", "test_logging_tool"):
        offer(name, step)
    for name in ("test_sampling", "test_missing_capability"):
        offer(name, sample)
    for name in ("test_elicitation", "test_streaming_elicitation"):
        offer(name, elicit)
    with agent.connect(mesh.address, token=mesh.admin_token):
        agent.register()
        yield mesh.token("suite")
        agent.close(drain_timeout=0)  # The suite leaves a question unanswered.


@asynccontextmanager
async def adding_token(gateway, token):
    async def forward(request):
        headers = request.headers.copy()
        headers["Authorization"] = f"Bearer {token}"
        body = await request.read()
        async with session.request(request.method, "/mcp", headers=headers, data=body) as answer:
            response = web.StreamResponse(status=answer.status, headers=answer.headers)
            await response.prepare(request)
            async for piece in answer.content.iter_any():
                await response.write(piece)
            return response

    runner = web.ServerRunner(web.Server(forward, handler_cancellation=True), shutdown_timeout=1)
    async with aiohttp.ClientSession(gateway) as session:
        await runner.setup()
        try:
            await web.TCPSite(runner, "127.0.0.1", 0).start()
            yield f"http://127.0.0.1:{runner.addresses[0][1]}/mcp"
        finally:
            await runner.cleanup()


def findings(folder):
    """Each scenario's checks. A folder is named server-SCENARIO-TIME."""
    return {
        path.parent.name.removeprefix("server-").rsplit("-", 6)[0]: json.loads(path.read_text())
        for path in folder.glob("*/checks.json")
    }


@pytest.mark.parametrize("revision", IN_SCOPE)
async def test_every_lifecycle_and_tools_scenario_passes(mesh, token, tmp_path, revision):
    program = find("mcp-conformance")
    async with adding_token(mesh.http_url, token) as url:
        options = ("--url", url, "--suite", "all", "--spec-version", revision, "-o", tmp_path)
        suite = await asyncio.create_subprocess_exec(program, "server", *options)
        await suite.wait()
    found = findings(tmp_path)
    assert {name for name in found if not name.startswith(OUT_OF_SCOPE)} == IN_SCOPE[revision]
    for scenario in IN_SCOPE[revision]:
        assert not [check for check in found[scenario] if check["status"] == "FAILURE"]
