"""What of a skill or a query is matched: its terms, its sentences and its gist. Pure."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import Stemmer

from agentreach.v1 import common_pb2
from agentreach.wire import jsontext

NAME_WEIGHT = 1.5
DETAIL_WEIGHT = 0.5  # of the category and the parameters, against 1 for the rest
MAX_FIELD_CHARS = 4000
MAX_PASSAGE_CHARS = 1000
MAX_SENTENCES = 12

# Chinese, Japanese, Korean and Thai: spaces do not mark their words.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\uf900-\ufaff\U00020000-\U0003ffff"
_RUNS = re.compile(rf"([{_UNSPACED}]+)|([^\W_{_UNSPACED}]+)")
_HUMPS = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
_SEPARATORS = re.compile(r"[_.\-/]+")
_SENTENCE_ENDS = re.compile(r"(?<=[.!?;])\s+|[。！？；\n]+")
# Where one sentence goes on to another request.
_JOINTS = re.compile(
    r"(?:,|\band)\s+(?:then|also|finally|afterwards)\b|,\s+and\b|然后|接着|另外|并且|同时|最后|顺便",
    re.IGNORECASE,
)
_DIRECTION = re.compile(r"\b(\w++)\s++(?:to|into)\s++(?:(?:an?|the)\s++)?(?=(\w+))")
_NOT_LATIN = re.compile(r"[^\W\x00-\u024f\u1e00-\u1eff]+")
_STOP_WORDS = frozenset(
    re.findall(
        r"\w+",
        """a about after all also am an and any are as at be been but by can could d do does for
        from had has have he help her his how i if in into is it its just like ll m me more my need
        of on or our please re s she should so some t than that the their them then there these
        they this those to us ve want was we were what when where which who why will with would
        you your""",
    )
)
_stemmer = Stemmer.Stemmer("english")


@dataclass(frozen=True)
class Document:
    name: str
    # How often each term occurs, weighted by its field.
    terms: dict[str, float]
    # What is embedded: the name in words, and the rest.
    title: str
    passage: str
    directions: frozenset[tuple[str, str]]


def document(skill: common_pb2.Skill) -> Document:
    schema = jsontext.loads(skill.input_schema_json or "{}")
    tags = ", ".join(skill.tags)
    counts: dict[str, float] = {}
    for text, weight in (
        (skill.name, NAME_WEIGHT),
        (skill.description, 1),
        (skill.usage_hint, 1),
        (tags, 1),
        (skill.category, DETAIL_WEIGHT),
        (" ".join(_schema_texts(schema)), DETAIL_WEIGHT),
    ):
        for term, times in Counter(terms(text[:MAX_FIELD_CHARS])).items():
            counts[term] = counts.get(term, 0) + weight * times
    parameters = ", ".join(map(_spaced, _mapping(schema, "properties")))
    parts = (skill.description, skill.usage_hint, tags, parameters)
    title = _spaced(skill.name) or skill.name
    passage = ". ".join(filter(str.strip, parts))[:MAX_PASSAGE_CHARS]
    return Document(skill.name, counts, title, passage or title, directions(f"{title}; {passage}"))


def terms(text: str) -> list[str]:
    """Stems of words, and for a script without spaces each character and each pair of them.

    Not for two threads at once: the stemmer is shared.
    """
    pieces: list[str] = []
    words: list[str] = []
    for run, word in _RUNS.findall(unicodedata.normalize("NFKC", text)):
        if run:
            pieces += [*run, *map("".join, pairwise(run))]
        elif not word.islower() and len(parts := _HUMPS.split(word)) > 1:
            words += [word, *parts]  # GitHub is also written github.
        else:
            words.append(word)
    words = [word.casefold() for word in words]
    # A skill may well be named `help`.
    telling = [word for word in words if word not in _STOP_WORDS] or words
    return [*pieces, *_stemmer.stemWords(telling)]


def directions(text: str) -> frozenset[tuple[str, str]]:
    """The stems on either side of each "to" or "into". Shares the stemmer, as `terms` does."""
    pairs = _DIRECTION.findall(text.casefold().replace("-", " "))
    return frozenset((_stemmer.stemWord(start), _stemmer.stemWord(end)) for start, end in pairs)


def intents(query: str) -> list[str]:
    """The parts of a query that may each ask for another skill; none if it has only one."""
    sentences = _SENTENCE_ENDS.split(query)
    parts = [part for each in sentences for part in _JOINTS.split(each) if _content_words(part)]
    if len(parts) > MAX_SENTENCES:
        parts[MAX_SENTENCES - 1 :] = [" ".join(parts[MAX_SENTENCES - 1 :])]
    return parts if len(parts) > 1 else []


def gist(query: str) -> str:
    """Without filler and numbers, a query takes a model half the time and finds nearly as much."""
    return " ".join(_content_words(query)) or query


def latin_part(text: str) -> str:
    return _NOT_LATIN.sub(" ", text)


def is_mostly_latin(text: str) -> bool:
    """Two characters of a script without spaces count as a word."""
    if text.isascii():
        return True
    latin = other = 0.0
    for run, word in _RUNS.findall(text):
        if run:
            other += len(run) / 2
        elif _NOT_LATIN.search(word):
            other += 1
        elif word.isalpha():
            latin += 1
    return latin >= other


def _content_words(text: str) -> list[str]:
    words = (run or word for run, word in _RUNS.findall(text))
    return [word for word in words if word.lower() not in _STOP_WORDS and not _is_value(word)]


def _is_value(word: str) -> bool:
    """A number or an identifier, but not S3 or MP3."""
    if word.isalpha():
        return False
    digits = sum(map(str.isdigit, word))
    return digits > 1 or digits == len(word)


def _spaced(name: str) -> str:
    return _SEPARATORS.sub(" ", _HUMPS.sub(" ", name)).strip()


def _mapping(schema: object, keyword: str) -> dict[str, Any]:
    value = schema.get(keyword) if isinstance(schema, dict) else None
    return value if isinstance(value, dict) else {}


def _schema_texts(schema: object) -> Iterator[str]:
    """The names, descriptions and choices of parameters, at any depth."""
    if isinstance(schema, str):
        yield schema
    elif isinstance(schema, list):
        for each in schema:
            yield from _schema_texts(each)
    elif isinstance(schema, dict):
        yield from _mapping(schema, "properties")
        for keyword in ("description", "enum", "items", "anyOf", "oneOf", "allOf"):
            yield from _schema_texts(schema.get(keyword))
        for keyword in ("properties", "$defs"):
            yield from _schema_texts(list(_mapping(schema, keyword).values()))
