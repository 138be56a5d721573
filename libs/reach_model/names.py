"""Finds the skill that a name was meant to be."""

import re
import unicodedata
from bisect import bisect_left, insort
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import islice

from rapidfuzz import fuzz, process

from reach_model.words import is_typo, same_word

MAX_SUGGESTIONS = 3
# Of 100. It only draws up a shortlist; words decide.
MIN_CLOSENESS = 70
SHORTLIST = 50

_SEPARATOR = r"[\s_./:-]"
# Between digits a separator counts: v1_2 is not v12.
_BETWEEN_DIGITS = re.compile(rf"(?<=\d){_SEPARATOR}+(?=\d)")
_BOUNDARY = re.compile(
    rf"{_SEPARATOR}+|(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z](?!s(?![a-z]))[a-z])"
    r"|(?<=[^\d,])(?=\d)|(?<=\d)(?=[^\d,])"
)

Filter = Callable[[str], bool]


def _everything(name: str) -> bool:
    return True


@lru_cache(maxsize=32768)
def words_of(name: str) -> tuple[str, ...]:
    text = _BETWEEN_DIGITS.sub(",", unicodedata.normalize("NFKC", name))
    return tuple(word.casefold() for word in _BOUNDARY.split(text) if word)


def spelling_of(name: str) -> str:
    """Equal for names that differ only in case and separators."""
    return "".join(words_of(name))


def bears_on(name: str, asked: str) -> bool:
    """Whether the presence of `name` in an index can change any answer about `asked`."""
    if fuzz.ratio(spelling_of(asked), spelling_of(name), score_cutoff=MIN_CLOSENESS):
        return True
    return not set(words_of(asked)).isdisjoint(words_of(name))


class NameIndex:
    """Queries take a filter, and answer from the names that pass it."""

    def __init__(self) -> None:
        self._by_spelling: dict[str, set[str]] = {}
        self._by_word: dict[str, set[str]] = {}
        # Spellings by what similar names always share, so that a match scans few of them.
        self._families: dict[str, list[str]] = {}
        self._spellings: list[str] = []

    def add(self, name: str) -> None:
        spelling = spelling_of(name)
        if spelling not in self._by_spelling:
            insort(self._spellings, spelling)
            insort(self._families.setdefault(_family_of(spelling), []), spelling)
        self._by_spelling.setdefault(spelling, set()).add(name)
        for word in words_of(name):
            self._by_word.setdefault(word, set()).add(name)

    def remove(self, name: str) -> None:
        spelling = spelling_of(name)
        if self._by_spelling.get(spelling) == {name}:
            family = _family_of(spelling)
            for spellings in (self._spellings, self._families[family]):
                del spellings[bisect_left(spellings, spelling)]
            if not self._families[family]:
                del self._families[family]
        discard(self._by_spelling, spelling, name)
        for word in words_of(name):
            discard(self._by_word, word, name)

    def respelt(self, asked: str, among: Filter = _everything) -> list[str]:
        """The names that are the same but for case and separators."""
        return sorted(filter(among, self._by_spelling.get(spelling_of(asked), ())))

    def similar(self, asked: str, among: Filter = _everything) -> list[str]:
        """The names that are the same but for word forms and at most one typo."""

        def in_use(word: str) -> bool:
            return any(map(among, self._by_word.get(word, ())))

        close = self._shortlist(asked, self._families.get(_family_of(spelling_of(asked)), []))
        return [name for name in close if _similar(asked, name, in_use) and among(name)]

    def nearest(self, name: str, among: Filter = _everything) -> list[str]:
        """For "did you mean", best first."""
        close = self._shortlist(name, self._spellings)
        return list(islice(filter(among, close), MAX_SUGGESTIONS))

    def _shortlist(self, asked: str, spellings: list[str]) -> Iterator[str]:
        found = process.extract(
            spelling_of(asked),
            spellings,
            scorer=fuzz.ratio,
            score_cutoff=MIN_CLOSENESS,
            limit=SHORTLIST,
        )
        for spelling, _, _ in found:
            yield from sorted(self._by_spelling[spelling])


def _family_of(spelling: str) -> str:
    """The first letter and the digits."""
    return spelling[:1] + "".join(filter(str.isdecimal, spelling))


def discard(index: dict[str, set[str]], key: str, name: str) -> None:
    if key in index:
        index[key].discard(name)
        if not index[key]:
            del index[key]


def _similar(asked: str, name: str, in_use: Filter) -> bool:
    typos = 0
    for typed, meant in _differences(words_of(asked), words_of(name)):
        if not same_word(typed, meant):
            typos += 1
            # A word that another name uses was meant: contact is no slip for contract.
            if typos > 1 or not is_typo(typed, meant) or in_use(typed):
                return False
    return True


def _differences(asked: tuple[str, ...], name: tuple[str, ...]) -> list[tuple[str, str]]:
    if len(asked) == len(name):
        return [(typed, meant) for typed, meant in zip(asked, name, strict=True) if typed != meant]
    if len(asked) > len(name):
        return [_odd_word(name, asked)[::-1]]
    return [_odd_word(asked, name)]


def _odd_word(joined: tuple[str, ...], split: tuple[str, ...]) -> tuple[str, str]:
    """For names split differently (github, GitHub): what is left once equal words are gone."""
    rest, words = "".join(joined), list(split)
    while len(words) > 1 and rest.startswith(words[0]):
        rest = rest.removeprefix(words.pop(0))
    while len(words) > 1 and rest.endswith(words[-1]):
        rest = rest.removesuffix(words.pop())
    return (rest, words[0]) if len(words) == 1 else ("", " ".join(words))
