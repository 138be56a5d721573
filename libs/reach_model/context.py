"""What the mesh itself reads from the context of a call."""

from rapidfuzz.distance import OSA

from agentreach.wire import jsontext
from agentreach.wire.errors import ReachError
from agentreach.wire.limits import MAX_CONTEXT_BYTES, check_size
from reach_model.fields import fold


def is_read_only(context_json: str) -> bool:
    """A near miss is refused, not respelt: conditions and handlers see the context as sent."""
    check_size("context", context_json, MAX_CONTEXT_BYTES)
    context = jsontext.check(context_json, "context")
    if not isinstance(context, dict):
        raise ReachError("INVALID_ARGUMENT", "the context must be a JSON object")
    mode = context.get("mode")
    if mode == "read_only":
        return True
    if not isinstance(mode, str | None):
        raise ReachError("INVALID_ARGUMENT", 'context.mode must be text, such as "read_only"')
    for key, value in context.items():
        if key.strip().lower() == "mode" and isinstance(value, str) and _means_read_only(value):
            message = (
                f"the context has {key.strip()!r}: {value[:40]!r}; "
                'to forbid writes, write exactly "mode": "read_only"'
            )
            raise ReachError("INVALID_ARGUMENT", message)
    return False


def _means_read_only(mode: str) -> bool:
    folded = fold(mode)
    return folded in ("ro", "read", "只读") or OSA.distance(folded, "readonly", score_cutoff=1) <= 1
