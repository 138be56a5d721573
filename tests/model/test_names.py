import pytest

from reach_model.names import NameIndex


def index_of(*names):
    index = NameIndex()
    for name in names:
        index.add(name)
    return index


@pytest.mark.parametrize("asked", ["STOCKLEVEL", "stock-level", "Stock Level", "stock.level"])
def test_case_and_separators_are_spelling(asked):
    assert index_of("stockLevel", "stock_levels").respelt(asked) == ["stockLevel"]


@pytest.mark.parametrize(
    ("asked", "name"),
    [
        ("sales-analytics", "sales_analysis"),
        ("list_policy", "listPolicies"),
        ("search_box", "search_boxes"),
        ("getURL", "getURLs"),
        ("list_github_repo", "listGitHubRepos"),
        ("optimise_colours", "optimize_color"),
        ("trend_forecasting", "trend_forecast"),
        ("text_translation", "text_translate"),
        ("trend_forceast", "trend_forecast"),
        ("trend_forcast", "trend_forecast"),
        ("trend_forecaast", "trend_forecast"),
        ("trends_forevast", "trend_forecast"),
    ],
)
def test_word_forms_and_one_typo_are_similar(asked, name):
    assert index_of(name).similar(asked) == [name]


@pytest.mark.parametrize(
    "pair",
    [
        ("encode_video", "decode_video"),
        ("run_sync", "run_async"),
        ("fetch_http", "fetch_https"),
        ("get_employee", "get_employer"),
        ("get_booking", "get_book"),
        ("list_director", "list_directory"),
        ("show_chat", "show_chart"),
        ("get_stats", "get_status"),
        ("get_new", "get_news"),
        ("get_identity", "get_identify"),
        ("report_2024", "report_2025"),
        ("model_v1_2", "model_v12"),
        ("compile_c++", "compile_c#"),
        ("get_user", "get_user_name"),
        ("monhtly_forceast", "monthly_forecast"),
        ("查询库存数量", "清空库存数量"),
    ],
)
def test_different_names_are_never_matched(pair):
    for asked, name in (pair, pair[::-1]):
        assert index_of(name).respelt(asked) + index_of(name).similar(asked) == []


def test_a_word_that_another_name_uses_is_no_typo():
    assert index_of("get_contract").similar("get_contact") == ["get_contract"]
    assert index_of("get_contract", "add_contact").similar("get_contact") == []


def test_nearest_follows_additions_and_removals():
    index = index_of("send_report", "send_reports_now", "weather")
    assert index.nearest("send_reprot") == ["send_report", "send_reports_now"]
    index.remove("send_report")
    assert index.nearest("send_reprot") == ["send_reports_now"]
