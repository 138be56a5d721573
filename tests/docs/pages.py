"""The Markdown pages: their fenced blocks, links, anchors and inline code."""

import re
from functools import cache
from typing import NamedTuple

from markdown_it import MarkdownIt

from tests.cli.programs import ROOT

PAGES = [
    path.relative_to(ROOT).as_posix()
    for pattern in ("README.md", "docs/*.md", "examples/*/README.md")
    for path in sorted(ROOT.glob(pattern))
]


class Block(NamedTuple):
    page: str
    line: int
    language: str
    text: str

    def __str__(self):
        return f"{self.page}:{self.line}"


@cache
def _tokens(page):
    return MarkdownIt().enable("table").parse((ROOT / page).read_text("utf-8"))


def _inline(page):
    return [child for token in _tokens(page) for child in token.children or ()]


def blocks(page):
    return [
        Block(page, token.map[0] + 1, token.info, token.content)
        for token in _tokens(page)
        if token.type in ("fence", "code_block")
    ]


def code_spans(page):
    return [token.content for token in _inline(page) if token.type == "code_inline"]


def links(page):
    return [token.attrs[key] for token in _inline(page) for key in {"href", "src"} & {*token.attrs}]


def anchors(page):
    """As GitHub makes them from headings."""
    tokens = _tokens(page)
    titles = [tokens[at + 1].content for at, t in enumerate(tokens) if t.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}
