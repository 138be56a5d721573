"""The HTTP endpoints. Each translates to an RPC that is made with the caller's own token."""

import msgspec
from fastapi import FastAPI, Request, Response

from agentreach.v1 import router_pb2
from agentreach.v1.router_pb2_grpc import RouterServiceStub
from agentreach.wire.status import reach_errors
from reach_gateway.messages import caller_metadata, json_response, json_text, read_body
from reach_gateway.problems import answer_errors_as_problems
from reach_gateway.settings import GatewaySettings
from reach_model.plain import plain_preview
from reach_server.view import RegistryView

RPC_TIMEOUT_S = 10.0


class PreviewBody(msgspec.Struct, forbid_unknown_fields=True):
    skill: str
    source: str | None = None
    version: str | None = None
    context: msgspec.Raw = msgspec.Raw()
    payload: msgspec.Raw = msgspec.Raw()


def create_app(settings: GatewaySettings, view: RegistryView) -> FastAPI:
    # FastAPI's own documentation pages load their scripts from a CDN.
    app = FastAPI(title="Agent-Reach", openapi_url=None, redirect_slashes=False)
    answer_errors_as_problems(app)

    @app.get("/v1/discovery")
    async def discovery() -> Response:
        address = settings.public_address or settings.address
        return json_response({"address": address, "tls": settings.tls is not None})

    @app.post("/v1/route/preview")
    async def preview(request: Request) -> Response:
        metadata = await caller_metadata(request, view.authenticator)
        body = await read_body(request, PreviewBody)
        question = router_pb2.PreviewRequest(
            source=body.source or "",
            skill=body.skill,
            version=body.version or "",
            context_json=json_text(body.context),
            payload_json=json_text(body.payload),
        )
        router = RouterServiceStub(view.peers.pick("router"))
        with reach_errors("the router"):
            answer = await router.Preview(question, metadata=metadata, timeout=RPC_TIMEOUT_S)
        return json_response(plain_preview(answer))

    return app
