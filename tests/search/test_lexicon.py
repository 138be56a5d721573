"""Queries as sums of words, with the real default model and without a mesh."""

import numpy as np
import pytest

from reach_router.search import lexicon, text
from reach_router.search.embedders import LocalModel
from reach_router.search.meaning import Meaning
from reach_router.search.messages import Setup
from reach_router.search.settings import DEFAULT_MODEL


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setattr(lexicon, "COMMON_WORDS", 100)
    return lambda: Meaning(Setup(DEFAULT_MODEL, "", "", "", str(tmp_path), "info"))


@pytest.fixture
def embedded(monkeypatch):
    """What the model has been given."""
    given, embed = [], LocalModel.embed

    def recording(model, texts, timeout_s):
        given.extend(texts)
        return embed(model, texts, timeout_s)

    monkeypatch.setattr(LocalModel, "embed", recording)
    return given


def read(meaning, query):
    return meaning.of_query(query, text.intents(query))


def test_a_new_query_of_embedded_words_needs_no_model_and_means_the_same(load, embedded):
    query = "Which school won the war? And then the first game!"
    cold = load()
    embedded.clear()
    expected = read(cold, query).vectors
    assert embedded

    warm = load()
    for _ in range(5):
        warm.lexicon.learn_some()
    embedded.clear()
    assert np.array_equal(read(warm, query).vectors, expected)
    assert (embedded, len(expected)) == ([], 3)

    restarted = load()
    embedded.clear()
    restarted.lexicon.learn_some()
    assert embedded == []


def test_only_a_short_query_with_a_strange_word_is_run_through_the_model(load, embedded):
    meaning = load()
    embedded.clear()
    assert read(meaning, "Solve my Sudoku").strange_words == ["sudoku"]
    assert embedded == ["Solve Sudoku"]

    embedded.clear()
    assert read(meaning, "solve hard sudoku " * 200).strange_words
    assert sorted(embedded) == [lexicon.CARRIER.format(word) for word in ("hard", "solve", "sud")]


def test_a_query_without_a_known_word_means_nothing(load):
    meaning = load()
    for query in ("?!", "## ##", "42", "\U0001f600", "\u200b"):
        assert np.array_equal(read(meaning, query).vectors, np.zeros((1, 384)))
