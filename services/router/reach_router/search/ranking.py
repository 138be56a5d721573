"""Fuses words and meaning into one order, with room for each intent of a query. Pure."""

import numpy as np

from reach_router.search.embedders import Vectors
from reach_router.search.index import Index, Scores, SlotArray
from reach_router.search.meaning import Reading
from reach_router.search.text import Document, directions, terms

# What a term that only one skill has adds to a similarity of at most 1.
WORD_WEIGHT = 0.08
# How much of the whole query's score counts within each intent, whose sentence may lack context.
CONTEXT_SHARE = 0.5
# At 1 the best skills of all intents would tie, even that of a greeting. At 0 a wordy intent
# would take every place.
LEVELLING = 0.6
# Less than this, with no word in common, is no match.
MIN_SIMILARITY = 0.05
# In a large catalogue, only so many skills, the best for the whole query, are tried on each intent.
SHORTLIST = 500
# What "text to speech" loses for the query "speech to text". Nothing else sees word order.
REVERSAL_COST = 0.25
# Skills beyond the top k that may move up for it.
RUNNERS_UP = 20


def rank(
    index: Index,
    slots: SlotArray,
    texts: list[str],
    reading: Reading | None,
    baseline: float,
    top_k: int,
) -> list[tuple[str, float]]:
    """`texts` are the query and then its intents."""
    if not len(slots):
        return []
    # Meaning tells little of a word that the model lacks, so matching it counts for more.
    doubled = set(terms(" ".join(reading.strange_words))) if reading else ()
    words = index.bm25([terms(text) for text in texts], slots, doubled)
    if reading and len(texts) > 1 and len(slots) > 2 * SHORTLIST:
        whole = _similarity(index, slots, reading.vectors[:1], baseline, words[:1])[0]
        kept = _best(whole + WORD_WEIGHT * words.max(axis=0), SHORTLIST)
        slots, words = slots[kept], words[:, kept]
    scores, related = WORD_WEIGHT * words, words.any(axis=0)
    if reading:
        similarity = _similarity(index, slots, reading.vectors, baseline, words)
        scores += similarity
        related |= similarity.max(axis=0) >= MIN_SIMILARITY
    candidates = np.flatnonzero(related)
    final = _merge_intents(scores)[candidates].round(5)
    if len(final) > top_k + RUNNERS_UP:
        best = _best(final, top_k + RUNNERS_UP)
        candidates, final = candidates[best], final[best]
    documents = (index.documents[slot] for slot in slots[candidates].tolist())
    asked = directions(texts[0])
    matches = (
        (each.name, score - REVERSAL_COST * _goes_the_other_way(each, asked))
        for each, score in zip(documents, final.tolist(), strict=True)
    )
    return sorted(matches, key=lambda match: (-match[1], match[0]))[:top_k]


def _goes_the_other_way(document: Document, asked: frozenset[tuple[str, str]]) -> bool:
    offered = document.directions
    return offered.isdisjoint(asked) and any((end, start) in asked for start, end in offered)


def _best(scores: Scores, count: int) -> SlotArray:
    """Where the highest are, with all that tie, so that the order of slots decides nothing."""
    return np.flatnonzero(scores >= np.partition(scores, -count)[-count])


def _similarity(
    index: Index, slots: SlotArray, vectors: Vectors, baseline: float, words: Scores
) -> Scores:
    similarity = (index.cosines(vectors, slots) - baseline) / (1 - baseline)
    similarity[~vectors.any(axis=1)] = 0
    if (waiting := ~index.embedded(slots)).any():
        # Until it has a vector, a skill is taken to be as close in meaning as it is in words.
        closest = similarity[:, ~waiting].max(axis=1, keepdims=True, initial=0)
        share = words[:, waiting] / np.maximum(words.max(axis=1, keepdims=True), 1e-9)
        similarity[:, waiting] = closest * share
    return similarity


def _merge_intents(scores: Scores) -> Scores:
    """A skill scores as well as it does for the intent that it serves best."""
    mixed = (1 - CONTEXT_SHARE) * scores + CONTEXT_SHARE * scores[0]
    best = mixed.max(axis=1, keepdims=True)
    return np.asarray((mixed + LEVELLING * (best[0] - best)).max(axis=0))
