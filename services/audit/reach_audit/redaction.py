"""Takes secrets out of a record before it is stored.

JSON is edited as text, not parsed and written again: all else stays as it was sent, and text that
is not valid JSON is covered too.
"""

import json
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache

from agentreach.v1.audit_pb2 import Record

REDACTED = "[redacted]"
# A shorter secret, such as "1", is also ordinary text, so its repeats in JSON are left alone.
MIN_DISTINCTIVE_CHARS = 6
# With more secrets than this, only whole strings count as repeats, which keeps the cost linear.
MAX_SECRETS_SEARCHED = 32
MAX_JSON_IN_STRING_DEPTH = 3

_USUAL_NAME = re.compile(
    r"password|passwd|passphrase|^pass$|^pwd$|(?:token|(?:access|refresh|auth|api)tokens"
    r"|secrets?|(?:api|access|secret|private|signing|encryption)keys?"
    r"|authorization|credentials?|cookies?)\d*$"
)
_NOT_A_LETTER = re.compile(r"[\W_]+")
# The closing quote is optional, or an unclosed string would be scanned again from each escape.
_STRING = r'"[^"\\]*+(?:\\.[^"\\]*+)*+"?'
_KEY_OR_STRING = re.compile(rf"({_STRING})(\s*+:\s*+)?", re.DOTALL)
_TOKEN = re.compile(rf'{_STRING}|[\[\]{{}}]|[^\s"\[\]{{}},:]+', re.DOTALL)
_ASSIGNMENT = re.compile(r"""([\w-]{1,64}+)(=|['"]: ?)("[^"]*+"|'[^']*+'|[^\s&,;]++)""")


def redact(record: Record) -> None:
    detail, reason = record.detail, record.reason
    texts = (record.input_json, record.context_json, record.output_json)
    if not (record.secret_fields or _may_name_a_secret("".join((*texts, detail, reason)))):
        return
    secrets = _Secrets(record.secret_fields)
    named_removed = [secrets.remove_named(text) for text in texts]
    cleaned = secrets.remove_repeats(named_removed)
    record.input_json, record.context_json, record.output_json = cleaned
    record.detail = secrets.remove_from_prose(detail)
    record.reason = secrets.remove_from_prose(reason)


def _may_name_a_secret(text: str) -> bool:
    """True of every text that holds a usual name. Far quicker than one regular expression."""
    text = text.lower()
    return (
        "pass" in text
        or "token" in text
        or "key" in text
        or "secret" in text
        or "authorization" in text
        or "credential" in text
        or "cookie" in text
        or "pwd" in text
        or "\\u" in text
    )


def _fold(name: str) -> str:
    return _NOT_A_LETTER.sub("", name).lower()


@lru_cache(maxsize=4096)
def _is_usual(name: str) -> bool:
    return _USUAL_NAME.search(_fold(name)) is not None


def _unquote(token: str) -> str:
    if "\\" in token:
        try:
            return str(json.loads(token, strict=False))
        except ValueError:
            pass
    return token.strip('"')


def _value_tokens(text: str, start: int) -> Iterator[re.Match[str]]:
    depth = 0
    for token in _TOKEN.finditer(text, start):
        yield token
        depth += (token[0] in ("[", "{")) - (token[0] in ("]", "}"))
        if depth <= 0:
            return


class _Secrets:
    """The secret names of one record, and the values that were found under them."""

    def __init__(self, marked: Iterable[str]) -> None:
        self._marked = {_fold(name) for name in marked}
        self._values: set[str] = set()

    def remove_named(self, text: str, depth: int = 0) -> str:
        kept, copied, position = [], 0, 0
        while string := _KEY_OR_STRING.search(text, position):
            position, token = string.end(), string[1]
            if string[2] and self._is_secret(_unquote(token)):
                kept += [text[copied:position], f'"{REDACTED}"']
                copied = position = self._collect(text, position)
            elif '\\"' in token and depth < MAX_JSON_IN_STRING_DEPTH:
                inner = _unquote(token)
                if (cleaned := self.remove_named(inner, depth + 1)) != inner:
                    kept += [text[copied : string.start()], json.dumps(cleaned)]
                    copied = string.end(1)
        return "".join([*kept, text[copied:]])

    def remove_repeats(self, texts: list[str]) -> list[str]:
        distinctive = {value for value in self._values if len(value) >= MIN_DISTINCTIVE_CHARS}
        if not distinctive:
            return texts
        searched = _longest_first(distinctive) if len(distinctive) <= MAX_SECRETS_SEARCHED else []

        def clean(string: re.Match[str]) -> str:
            cleaned = value = _unquote(string[1])
            if string[2] or value == REDACTED:
                return string[0]
            if value in distinctive:
                cleaned = REDACTED
            for secret in searched:
                cleaned = cleaned.replace(secret, REDACTED)
            return string[0] if cleaned == value else json.dumps(cleaned)

        return [_KEY_OR_STRING.sub(clean, text) for text in texts]

    def remove_from_prose(self, text: str) -> str:
        if not text:
            return text
        # An error message often quotes a value as Python or JSON would.
        forms = {
            form
            for value in self._values
            for form in (value, repr(value)[1:-1], json.dumps(value)[1:-1])
            if form and form in text
        }
        if forms:
            patterns = (
                re.escape(form)
                if len(form) >= MIN_DISTINCTIVE_CHARS
                else rf"(?<![A-Za-z0-9]){re.escape(form)}(?![A-Za-z0-9])"
                for form in _longest_first(forms)
            )
            text = re.sub("|".join(patterns), REDACTED, text)
        return _ASSIGNMENT.sub(
            lambda pair: pair[1] + pair[2] + REDACTED if self._is_secret(pair[1]) else pair[0], text
        )

    def _is_secret(self, name: str) -> bool:
        # Cut, so that the cache stays small.
        return _is_usual(name[-100:]) or (bool(self._marked) and _fold(name) in self._marked)

    def _collect(self, text: str, start: int) -> int:
        """Notes the strings and numbers of the value at `start`, and returns where it ends."""
        end = start
        for token in _value_tokens(text, start):
            end = token.end()
            is_key = text.startswith(":", end)
            if not is_key and token[0] not in ("[", "]", "{", "}", "true", "false", "null"):
                self._values.add(_unquote(token[0]))
        return end


def _longest_first(texts: Iterable[str]) -> list[str]:
    """So that a secret which contains another is replaced whole."""
    return sorted(texts, key=len, reverse=True)
