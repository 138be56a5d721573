"""Search by meaning: with the real default model, with an endpoint, and when either fails."""

import json
import os
import signal
from contextlib import contextmanager

import psutil
import pytest

from agentreach.v1.router_pb2 import SEARCH_MODE_HYBRID, SEARCH_MODE_LEXICAL
from agentreach.wire.errors import ReachError
from reach_router.search import settings
from tests.search.hosts import Host
from tests.support.client import Client
from tests.support.waiting import until

SKILLS = {
    "forecast": "Tells the weather in a city",
    "send_email": "Sends an email to a contact",
    "convert_currency": "Converts an amount between currencies",
    "book_table": "Reserves a table at a restaurant",
    "resize_image": "Scales a picture",
    "track_parcel": "查询快递包裹的物流状态",
}


@contextmanager
def searching(new_mesh, cache, **variables):
    variables["REACH_SEARCH_CACHE_DIR"] = str(cache)
    with (
        new_mesh(variables, services=("registry", "router")) as mesh,
        Client(mesh.address, mesh.admin_token) as admin,
    ):
        for name, description in SKILLS.items():
            admin.apply(json.dumps({"skill": {"name": name, "description": description}}))
        admin.router = mesh["router"]
        yield admin


def names(answer):
    return [skill.name for skill in answer.skills]


def settled(client, query, **fields):
    def answer():
        try:
            found = client.Search(query=query, **fields)
        except ReachError as error:
            if error.reason != "UNAVAILABLE":
                raise
            return None
        return not found.indexing and found

    return until(answer, timeout=150)


@pytest.fixture(scope="module")
def real(new_mesh, tmp_path_factory):
    with searching(new_mesh, tmp_path_factory.mktemp("cache"), REACH_SEARCH_MODEL="") as admin:
        yield admin


@pytest.mark.parametrize(
    ("query", "skill"),
    [
        ("Will I need an umbrella tomorrow?", "forecast"),
        ("how many euros is 20 dollars", "convert_currency"),
        ("make this photo smaller", "resize_image"),
    ],
)
def test_the_default_model_finds_a_skill_that_shares_no_word(real, query, skill):
    answer = settled(real, query)
    assert (names(answer)[0], answer.mode, answer.notice) == (skill, SEARCH_MODE_HYBRID, "")


def test_each_intent_gets_its_skill(real):
    query = "Is it going to rain, snow or be sunny and warm? Get us dinner for two, then mail Ann."
    assert set(names(settled(real, query, top_k=3))) == {"forecast", "book_table", "send_email"}


def test_an_english_model_stays_out_of_a_chinese_query(real):
    answer = settled(real, "我的快递到哪里了")
    assert (names(answer), answer.mode) == (["track_parcel"], SEARCH_MODE_LEXICAL)
    assert "does not read this language" in answer.notice


def test_a_changed_description_is_embedded_again(real):
    real.apply("skill: {name: helper, description: Plays a song}")
    assert names(settled(real, "listen to jazz music"))[0] == "helper"
    real.apply("skill: {name: helper, description: Orders a taxi}")
    assert names(settled(real, "cab to the airport"))[0] == "helper"


def test_an_endpoint_may_be_slow_or_fail_and_its_vectors_outlive_a_crash(new_mesh, tmp_path):
    variables = {"REACH_SEARCH_MODEL": "tiny", "REACH_SEARCH_API_KEY": "sesame"}
    with (
        Host() as host,
        searching(new_mesh, tmp_path, REACH_SEARCH_URL=f"{host.url}/v1", **variables) as admin,
    ):
        answer = admin.Search(query="weather")
        assert (names(answer), answer.indexing) == (["forecast"], True)
        assert (answer.mode, "still loading" in answer.notice) == (SEARCH_MODE_LEXICAL, True)

        host.open.set()
        assert names(settled(admin, "umbrella")) == ["forecast"]

        first = admin.router.logged("search_started")["pid"]
        os.kill(first, signal.SIGSTOP)
        try:
            assert admin.Preview(skill="forecast").skill == "forecast"
        finally:
            os.kill(first, signal.SIGKILL)
        assert names(settled(admin, "letter")) == ["send_email"]
        assert sum(SKILLS["forecast"] in text for text in host.texts) == 1

        host.failing = True
        answer = admin.Search(query="weather")
        assert (names(answer), answer.mode) == (["forecast"], SEARCH_MODE_LEXICAL)
        assert "not answering" in answer.notice
        admin.apply("skill: {name: late, description: umbrella}")
        assert names(admin.Search(query="late")) == ["late"]
        host.failing = False
        until(lambda: "late" in names(admin.Search(query="weather")))

        (second,) = psutil.Process(admin.router.pid).children()
        admin.router.kill()
        until(lambda: has_ended(second))
        assert b"sesame" not in admin.router.log.read_bytes()


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_words_still_work_when_the_model_cannot_be_downloaded(new_mesh, tmp_path):
    hub = {"HF_HUB_CACHE": str(tmp_path / "hub"), "REACH_SEARCH_MODEL": ""}
    with Host() as host, searching(new_mesh, tmp_path, HF_ENDPOINT=host.url, **hub) as admin:
        answer = settled(admin, "converting currencies")
        assert (names(answer), answer.mode) == (["convert_currency"], SEARCH_MODE_LEXICAL)
        assert "could not be loaded" in answer.notice
        assert until(lambda: admin.router.logged("search_model_not_loaded"))


def test_a_plain_install_names_the_extra(monkeypatch):
    monkeypatch.delenv("REACH_SEARCH_MODEL")
    monkeypatch.setattr(settings, "find_spec", lambda _: None)
    setup = settings.SearchSettings().search_setup()
    assert (setup.model, "agent-reach-mesh[search]" in setup.why_lexical) == ("", True)
