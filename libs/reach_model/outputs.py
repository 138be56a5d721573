"""What the mesh does to an output when its skill asks: clean it, or show callers less of it."""

import re

from agentreach.wire import jsontext
from agentreach.wire.errors import ReachError
from reach_model.schemas import Schema

MIN_OUTPUT_LEN = 20  # room for the mark alone

_LINE_END = re.compile("\r\n?|[\v\f\x85\u2028\u2029]")
_NOISE = re.compile(
    r"\x1b\[[0-?]*+[ -/]*+[@-~]"  # a terminal's colours
    r"|\x1b\][^\x07\x1b\n]*+(?:\x07|\x1b\\)"  # its titles and links
    # Control characters, and invisible marks that no script needs.
    r"|[\x00-\x08\x0b-\x1f\x7f-\x9f\u200b\u2060\ufeff]"
)


def normalized(output_json: str, schema: Schema | None = None) -> str:
    """Cleans an output that is text, and unwraps the JSON in it. Other outputs stay as they are."""
    if not output_json.lstrip().startswith('"'):
        return output_json
    text = _NOISE.sub("", _LINE_END.sub("\n", jsontext.loads(output_json, "output")))
    inner = text.strip(" \t\n")
    try:
        value = jsontext.check(inner, "output")
    except ReachError:
        return jsontext.dumps(text)
    # "1.10" and "1e3" would lose their spelling, and may be a version or a code.
    respelt = isinstance(value, int | float) and jsontext.dumps(value) != inner
    unfit = schema is not None and schema.problem(value) is not None
    return jsontext.dumps(text) if respelt or unfit else inner


def shortened(output_json: str, limit: int) -> str:
    """An object of at most `limit` characters, in place of an output that has more."""
    is_text = output_json.lstrip().startswith('"')
    beginning = (jsontext.loads(output_json, "output") if is_text else output_json)[:limit]

    def showing(count: int) -> str:
        marked = {"truncated": True, "length": len(output_json), "preview": beginning[:count]}
        return jsontext.dumps(marked)

    if len(showing(0)) > limit:
        return '{"truncated":true}'
    # Escapes make a character take up to six, so the longest beginning that fits is searched for.
    low, high = 0, len(beginning)
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if len(showing(middle)) <= limit else (low, middle - 1)
    return showing(low)
