"""A vector for each word that a local model knows, so that a query is a sum and needs no model."""

from collections.abc import Callable, Sequence

import numpy as np

from reach_router.search.embedders import LocalModel, Vectors, unit

# A word says more of its topic inside a request than by itself.
CARRIER = "find {} information"
# What the commonest words have in common is the carrier, and is taken out of every sum.
COMMON_WORDS = 2000
WORDS_PER_BATCH = 64


class Lexicon:
    """A word is embedded when it is first needed, so `learn_some` changes no result, only time."""

    def __init__(self, model: LocalModel, cached: Callable[[Sequence[str]], Vectors]) -> None:
        self._model, self._cached = model, cached
        self._words = frozenset(model.vocabulary)
        self._vectors: dict[str, Vectors] = {}
        self.unlearnt = list(model.vocabulary)
        common = [word for word in model.vocabulary if len(word) > 2][:COMMON_WORDS]
        self._common = unit(self._learn(common, cached).mean(axis=0, keepdims=True))[0]

    def learn_some(self) -> None:
        self._learn(self.unlearnt[:WORDS_PER_BATCH], self._cached)
        del self.unlearnt[:WORDS_PER_BATCH]

    def sums(self, texts: Sequence[Sequence[str]]) -> Vectors:
        """A row for each list of words. Of a word that the model lacks, pass its first piece."""
        needed = self._words.intersection(word for words in texts for word in words)
        if missing := [word for word in needed if word not in self._vectors]:
            self._learn(missing, lambda phrases: self._model.embed(phrases, timeout_s=0))
        sums = np.zeros((len(texts), len(self._common)), np.float32)
        for row, words in zip(sums, texts, strict=True):
            row += np.sum([self._vectors[word] for word in words if word in needed], axis=0)
        return np.asarray(sums - np.outer(sums @ self._common, self._common))

    def _learn(self, words: Sequence[str], embed: Callable[[Sequence[str]], Vectors]) -> Vectors:
        vectors = embed([CARRIER.format(word) for word in words])
        self._vectors.update(zip(words, vectors, strict=True))
        return vectors
