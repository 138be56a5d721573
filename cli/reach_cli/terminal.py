"""Writes lines in which text stays text: it cannot set a colour or move the cursor."""

import os
import re
import sys
from typing import NamedTuple, TextIO

# Control characters, line separators and the marks that reorder the text around them.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_COLOURS = {"bold": 1, "dim": 2, "red": 31, "green": 32, "yellow": 33, "cyan": 36}


class Styled(NamedTuple):
    text: str
    style: str


Part = str | Styled


def printable(text: str, keep: str = "") -> str:
    """Escapes as JSON does, so that JSON text keeps its meaning."""
    return _UNSAFE.sub(
        lambda found: found[0] if found[0] in keep else f"\\u{ord(found[0]):04x}", text
    )


def is_terminal(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM") != "dumb"


def render(stream: TextIO, *parts: Part) -> str:
    colour = is_terminal(stream) and not os.environ.get("NO_COLOR")
    words = []
    for part in parts:
        text, style = (part, "") if isinstance(part, str) else part
        if text := printable(text):
            words.append(f"\x1b[{_COLOURS[style]}m{text}\x1b[0m" if style and colour else text)
    return " ".join(words).rstrip()


def say(*parts: Part) -> None:
    """One line of a command's answer."""
    print(render(sys.stdout, *parts), flush=True)


def note(*parts: Part) -> None:
    """One line beside the answer, on stderr."""
    print(render(sys.stderr, *parts), file=sys.stderr, flush=True)
