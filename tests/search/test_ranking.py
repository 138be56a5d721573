"""The index, the ranking and the measures, without a mesh."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from agentreach.v1.common_pb2 import Skill
from reach_router.search import ranking, text
from reach_router.search.cache import VectorCache
from reach_router.search.embedders import unit
from reach_router.search.index import Index
from reach_router.search.meaning import Reading
from reach_router.search.ranking import rank
from tools.search_eval import ndcg, recall


def index_of(skills):
    index = Index()
    for slot, skill in skills:
        index.put(slot, skill and text.document(skill))
    return index


def search(index, query, slots=None, top_k=5, reading=None):
    slots = np.array(list(index.documents) if slots is None else slots, np.intp)
    return rank(index, slots, [query, *text.intents(query)], reading, 0, top_k)


NESTED = {"properties": {"legs": {"items": {"properties": {"to": {"description": "A harbour"}}}}}}


@pytest.mark.parametrize(
    ("fields", "query"),
    [
        ({"name": "getHTTPStatus"}, "http status"),
        ({"name": "help"}, "Help!"),
        ({"name": "GitHub.merge"}, "github"),
        ({"description": "Translates documents"}, "TRANSLATING a document"),
        ({"description": "Reads a PDF"}, "ＰＤＦ"),
        ({"usage_hint": "当用户询问天气时使用"}, "北京天气怎么样"),
        ({"tags": ["billing"]}, "bills"),
        ({"category": "astronomy"}, "astronomy"),
        ({"input_schema_json": json.dumps(NESTED)}, "harbours"),
    ],
)
def test_every_field_is_matched_but_avoid_when(fields, query):
    skill = Skill(**{"name": "wanted", **fields})
    index = index_of(enumerate([skill, Skill(name="other", avoid_when=query)]))
    assert [name for name, _ in search(index, query)] == [skill.name]


def test_a_wordy_intent_leaves_a_place_for_a_short_one():
    wordy = [Skill(name=f"w{n}", description="quarterly revenue chart") for n in range(3)]
    best = Skill(name="best", description="draw quarterly revenue chart")
    others = [Skill(name=f"other{n}", description="does something else") for n in range(20)]
    index = index_of(enumerate([*wordy, best, Skill(name="email"), *others]))
    query = "Draw the quarterly revenue chart, and then email it"
    assert [name for name, _ in search(index, query, top_k=2)] == ["best", "email"]


@pytest.mark.parametrize(
    ("query", "wanted"),
    [
        ("speech to text", "transcribe"),
        ("Text-to-Speech", "speak"),
        ("turn my images into a PDF", "imageToPdf"),
        ("PDF to image", "pdf_to_image"),
    ],
)
def test_a_conversion_is_told_from_its_reverse(query, wanted):
    skills = [
        Skill(name="speak", description="Converts text to speech"),
        Skill(name="transcribe", description="Converts speech to text"),
        Skill(name="imageToPdf", description="Makes one file"),
        Skill(name="pdf_to_image"),
    ]
    assert [name for name, _ in search(index_of(enumerate(skills)), query, top_k=1)] == [wanted]


words = st.lists(st.sampled_from(["red", "green", "blue", "天气"]), max_size=4).map(" ".join)
changes = st.lists(st.tuples(st.integers(0, 6), st.none() | words))


@given(changes, words, st.sets(st.integers(0, 6)))
def test_an_index_answers_as_a_new_one_of_only_the_visible_skills(history, query, visible):
    index, latest = Index(), {}
    for slot, about in history:
        latest[slot] = None if about is None else Skill(name=f"s{slot}", description=about)
        index.put(slot, latest[slot] and text.document(latest[slot]))
        search(index, query)
    seen = [slot for slot in visible if latest.get(slot)]
    fresh = index_of(enumerate(latest[slot] for slot in seen))
    assert search(index, query, seen) == search(fresh, query)


def test_a_skill_that_awaits_its_vector_is_found_by_its_words():
    index = index_of(enumerate([Skill(name="old"), Skill(name="new")]))
    index.put_vector(0, index.documents[0], np.array([0.6, 0.8], np.float32))
    assert search(index, "new", reading=Reading(np.array([[1, 0]], np.float32)))[0][0] == "new"


def test_a_word_that_the_model_lacks_counts_for_more():
    index = index_of(enumerate([Skill(name="puzzle"), Skill(name="sudoku")]))
    nothing = np.zeros((1, 2), np.float32)
    for slot, document in index.documents.items():
        index.put_vector(slot, document, np.array([1, 0], np.float32))
    assert search(index, "sudoku puzzle", reading=Reading(nothing))[0][0] == "puzzle"
    assert search(index, "sudoku puzzle", reading=Reading(nothing, ["sudoku"]))[0][0] == "sudoku"


def test_a_shortlist_keeps_the_best_of_each_intent_by_words_or_by_meaning(monkeypatch):
    count = 3 * ranking.SHORTLIST
    index = index_of((slot, Skill(name=f"s{slot}")) for slot in range(count))
    index.put(1234, text.document(Skill(name="s1234", description="shear wash brush feed yaks")))
    vectors = unit(np.random.default_rng(0).normal(size=(count, 384)))
    for slot, document in index.documents.items():
        index.put_vector(slot, document, vectors[slot])
    intents = np.array([vectors[7], vectors[900], np.zeros(384)])
    reading = Reading(unit(np.vstack([intents.sum(axis=0), intents])))
    query = "Do one thing. Do another. Shear, wash, brush and feed yaks."
    found = search(index, query, top_k=3, reading=reading)
    assert {name for name, _ in found} == {"s7", "s900", "s1234"}
    monkeypatch.setattr(ranking, "SHORTLIST", count)
    assert dict(search(index, query, top_k=3, reading=reading)) == pytest.approx(
        dict(found), abs=1e-4
    )


def test_a_refilled_slot_is_left_out_of_an_earlier_search_and_takes_no_old_vector():
    index = index_of(enumerate([Skill(name="mine"), Skill(name="kept")]))
    asked_at, old = index.clock, index.documents[0]
    index.put(0, text.document(Skill(name="private")))
    index.put_vector(0, old, np.ones(2, np.float32))
    assert list(index.unchanged_since(asked_at, np.array([0, 1], np.intp))) == [1]
    assert 0 in index.unembedded


def test_the_cache_keeps_models_apart_and_may_be_unusable(tmp_path):
    VectorCache(str(tmp_path), "one").put({"text": np.ones(2, np.float32)})
    assert list(VectorCache(str(tmp_path), "one").get(["text"])["text"]) == [1, 1]
    assert VectorCache(str(tmp_path), "two").get(["text"]) == {}
    unusable = VectorCache(str(tmp_path / "vectors.db" / "below"), "one")
    unusable.put({"text": np.ones(2, np.float32)})
    assert unusable.get(["text"]) == {}


def test_the_measures_match_a_worked_example():
    assert recall(["x", "a"], {"a", "b"}) == 0.5
    assert ndcg(["x", "a"], {"a", "b"}) == pytest.approx(0.6309 / 1.6309, abs=1e-4)
