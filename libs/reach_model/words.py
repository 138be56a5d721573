"""When two English words are forms of one word, or one is a slip of the fingers for the other."""

import re
from functools import lru_cache

import Stemmer
from rapidfuzz.distance import OSA, Levenshtein

# Shorter words have too many real neighbours: chat and chart, book and booking.
MIN_LETTERS_TO_SWAP_OR_DOUBLE = 5
MIN_LETTERS_TO_DROP_OR_MISS = 6
MIN_LETTERS_FOR_ANY_SLIP = 8
MIN_LETTERS_TO_DERIVE = 8

_stem = Stemmer.Stemmer("english").stemWord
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
        (r"(?<=\w{3})ly[s](?=(ed|er|ers|ing)$)", "lyz"),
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
    edits = Levenshtein.editops(meant, typed).as_list()
    if len(edits) == 2:
        return len(meant) >= MIN_LETTERS_TO_SWAP_OR_DOUBLE
    [(slip, _, at)] = edits
    if slip == "insert" and typed[at] in typed[at - 1] + typed[at + 1 : at + 2]:
        return len(meant) >= MIN_LETTERS_TO_SWAP_OR_DOUBLE
    # Another last letter is mostly another word: employee and employer, manage and manager.
    if slip != "delete" and at == len(typed) - 1 and typed[at] in "dre":
        return False
    if slip == "delete":
        derived = at == len(typed) and typed[-1] == "e" and meant[-1] in "dr"
        return not derived and len(meant) >= MIN_LETTERS_TO_DROP_OR_MISS
    if slip == "replace" and _neighbours(typed[at], meant[at]):
        return len(meant) >= MIN_LETTERS_TO_DROP_OR_MISS
    return len(meant) >= MIN_LETTERS_FOR_ANY_SLIP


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
    if len(verb) >= len(noun) or verb.endswith(("ed", "er", "or", "al", "ic", "ive", "ing", "s")):
        return False
    if verb.endswith(("ate", "ize")) and noun.endswith("ation"):
        return noun in (verb[:-1] + "ion", verb[:-1] + "ation")
    long_enough = len(verb) >= MIN_LETTERS_TO_DERIVE
    return long_enough and noun.endswith(("ion", "ing", "ment")) and _stem(verb) == _stem(noun)


def _neighbours(a: str, b: str) -> bool:
    (row_a, column_a), (row_b, column_b) = _KEYS[a], _KEYS[b]
    return abs(row_a - row_b) <= 1 and abs(column_a - column_b) <= 1
