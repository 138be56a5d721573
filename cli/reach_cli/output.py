"""Prints data: JSON for programs, tables for people."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime

import msgspec
from rich.cells import cell_len, set_cell_size

from reach_cli.terminal import Part, Styled, printable, say

_STYLES = {
    "green": ("succeeded", "ready", "allowed", "approved", "created", "applied", "registered"),
    "yellow": ("waiting_approval", "waiting_input", "drained", "not_ready", "lost", "changed"),
    "red": ("failed", "cancelled", "refused", "rejected", "expired", "deleted"),
}
_STYLE_OF = {word: style for style, words in _STYLES.items() for word in words}


def status(word: str) -> Styled:
    return Styled(word, _STYLE_OF.get(word, ""))


def json_text(value: object, indent: int = 0) -> str:
    """Indent 0 gives one line."""
    formatted = msgspec.json.format(msgspec.json.encode(value), indent=indent)
    return printable(formatted.decode(), keep="\n")


def print_json(value: object, indent: int = 2) -> None:
    """Always UTF-8, whatever the locale."""
    sys.stdout.buffer.writelines((json_text(value, indent).encode(), b"\n"))
    sys.stdout.buffer.flush()


def print_table(headings: Sequence[str], rows: Iterable[Sequence[Part]]) -> None:
    """Without headings, just aligns the rows."""
    table = [[Styled(heading, "dim") for heading in headings]] if headings else []
    for row in rows:
        cells = (Styled(cell, "") if isinstance(cell, str) else cell for cell in row)
        table.append([Styled(printable(text) or "-", style) for text, style in cells])
    widths = [max(cell_len(cell.text) for cell in column) for column in zip(*table, strict=True)]
    for *first, last in table:
        padded = (
            Styled(set_cell_size(text, width + 1), style)
            for (text, style), width in zip(first, widths, strict=False)
        )
        say(*padded, last)


def print_facts(facts: Mapping[str, Part]) -> None:
    """Leaves out the empty ones."""
    print_table((), ((Styled(name, "dim"), fact) for name, fact in facts.items() if fact))


def brief(text: str, width: int = 60) -> str:
    """One short line, for a table's cell."""
    line = " ".join(text[: 10 * width].split())
    return line if len(line) <= width else f"{line[: width - 1]}…"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def local_time(at_ms: int) -> str:
    return f"{datetime.fromtimestamp(at_ms / 1000):%Y-%m-%d %H:%M:%S}" if at_ms else ""


def elapsed(milliseconds: float) -> str:
    return f"{milliseconds:.0f} ms" if milliseconds < 1000 else f"{milliseconds / 1000:.1f} s"
