"""The one error type, and the stable reasons that it carries."""

from collections.abc import Mapping
from typing import Self

from agentreach.v1 import common_pb2

# Each reason's gRPC code, by name so that pure code can import this module.
CODES: Mapping[str, str] = {
    # The request is wrong.
    "INVALID_ARGUMENT": "INVALID_ARGUMENT",
    "INVALID_DOCUMENT": "INVALID_ARGUMENT",
    "INVALID_INPUT": "INVALID_ARGUMENT",
    "TOO_LARGE": "INVALID_ARGUMENT",
    "TOO_DEEP": "FAILED_PRECONDITION",
    "TOO_MANY_CALLS": "FAILED_PRECONDITION",
    "NOT_FOUND": "NOT_FOUND",
    "UNKNOWN_SKILL": "NOT_FOUND",
    "LEASE_LOST": "NOT_FOUND",
    "IDEMPOTENCY_CONFLICT": "ALREADY_EXISTS",
    "SKILL_CONFLICT": "ALREADY_EXISTS",
    "NOT_IN_DICTIONARY": "FAILED_PRECONDITION",
    "STALE_ATTEMPT": "FAILED_PRECONDITION",
    "NOT_WAITING": "FAILED_PRECONDITION",
    "NOT_RESUMABLE": "FAILED_PRECONDITION",
    # The caller may not.
    "UNAUTHENTICATED": "UNAUTHENTICATED",
    "PERMISSION_DENIED": "PERMISSION_DENIED",
    "ROUTE_DENIED": "PERMISSION_DENIED",
    "POLICY_DENIED": "PERMISSION_DENIED",
    "ENDPOINT_FORBIDDEN": "PERMISSION_DENIED",
    "APPROVAL_REJECTED": "PERMISSION_DENIED",
    "APPROVAL_EXPIRED": "PERMISSION_DENIED",
    "RATE_LIMITED": "RESOURCE_EXHAUSTED",
    "OVERLOADED": "RESOURCE_EXHAUSTED",
    # The task ended without a result.
    "SKILL_ERROR": "ABORTED",
    "INVALID_OUTPUT": "ABORTED",
    "MAPPING_FAILED": "ABORTED",
    "ROLLBACK_FAILED": "ABORTED",
    "NO_PROVIDER": "FAILED_PRECONDITION",
    "AGENT_LOST": "ABORTED",
    "OUTCOME_UNKNOWN": "ABORTED",
    "NO_ANSWER": "DEADLINE_EXCEEDED",
    "TIMEOUT": "DEADLINE_EXCEEDED",
    "CANCELLED": "CANCELLED",
    # The mesh is at fault.
    "UNAVAILABLE": "UNAVAILABLE",
    "STORE_UNAVAILABLE": "UNAVAILABLE",
    "FILE_DAMAGED": "DATA_LOSS",
    "INTERNAL": "INTERNAL",
}

# The key of a detail: a handler let this error through from a call that it made.
FROM_NESTED_CALL = "from_nested_call"


class ReachError(Exception):
    """Anything that went wrong in the mesh or a skill. Branch on `reason`, not on the text.

    A handler may raise it with a reason of its own; `retryable=True` lets the mesh try again.
    """

    def __init__(
        self,
        reason: str,
        message: str,
        *,
        details: Mapping[str, str] | None = None,
        retryable: bool = False,
        retry_after_ms: int = 0,
    ) -> None:
        super().__init__(reason, message)
        self.reason = reason
        self.message = message
        self.details = dict(details or {})
        self.retryable = retryable
        self.retry_after_ms = retry_after_ms

    def __str__(self) -> str:
        return f"{self.reason}: {self.message}"

    @property
    def details_from_handler(self) -> dict[str, str]:
        """The details to report for a handler that this error ended."""
        return self.details

    def to_proto(self) -> common_pb2.Error:
        return common_pb2.Error(
            reason=self.reason,
            message=self.message,
            details=self.details,
            retryable=self.retryable,
            retry_after_ms=self.retry_after_ms,
        )

    @classmethod
    def from_proto(cls, error: common_pb2.Error) -> Self:
        return cls(
            error.reason,
            error.message,
            details=error.details,
            retryable=error.retryable,
            retry_after_ms=error.retry_after_ms,
        )


class CallError(ReachError):
    """The error of a call, whose `retryable` says nothing about a handler that made the call."""

    @property
    def details_from_handler(self) -> dict[str, str]:
        """So that nobody takes it for the handler's own refusal of its arguments."""
        mark = {FROM_NESTED_CALL: "true"} if self.reason == "INVALID_INPUT" else {}
        return mark | self.details
