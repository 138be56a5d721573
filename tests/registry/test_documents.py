import json
from concurrent.futures import ThreadPoolExecutor

from tests.support.client import refused
from tests.support.waiting import until


def route(name, target="x", **fields):
    body = json.dumps({"name": name, "target_skill": target, **fields})
    return {"kind": "route", "name": name, "body_json": body}


def stored(client, prefix):
    documents = client.ListDocuments().documents
    return {doc.name: json.loads(doc.body_json) for doc in documents if doc.name.startswith(prefix)}


def test_one_bad_document_stores_none(first, unique):
    name = unique("route")
    with refused("INVALID_DOCUMENT"):
        first.Apply(documents=[route(name), route(f"{name}2", condition="1 +")])
    with refused("INVALID_DOCUMENT", "twice"):
        first.Apply(documents=[route(name), route(name, priority=2)])
    assert not stored(first, name)


def test_a_dry_run_reports_the_change_and_stores_nothing(first, second, unique):
    name = unique("route")
    (made,) = first.Apply(documents=[route(name)]).changes
    (change,) = second.Apply(documents=[route(name, priority=2)], dry_run=True).changes
    assert (made.before_json, change.before_json) == ("", made.after_json)
    assert json.loads(change.after_json)["priority"] == 2
    assert "priority" not in stored(second, name)[name]
    second.DeleteDocument(kind="route", name=name)
    with refused("NOT_FOUND"):
        first.DeleteDocument(kind="route", name=name)

    def trail():
        records = first.Query(kind="document").records
        return [record.outcome for record in records if record.rule == f"route/{name}"]

    until(lambda: trail() == ["deleted", "applied"])


def test_large_concurrent_applies_are_each_seen_whole(first, second, watch, unique):
    name = unique("bulk")

    def apply(client, mark):
        routes = [route(f"{name}.{n}", description=mark * 1500) for n in range(1100)]
        return client.Apply(documents=routes).changes

    with ThreadPoolExecutor(2) as pool:
        replies = list(pool.map(apply, (first, second), "ab"))
    assert sorted(sum(bool(c.before_json) for c in reply) for reply in replies) == [0, 1100]
    until(lambda: len({body["description"] for body in stored(second, name).values()}) == 1)
    until(lambda: watch.news(name))
    for update in watch.updates:
        bodies = [json.loads(e.document.body_json) for e in update.entries if name in e.key]
        assert (len(bodies), len({body["description"] for body in bodies})) in ((0, 0), (1100, 1))


def test_an_owner_reaches_only_documents_about_its_skills(first, holder, unique):
    team = unique("team")
    owner = holder("owner", roles=[f"owner:{team}.*"])
    first.Apply(documents=[route(f"{team}-theirs", "payroll")])
    owner.Apply(documents=[route(f"{team}-ours", f"{team}.*")])
    for documents in (
        [route(f"{team}-wide", f"{team}*")],
        [route(f"{team}-new", f"{team}.a"), route(f"{team}-theirs", f"{team}.a")],
        [{"kind": "skill", "name": f"{team}.a", "body_json": '{"aliases": ["payroll"]}'}],
    ):
        with refused("PERMISSION_DENIED"):
            owner.Apply(documents=documents)
    with refused("PERMISSION_DENIED"):
        owner.DeleteDocument(kind="route", name=f"{team}-theirs")
    with refused("PERMISSION_DENIED"):
        holder("owner", roles=["owner:*"]).apply("settings: {strict_dictionary: true}")
    assert list(stored(owner, "")) == [f"{team}-ours"]
    assert len(stored(holder("auditor", roles=["auditor"]), team)) == 2
    assert not stored(holder("agent"), "")
