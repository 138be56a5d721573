"""Errors as problem+json (RFC 9457), with the same reasons as over gRPC."""

import math
from collections.abc import Mapping
from http import HTTPStatus

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from agentreach.wire.errors import CODES, ReachError
from reach_gateway.messages import json_response

_STATUS_BY_CODE = {
    "INVALID_ARGUMENT": HTTPStatus.BAD_REQUEST,
    "FAILED_PRECONDITION": HTTPStatus.BAD_REQUEST,
    "UNAUTHENTICATED": HTTPStatus.UNAUTHORIZED,
    "PERMISSION_DENIED": HTTPStatus.FORBIDDEN,
    "NOT_FOUND": HTTPStatus.NOT_FOUND,
    "ALREADY_EXISTS": HTTPStatus.CONFLICT,
    "ABORTED": HTTPStatus.CONFLICT,
    "CANCELLED": HTTPStatus.CONFLICT,
    "RESOURCE_EXHAUSTED": HTTPStatus.TOO_MANY_REQUESTS,
    "INTERNAL": HTTPStatus.INTERNAL_SERVER_ERROR,
    "UNAVAILABLE": HTTPStatus.SERVICE_UNAVAILABLE,
    "DEADLINE_EXCEEDED": HTTPStatus.GATEWAY_TIMEOUT,
}


def status_of(reason: str) -> HTTPStatus:
    if reason == "TOO_LARGE":
        return HTTPStatus.REQUEST_ENTITY_TOO_LARGE
    return _STATUS_BY_CODE[CODES.get(reason, "ABORTED")]


def answer_errors_as_problems(app: FastAPI) -> None:
    @app.exception_handler(ReachError)
    async def refused(request: Request, error: ReachError) -> Response:
        headers = {}
        if error.reason == "UNAUTHENTICATED":
            headers["WWW-Authenticate"] = "Bearer"
        if error.retry_after_ms:
            headers["Retry-After"] = str(math.ceil(error.retry_after_ms / 1000))
        return _problem(error, status_of(error.reason), headers)

    @app.exception_handler(HTTPException)
    async def no_such_endpoint(request: Request, failure: HTTPException) -> Response:
        status = HTTPStatus(failure.status_code)
        reason = "NOT_FOUND" if status is HTTPStatus.NOT_FOUND else "INVALID_ARGUMENT"
        message = f"{request.method} {request.scope['path']}: {failure.detail}"
        return _problem(ReachError(reason, message), status, failure.headers)

    @app.exception_handler(Exception)
    async def bug(request: Request, failure: Exception) -> Response:
        error = ReachError("INTERNAL", "the request failed inside the gateway; its log says why")
        return await refused(request, error)


def _problem(error: ReachError, status: HTTPStatus, headers: Mapping[str, str] | None) -> Response:
    problem = {
        "title": status.phrase,
        "status": status.value,
        "reason": error.reason,
        "detail": error.message,
        "details": error.details,
        "retryable": error.retryable,
    }
    return json_response(problem, status, headers, "application/problem+json")
