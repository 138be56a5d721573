"""Errors as problem+json (RFC 9457), with the same reasons as over gRPC."""

import math
from collections.abc import Mapping
from http import HTTPStatus

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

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
    "DATA_LOSS": HTTPStatus.UNPROCESSABLE_ENTITY,
    "UNAVAILABLE": HTTPStatus.SERVICE_UNAVAILABLE,
    "DEADLINE_EXCEEDED": HTTPStatus.GATEWAY_TIMEOUT,
}


def status_of(reason: str) -> HTTPStatus:
    if reason == "TOO_LARGE":
        return HTTPStatus.REQUEST_ENTITY_TOO_LARGE
    return _STATUS_BY_CODE[CODES.get(reason, "ABORTED")]


def problem(error: ReachError, status: HTTPStatus | None = None) -> dict[str, object]:
    status = status or status_of(error.reason)
    return {
        "title": status.phrase,
        "status": status.value,
        "reason": error.reason,
        "detail": error.message,
        "details": error.details,
        "retryable": error.retryable,
    }


def problem_response(
    error: ReachError, status: HTTPStatus | None = None, headers: Mapping[str, str] | None = None
) -> Response:
    status, headers = status or status_of(error.reason), dict(headers or {})
    if error.reason == "UNAUTHENTICATED":
        headers["WWW-Authenticate"] = "Bearer"
    if error.retry_after_ms:
        headers["Retry-After"] = str(math.ceil(error.retry_after_ms / 1000))
    return json_response(problem(error, status), status, headers, "application/problem+json")


async def answer_error(request: Request, failure: Exception) -> Response:
    if isinstance(failure, ReachError):
        return problem_response(failure)
    if isinstance(failure, HTTPException):
        status = HTTPStatus(failure.status_code)
        reason = "NOT_FOUND" if status is HTTPStatus.NOT_FOUND else "INVALID_ARGUMENT"
        message = f"{request.method} {request.scope['path']}: {failure.detail}"
        return problem_response(ReachError(reason, message), status, failure.headers)
    message = "the request failed inside the gateway; its log says why"
    return problem_response(ReachError("INTERNAL", message))
