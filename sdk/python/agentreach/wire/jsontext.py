"""JSON text to values and back, with the same strictness everywhere."""

import json
import re
from itertools import accumulate
from typing import Any

import msgspec

from agentreach.wire.errors import ReachError
from agentreach.wire.limits import MAX_JSON_DEPTH

_decode = msgspec.json.Decoder().decode
_STRING = re.compile(r'"[^"\\]*+(?:\\.[^"\\]*+)*+"')
# Skips plain text, whole pairs and other escapes, to an escape in a string that is not cut off.
_HALF_PAIR = re.compile(
    r'(?is)(?:[^\\]++|\\ud[89ab]..\\ud[c-f]..|\\(?!ud[89a-f]).)*+(\\u[0-9a-f]{4})[^"]*+"'
)
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_DEPTH_CHANGE = {ord("["): 1, ord("{"): 1, ord("]"): -1, ord("}"): -1}


def _dump_model(value: object) -> object:
    dump = getattr(value, "model_dump", None)
    if dump is None:
        raise TypeError(f"a {type(value).__name__} has no JSON form")
    return dump(mode="json")


# The standard encoder, because msgspec's writes NaN as null.
_encode = json.JSONEncoder(
    ensure_ascii=False,
    allow_nan=False,
    separators=(",", ":"),
    default=lambda value: msgspec.to_builtins(value, enc_hook=_dump_model),
).encode


def dumps(value: object, what: str = "value") -> str:
    """Also takes dataclasses, pydantic models, dates, sets and the like."""
    try:
        text = _encode(value)
        if not text.isascii():
            text.encode()  # A lone surrogate would fail later, inside a shared batch.
    except (TypeError, ValueError, RecursionError) as error:
        message = f"the {what} cannot be sent as JSON: {error}"
        raise ReachError("INVALID_ARGUMENT", message) from None
    return text


def loads(text: str, what: str = "value") -> Any:
    try:
        return _decode(text)
    except (ValueError, RecursionError) as error:
        raise _malformed(what, text, error) from None


def check(text: str, what: str) -> Any:
    """As `loads`, but also refuses text that is nested too deeply for others to read."""
    try:
        value = _decode(text)
    except ValueError as error:
        raise _malformed(what, text, error) from None
    except RecursionError:
        raise _too_deep(what) from None
    # Only now: on text with an unclosed string, finding the strings takes quadratic time.
    if text.count("[") + text.count("{") > MAX_JSON_DEPTH:
        brackets = _STRING.sub("", text).encode().translate(None, _NOT_BRACKETS)
        if max(accumulate(map(_DEPTH_CHANGE.__getitem__, brackets)), default=0) > MAX_JSON_DEPTH:
            raise _too_deep(what)
    return value


def fault_in(text: str, error: Exception) -> str:
    """Why msgspec refused the text. Near the end, it takes half a pair for text that is cut off."""
    half = _HALF_PAIR.match(text)
    return f"{half[1]} is half of a surrogate pair, not a character" if half else str(error)


def _too_deep(what: str) -> ReachError:
    return ReachError("TOO_LARGE", f"the {what} is nested over {MAX_JSON_DEPTH} levels deep")


def _malformed(what: str, text: str, error: Exception) -> ReachError:
    return ReachError("INVALID_ARGUMENT", f"the {what} is not valid JSON: {fault_in(text, error)}")
