"""A loaded model: the vectors of queries and, through the cache, of skills."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from reach_router.search import text
from reach_router.search.cache import VectorCache
from reach_router.search.embedders import Embedder, Endpoint, LocalModel, Vectors, probe, unit
from reach_router.search.lexicon import Lexicon
from reach_router.search.messages import Setup

TITLE_WEIGHT = 0.5
QUERY_TIMEOUT_S = 3.0
BATCH_TIMEOUT_S = 60.0
# Up to this length, a query with a word that is not in the vocabulary is worth a run of the model.
SHORT_QUERY_TOKENS = 12
# The cosines of a model with a higher baseline are on another scale than those of sums of words.
MAX_LEXICON_BASELINE = 0.2


class Reading(NamedTuple):
    # A row for the query, then one for each intent; zeros for one that the model cannot read.
    vectors: Vectors
    # The query's words that are not in the model's vocabulary.
    strange_words: Sequence[str] = ()


class Meaning:
    def __init__(self, setup: Setup) -> None:
        """May download the model. Only the thread that calls this may use the cache."""
        self._embedder: Embedder = (
            Endpoint(setup.url, setup.model, setup.api_key)
            if setup.url
            else LocalModel(setup.model)
        )
        self.batch_size = self._embedder.batch_size
        self.traits = probe(self._embedder, BATCH_TIMEOUT_S)
        identity = f"{self._embedder.identity} {self.traits.dimensions}"
        self._cache = VectorCache(setup.cache_dir, identity)
        model, traits = self._embedder, self.traits
        suitable = not traits.multilingual and traits.baseline <= MAX_LEXICON_BASELINE
        self.lexicon: Lexicon | None = None
        if suitable and isinstance(model, LocalModel) and model.vocabulary:
            self.lexicon = Lexicon(model, self._cached)

    def can_read(self, query: str) -> bool:
        """A model's guesses about a script that it cannot read would only spoil the order."""
        return self.traits.multilingual or text.is_mostly_latin(query)

    def of_query(self, query: str, intents: list[str]) -> Reading:
        parts = [self._readable(part) if self.can_read(part) else "" for part in intents or [query]]
        gists = [text.gist(part) for part in parts]
        model, lexicon = self._embedder, self.lexicon
        if not isinstance(model, LocalModel):
            return Reading(self._of_sentences(parts, gists))
        if not lexicon:
            return Reading(self._of_sentences(gists, gists))
        words = [model.pieces(gist) for gist in gists]
        strange = ["".join(pieces) for pieces in chain(*words) if len(pieces) > 1]
        if strange and sum(map(len, chain(*words))) <= SHORT_QUERY_TOKENS:
            return Reading(self._of_sentences(gists, gists), strange)
        sums = lexicon.sums([[pieces[0] for pieces in each] for each in words])
        return Reading(unit(np.vstack([sums.sum(axis=0), sums]) if intents else sums), strange)

    def _of_sentences(self, parts: list[str], gists: list[str]) -> Vectors:
        vectors = np.zeros((len(parts), self.traits.dimensions), np.float32)
        if readable := [at for at, part in enumerate(parts) if part]:
            vectors[readable] = self._embed([parts[at] for at in readable], QUERY_TIMEOUT_S)
        if len(parts) == 1:
            return vectors
        # The sum of its parts stands for the whole, which would take as long again to embed.
        whole = np.array([len(gist) for gist in gists], np.float32) @ vectors
        return np.vstack([unit(whole[np.newaxis]), vectors])

    def of_documents(self, documents: Sequence[text.Document]) -> Vectors:
        """A name is embedded apart: at the head of a passage, a brand name would colour it all."""
        vectors = self._cached([part for each in documents for part in (each.title, each.passage)])
        return unit(TITLE_WEIGHT * vectors[0::2] + vectors[1::2])

    def _cached(self, passages: Sequence[str]) -> Vectors:
        texts = [self._readable(passage) for passage in passages]
        known = self._cache.get(texts)
        if missing := [each for each in dict.fromkeys(texts) if each not in known]:
            new = dict(zip(missing, self._embed(missing, BATCH_TIMEOUT_S), strict=True))
            self._cache.put(new)
            known |= new
        return np.array([known[each] for each in texts])

    def _readable(self, passage: str) -> str:
        return passage if self.traits.multilingual else text.latin_part(passage).strip() or passage

    def _embed(self, texts: Sequence[str], timeout_s: float) -> Vectors:
        vectors = self._embedder.embed(texts, timeout_s)
        if vectors.shape[1] != self.traits.dimensions:
            raise ValueError("the length of the model's vectors has changed; restart the router")
        return vectors
