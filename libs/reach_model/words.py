"""When two English words are forms of one word, or one is a slip of the fingers for the other."""

import re
from functools import lru_cache

from rapidfuzz.distance import OSA, Levenshtein

# Shorter words have too many real neighbours: chat and chart, book and booking.
MIN_LETTERS_TO_SWAP_OR_DOUBLE = 5
MIN_LETTERS_TO_DROP_OR_MISS = 6
MIN_LETTERS_FOR_A_STRAY_KEY = 7
MIN_LETTERS_FOR_A_WRONG_VOWEL = 8
MIN_LETTERS_TO_DERIVE = 8

_VOWELS = frozenset("aeiouy")
_NOT_PLURALS = frozenset({"news", "goods", "means", "windows"})
_PLURALS = (
    *(("s", ""), ("ses", "s"), ("xes", "x"), ("zes", "z"), ("ches", "ch"), ("shes", "sh")),
    *(("oes", "o"), ("ies", "y"), ("ses", "sis"), ("ices", "ex"), ("ices", "ix"), ("lves", "lf")),
    *(("zzes", "z"), ("people", "person"), ("children", "child"), ("teria", "terion")),
)
_SPELLINGS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"(?<=\w{3})ly(s[ie]s|tics?|tical|[sz]e)$", "lyze"),
        (r"(?<=\w{4})is(?=(e|es|ed|er|ers|ing|ation|ations)$)", "iz"),
        (r"(?<=\w{3})our(?=(s|ed|ite|ites|al)?$)", "or"),
        (r"(?<=\w{3})lys(?=(ed|er|ers|ing)$)", "lyz"),
        (r"(?<=\w{2}[tb])re(?=s?$)", "er"),
        (r"(?<=\w{3})ogue(?=s?$)", "og"),
        (r"(?<=\w{3})ence(?=s?$)", "ense"),
    )
]
_KEYS = {
    letter: (row, column + row / 2)
    for row, letters in enumerate(("qwertyuiop", "asdfghjkl", "zxcvbnm"))
    for column, letter in enumerate(letters)
}


def same_word(a: str, b: str) -> bool:
    """Plurals, British and American spellings, and a verb and the name of its action."""
    if a[:1] != b[:1] or not (a + b).isalpha():
        return False
    forms_a, forms_b = _forms(a), _forms(b)
    return not forms_a.isdisjoint(forms_b) or any(
        _derived(x, y) or _derived(y, x) for x in forms_a for y in forms_b
    )


def is_typo(typed: str, meant: str) -> bool:
    """One slip of a kind that fingers make. The first letter is trusted: `async` is not `sync`."""
    both = typed + meant
    if not (both.isascii() and both.isalpha()) or typed[:1] != meant[:1]:
        return False
    if OSA.distance(typed, meant, score_cutoff=1) != 1:
        return False
    edits = list(Levenshtein.editops(meant, typed))
    if len(edits) == 2:
        return len(meant) >= MIN_LETTERS_TO_SWAP_OR_DOUBLE
    slip, at = edits[0].tag, edits[0].dest_pos
    around = typed[at - 1] + typed[at + 1 : at + 2]
    if slip == "insert" and typed[at] in around:
        return len(meant) >= MIN_LETTERS_TO_SWAP_OR_DOUBLE
    longer = max(typed, meant, key=len)
    if at == len(longer) - 1 and _is_ending(longer):
        return False
    # Other endings make other words: identify and identity, stats and status.
    if {typed[-3:], meant[-3:]} == {"ify", "ity"} or meant == typed.removesuffix("s") + "us":
        return False
    if slip == "insert":
        stray = any(_neighbours(typed[at], letter) for letter in around)
        return stray and len(meant) >= MIN_LETTERS_FOR_A_STRAY_KEY
    if slip == "delete" or _neighbours(typed[at], meant[at]):
        return len(meant) >= MIN_LETTERS_TO_DROP_OR_MISS
    return {typed[at], meant[at]} <= _VOWELS and len(meant) >= MIN_LETTERS_FOR_A_WRONG_VOWEL


def _is_ending(word: str) -> bool:
    """Its last letter makes it another word: employer, employee, staged, directory."""
    return word.endswith(("er", "ee", "ed", "es", "ry"))


@lru_cache(maxsize=16384)
def _forms(word: str) -> frozenset[str]:
    forms = {word}
    if word not in _NOT_PLURALS and not word.endswith("ss"):
        for plural, singular in _PLURALS:
            base = word.removesuffix(plural) + singular
            # Abbreviations have no plural: https, dns, ios.
            pronounceable = (len(base) > 2 and not _VOWELS.isdisjoint(base)) or base == "id"
            if word.endswith(plural) and pronounceable:
                forms.add(base)
    for pattern, replacement in _SPELLINGS:
        forms = {pattern.sub(replacement, form) for form in forms}
    return frozenset(forms)


def _derived(verb: str, noun: str) -> bool:
    base = verb.removesuffix("e")
    if verb.endswith(("ate", "ize")) and noun in (base + "ion", base + "ation"):
        return True
    # A noun's own derivative is another thing: document and documentation.
    if len(verb) < MIN_LETTERS_TO_DERIVE or verb.endswith(("ment", "ion")):
        return False
    return noun in (base + "ion", base + "ation", base + "ing", verb + "ment")


def _neighbours(a: str, b: str) -> bool:
    (row_a, column_a), (row_b, column_b) = _KEYS[a], _KEYS[b]
    return abs(row_a - row_b) <= 1 and abs(column_a - column_b) <= 1
