"""Messages between the host and a worker: JSON objects, each on a line."""

import pickle
from base64 import b64decode, b64encode
from typing import Any

from agentreach.wire import jsontext
from agentreach.wire.errors import ReachError
from agentreach.wire.limits import MAX_MESSAGE_BYTES

Frame = dict[str, Any]

MAX_FRAME_BYTES = MAX_MESSAGE_BYTES


def encode(frame: Frame, what: str = "value") -> bytes:
    line = jsontext.dumps(frame, what).encode() + b"\n"
    if len(line) > MAX_FRAME_BYTES:
        raise ReachError("TOO_LARGE", f"the {what} is over {MAX_FRAME_BYTES:,} bytes")
    return line


def decode(line: bytes) -> Frame:
    frame: Frame = jsontext.loads(line.decode(), "message")
    return frame


def pack(value: object) -> str:
    """For a value of the SDK's types. Only the host packs, and only a worker unpacks."""
    return b64encode(pickle.dumps(value)).decode()


def unpack(text: str) -> Any:
    return pickle.loads(b64decode(text))


def error_fields(error: ReachError) -> Frame:
    return {
        "reason": str(error.reason),
        "message": str(error.message),
        "details": {str(key): str(value) for key, value in error.details_from_handler.items()},
        "retryable": bool(error.retryable),
        "retry_after_ms": int(error.retry_after_ms),
    }
