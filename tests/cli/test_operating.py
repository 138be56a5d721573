"""Documents, tokens and drains, against a real mesh."""

import json

import pytest

from tests.support.waiting import until

pytestmark = pytest.mark.usefixtures("as_admin")

ROUTE = "route:\n  name: {name}\n  target_skill: {name}\n  priority: {priority}\n"


def routes(reach):
    return {route["name"]: route for route in reach("get", "routes", "--json").json}


def test_a_document_is_created_diffed_changed_and_deleted(reach, unique, tmp_path):
    name, file = unique("route"), tmp_path / "route.yaml"
    file.write_text(ROUTE.format(name=name, priority=1))
    assert reach("apply", "-f", file).out == f"route/{name} created\n"
    assert reach("apply", "-f", tmp_path).out == f"route/{name} unchanged\n"

    file.write_text(ROUTE.format(name=name, priority=2))
    assert "  - priority: 1\n  + priority: 2\n" in reach("apply", "-f", file, "--dry-run").out
    assert routes(reach)[name]["priority"] == 1
    [change] = reach("apply", "-f", "-", "--json", stdin=file.read_bytes()).json
    assert (change["change"], change["after"]["priority"]) == ("changed", 2)
    assert name in reach("get", "routes").out

    reach("delete", "route", name)
    assert name not in routes(reach)
    assert "NOT_FOUND" in reach("delete", "route", name, status=1).err


@pytest.mark.parametrize(
    ("last_line", "cause"),
    [
        ("  priorty: 1", "priorty"),
        ("  condition: context.mode ==", "condition"),
        ("  source: a: b", "mapping"),
    ],
)
def test_one_bad_document_stores_none_and_is_located(reach, unique, tmp_path, last_line, cause):
    name = unique("route")
    (tmp_path / "a.yaml").write_text(ROUTE.format(name=name, priority=1))
    (tmp_path / "b.yaml").write_text(f"route:\n  name: bad\n  target_skill: x\n{last_line}\n")
    error = reach("apply", "-f", tmp_path, status=1).err
    assert error.count("\n") == 1
    assert "b.yaml:4" in error
    assert cause in error
    assert name not in routes(reach)


@pytest.mark.parametrize(
    "files",
    [
        {"Callable.json": {"enabled": True, "allowed_callers": ["*"]}},
        {"config.json": {"type": "function", "function": {"name": "today"}}},
        {"config.json": {"name": "today", "parameters": {"type": "object"}}},
        {"config.json": {"name": "today"}, "handler.py": {}},
    ],
)
def test_a_hosted_skills_files_are_sent_to_reach_host(reach, tmp_path, files):
    (folder := tmp_path / "tools" / "today").mkdir(parents=True)
    for name, body in files.items():
        (folder / name).write_text(json.dumps(body), "utf-8-sig")
    for path in (tmp_path, folder, first := folder / next(iter(files))):
        error = reach("apply", "-f", path, "--dry-run", status=1).err
        assert error.count("\n") == 1
        assert f"{first}: " in error
        assert "`reach host DIR`" in error


def test_documents_are_applied_whatever_their_file_is_called_or_lies_beside(reach, tmp_path):
    (tmp_path / "config.json").write_text('{"route": {"name": "named", "target_skill": "x"}}')
    (folder := tmp_path / "count").mkdir()
    (folder / "skill.yaml").write_text("name: beside")
    (folder / "handler.py").touch()
    changes = reach("apply", "-f", tmp_path, "--dry-run", "--json").json
    assert {change["name"] for change in changes} == {"named", "beside"}


def test_json_on_stdin_is_read_as_from_a_file(reach):
    route = {"name": "piped", "target_skill": "x", "description": "🚀"}
    piped = json.dumps({"route": route}, indent="\t").encode("utf-8-sig")
    [change] = reach("apply", "-f", "-", "--dry-run", "--json", stdin=piped).json
    assert change["after"] == route


def test_a_token_works_until_it_is_revoked(reach, mesh, unique, monkeypatch):
    subject = unique("person")
    first = reach("token", subject, "--kind", "human", "--role", "auditor", "--ttl", "1h", "--json")
    issued = first.json
    assert (issued["kind"], issued["roles"]) == ("human", ["auditor"])
    assert issued["expires_at_ms"] - issued["issued_at_ms"] == 3_600_000
    second = reach("token", subject).out.removesuffix("\n")

    def complaint(token):
        with monkeypatch.context() as patch:
            patch.setenv("REACH_TOKEN", token)
            return reach("get", "tasks", "--json", status=None).err

    assert not complaint(issued["token"])
    reach("revoke", "--id", issued["token_id"])
    until(lambda: "revoked" in complaint(issued["token"]))
    assert not complaint(second)
    reach("revoke", subject)
    until(lambda: "revoked" in complaint(second))


def test_login_stores_only_a_token_that_the_mesh_accepts(reach, mesh, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("REACH_TOKEN")
    assert "UNAUTHENTICATED" in reach("login", stdin=b"forged\n", status=1).err
    assert "reach login" in reach("get", "tasks", status=1).err
    token = mesh.token("ada", kind="human")
    assert "as ada" in reach("login", mesh.http_url, stdin=f"{token}\r\n".encode()).out
    assert reach("get", "tasks", "--json").json == []


def test_a_drained_agent_is_no_candidate_until_it_is_put_back(reach, provider):
    def candidates():
        return reach("preview", f"{provider}.echo", "--json").json["candidates"]

    reach("drain", provider)
    try:
        until(lambda: not candidates())
        [row] = [row for row in reach("get", "agents").out.splitlines() if provider in row]
        assert "drained" in row
    finally:
        reach("drain", provider, "--undo")
    until(candidates)


def test_a_list_that_was_cut_short_says_so(reach, unique):
    for _ in range(3):
        reach("token", unique("agent"))
    query = ("audit", "list", "--kind", "token", "--json", "--limit")
    until(lambda: len(reach(*query, 3).json) == 3)
    result = reach(*query, 2)
    older, newer = result.json
    assert older["sequence"] < newer["sequence"]
    assert "raise --limit" in result.err
