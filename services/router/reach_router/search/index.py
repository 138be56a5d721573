"""BM25 postings and vectors by slot, changed one skill at a time. Pure."""

import math
from collections.abc import Container, Sequence

import numpy as np
from numpy.typing import NDArray

from reach_router.search.embedders import Vectors
from reach_router.search.text import Document

SlotArray = NDArray[np.intp]
Scores = NDArray[np.float32]

BM25_K1 = 1.5
BM25_B = 0.6
# Below this share of the index, copying a caller's vectors is cheaper than multiplying by all.
_FEW = 0.2


class Index:
    def __init__(self) -> None:
        self.documents: dict[int, Document] = {}
        # The slots that lack a vector, oldest first.
        self.unembedded: dict[int, None] = {}
        # Counts changes.
        self.clock = 0
        self._postings: dict[str, dict[int, float]] = {}
        self._packed: dict[str, tuple[SlotArray, Scores]] = {}
        self._lengths = np.zeros(0, np.float32)
        self._changed_at = np.zeros(0, np.int64)
        self._embedded = np.zeros(0, np.bool_)
        self._vectors: Vectors = np.zeros((0, 0), np.float32)
        self._end = 0

    def put(self, slot: int, document: Document | None) -> None:
        old = self.documents.get(slot)
        if old == document:
            return
        self._make_room(slot)
        self.clock += 1
        self._changed_at[slot], self._embedded[slot] = self.clock, False
        if old:
            del self.documents[slot]
            self.unembedded.pop(slot, None)
            for term in old.terms:
                self._packed.pop(term, None)
                del self._postings[term][slot]
                if not self._postings[term]:
                    del self._postings[term]
        if document:
            self.documents[slot], self.unembedded[slot] = document, None
            self._lengths[slot] = sum(document.terms.values())
            for term, frequency in document.terms.items():
                self._packed.pop(term, None)
                self._postings.setdefault(term, {})[slot] = frequency

    def put_vector(self, slot: int, document: Document, vector: Vectors) -> None:
        """Does nothing if the slot has changed since `document` was taken from it."""
        if self.documents.get(slot) is document:
            if not self._vectors.shape[1]:
                self._vectors = np.zeros((len(self._lengths), len(vector)), np.float32)
            self._vectors[slot], self._embedded[slot] = vector, True
            self.unembedded.pop(slot, None)

    def unchanged_since(self, clock: int, slots: SlotArray) -> SlotArray:
        return slots if clock == self.clock else slots[self._changed_at[slots] <= clock]

    def embedded(self, slots: SlotArray) -> NDArray[np.bool_]:
        return self._embedded[slots]

    def cosines(self, vectors: Vectors, slots: SlotArray) -> Scores:
        """A row for each vector and a column for each slot; meaningless where not embedded."""
        if len(slots) < _FEW * self._end:
            return np.asarray(vectors @ self._vectors[slots].T)
        return np.asarray((self._vectors[: self._end] @ vectors.T).T.take(slots, axis=1))

    def bm25(
        self, queries: Sequence[Sequence[str]], slots: SlotArray, doubled: Container[str] = ()
    ) -> Scores:
        """A row for each query and a column for each slot; one term of its own scores about 1.

        Every statistic is taken over `slots` alone, or scores would tell of hidden skills.
        """
        rows_with: dict[str, set[int]] = {}
        for row, terms in enumerate(queries):
            for term in terms:
                if term in self._postings:
                    rows_with.setdefault(term, set()).add(row)
        scores = np.zeros((len(queries), self._end), np.float32)
        if rows_with:
            visible = np.zeros(self._end, np.bool_)
            visible[slots] = True
            lengths = self._lengths[: self._end] / (self._lengths.take(slots).mean() or 1)
            damping = BM25_K1 * (1 - BM25_B + BM25_B * lengths)
            scale = (BM25_K1 + 1) / _idf(1, len(slots))
            for term, rows in rows_with.items():
                holders, frequencies = self._posting(term)
                if seen := np.count_nonzero(visible[holders]):
                    weight = scale * _idf(int(seen), len(slots)) * (2 if term in doubled else 1)
                    gain = weight * frequencies / (frequencies + damping[holders])
                    for row in rows:
                        scores[row][holders] += gain
        return scores.take(slots, axis=1)

    def _posting(self, term: str) -> tuple[SlotArray, Scores]:
        if term not in self._packed:
            posting = self._postings[term]
            self._packed[term] = (
                np.fromiter(posting, np.intp),
                np.fromiter(posting.values(), np.float32),
            )
        return self._packed[term]

    def _make_room(self, slot: int) -> None:
        self._end = max(self._end, slot + 1)
        if slot >= len(self._lengths):
            more = (0, 2 * self._end - len(self._lengths))
            self._lengths = np.pad(self._lengths, more)
            self._changed_at = np.pad(self._changed_at, more)
            self._embedded = np.pad(self._embedded, more)
            self._vectors = np.pad(self._vectors, (more, (0, 0)))


def _idf(holders: int, total: int) -> float:
    return math.log(1 + (total - holders + 0.5) / (holders + 0.5))
