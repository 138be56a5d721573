"""Maps errors to and from gRPC statuses."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import grpc
from google.rpc import error_details_pb2, status_pb2

from agentreach.wire.errors import CODES, ReachError

DOMAIN = "agentreach"
DETAILS_KEY = "grpc-status-details-bin"
# The text is sent twice, once percent-encoded, and gRPC drops trailers over 8 KB.
MAX_STATUS_BYTES = 1400
HUNG_UP = (
    "it hung up; if it requires TLS, set REACH_CA_FILE, and for mutual TLS "
    "REACH_CERT_FILE and REACH_KEY_FILE to a valid certificate from its CA"
)

_REASONS_WITHOUT_INFO = {
    grpc.StatusCode.UNAVAILABLE: "UNAVAILABLE",
    grpc.StatusCode.DEADLINE_EXCEEDED: "UNAVAILABLE",
    grpc.StatusCode.CANCELLED: "UNAVAILABLE",
    grpc.StatusCode.UNAUTHENTICATED: "UNAUTHENTICATED",
    grpc.StatusCode.RESOURCE_EXHAUSTED: "TOO_LARGE",
}

# The first phrase that is in gRPC's account of a failed connection says what to check.
_CONNECTION_CAUSES = {
    "certificate has expired": "its certificate has expired",
    "CERTIFICATE_VERIFY_FAILED": "its certificate is not from a trusted CA; check REACH_CA_FILE",
    "Hostname Verification Check failed": "its certificate does not hold that host name",
    "WRONG_VERSION_NUMBER": "it does not speak TLS",
    "Failed to create security handshaker": (
        "REACH_CA_FILE is not PEM, or REACH_CERT_FILE and REACH_KEY_FILE are not a pair"
    ),
    # A server that refuses a client in the handshake does not say why.
    **dict.fromkeys(("Socket closed", "Connection reset", "Broken pipe"), HUNG_UP),
}


async def abort(context: grpc.aio.ServicerContext[Any, Any], error: ReachError) -> NoReturn:
    code = grpc.StatusCode[CODES.get(error.reason, "ABORTED")]
    message = error.message.encode(errors="replace")[:MAX_STATUS_BYTES].decode(errors="ignore")
    status = status_pb2.Status(code=code.value[0], message=message)
    status.details.add().Pack(
        error_details_pb2.ErrorInfo(reason=error.reason, domain=DOMAIN, metadata=error.details)
    )
    if error.retryable or error.retry_after_ms:
        retry = error_details_pb2.RetryInfo()
        retry.retry_delay.FromMilliseconds(error.retry_after_ms)
        status.details.add().Pack(retry)
    await context.abort(code, message, ((DETAILS_KEY, status.SerializeToString()),))


def from_rpc_error(failure: grpc.aio.AioRpcError, peer: str = "the mesh") -> ReachError:
    packed = (failure.trailing_metadata() or grpc.aio.Metadata()).get(DETAILS_KEY)
    if not isinstance(packed, bytes):
        reason = _REASONS_WITHOUT_INFO.get(failure.code(), "INTERNAL")
        # grpc.aio says this when a write meets the end of its stream, whatever ended it.
        if reason == "UNAVAILABLE" or failure.details() == "Internal error from Core":
            message = f"cannot reach {peer}: {_explained(failure.details() or '')}"
            return ReachError("UNAVAILABLE", message, retryable=True)
        return ReachError(reason, f"{peer} answered {failure.code().name}: {failure.details()}")
    status = status_pb2.Status.FromString(packed)
    info, retry = error_details_pb2.ErrorInfo(reason="INTERNAL"), error_details_pb2.RetryInfo()
    retryable = False
    for detail in status.details:
        detail.Unpack(info)
        retryable |= detail.Unpack(retry)
    return ReachError(
        info.reason,
        status.message,
        details=info.metadata,
        retryable=retryable,
        retry_after_ms=retry.retry_delay.ToMilliseconds(),
    )


def _explained(details: str) -> str:
    if not details.startswith("failed to connect"):
        return details
    return next((cause for sign, cause in _CONNECTION_CAUSES.items() if sign in details), details)


@contextmanager
def reach_errors(peer: str = "the mesh") -> Iterator[None]:
    """Turns the gRPC failures of a block into ReachError."""
    try:
        yield
    except grpc.aio.AioRpcError as failure:
        raise from_rpc_error(failure, peer) from None
