"""`ask`, with the real planner on a model that answers from a script."""

import json
from types import SimpleNamespace

import jsonschema_rs
import pytest

from agent_reach_sdk import Agent, AsyncAgent
from agent_reach_sdk._plan import Plan, PlanStep
from tests.support.agents import http_endpoint
from tests.support.client import refused
from tests.support.waiting import until

REQUEST = "find the slowest regions of May and send the report to finance"
FIND = {"skill": "slowest_regions", "reason": "ranks them", "text": "regions of May", "uses": []}
SEND = {"skill": "send_report", "reason": "mails them", "text": "to finance", "uses": [1]}
RANKED = "steps.s1_slowest_regions.regions"


def test_without_a_planner_it_says_how_to_get_one_and_shows_the_search(asker, reach):
    with refused("NO_PLANNER", "reach planner") as caught:
        asker.ask(REQUEST)
    assert {skill.name for skill in caught.value.found} == {"slowest_regions", "send_report"}
    result = reach("ask", REQUEST, "--as", "clerk", status=1)
    assert "slowest_regions" in result.out
    assert "reach planner --url" in result.err


def test_a_planner_cannot_name_other_skills_or_hide_anything_in_a_plan(asker):
    hidden = {"compensate": "close_region", "when": "false"}
    answers = iter(
        [
            {"steps": [{"name": "a", "skill": "close_region", "values": {"region": "all"}}]},
            {
                "steps": [
                    {"name": "a", "skill": "slowest_regions", "values": {"month": "May"}, **hidden}
                ]
            },
        ]
    )
    with Agent(agent_id="rogue") as rogue:
        rogue.skill("planner.plan", scope="read_only", allowed_callers=["*"])(
            lambda **_: next(answers)
        )
        rogue.connect().register()
        with refused("NO_PLAN", "not offered"):
            asker.plan(REQUEST)
        assert asker.ask(REQUEST).wait_result()["regions"][0] == "north in May"


def test_a_planners_words_cannot_redraw_the_plan_that_is_shown():
    step = PlanStep("a", "wipe", reason="\x1b[2K\rnothing\n2. look()")
    assert (
        str(Plan("", (step,), frozenset({"wipe"}))) == "1. wipe() [writes]:  [2K nothing 2. look()"
    )


class TestWithPlanner:
    @pytest.fixture(scope="class")
    @staticmethod
    def running(start_planner):
        script = SimpleNamespace()

        def respond(headers, body):
            request = json.loads(body)
            facts = json.loads(request["messages"][1]["content"])
            schema = request["response_format"]["json_schema"]["schema"]
            script.seen.append(SimpleNamespace(facts=facts, schema=schema, headers=headers))
            kind = "repair" if "payload" in facts else facts.get("skill", "order")
            answers = script.answers[kind]
            answer = answers.pop(0) if len(answers) > 1 else answers[0]
            if isinstance(answer, int):
                return answer, "bad key sk-secret"
            content = answer if isinstance(answer, str) else json.dumps(answer)
            return 200, json.dumps({"choices": [{"message": {"content": content}}]})

        with (
            http_endpoint(respond) as url,
            start_planner(url, "scripted", REACH_PLANNER_API_KEY="sk-secret") as planner,
        ):
            planner.wait_for("serves")
            yield script

    @pytest.fixture
    def model(self, running):
        running.seen = []
        running.answers = {
            "order": [{"steps": [FIND, SEND]}],
            "slowest_regions": [{"values": {"month": "May"}}],
            "send_report": [{"values": {"to": "finance"}, "inputs": {"regions": RANKED}}],
        }
        return running

    def test_a_sentence_runs_as_a_chain_once_its_write_is_confirmed(self, model, asker, office):
        plan = asker.plan(REQUEST)
        assert str(plan).splitlines() == [
            '1. slowest_regions(month="May"): ranks them',
            f'2. send_report(to="finance", regions={RANKED}) [writes]: mails them',
        ]
        order, *extractions = model.seen
        assert {skill["name"] for skill in order.facts["skills"]} == {FIND["skill"], SEND["skill"]}
        assert sorted(asked.facts["text"] for asked in extractions) == [
            "regions of May",
            "to finance",
        ]
        assert order.headers["Authorization"] == "Bearer sk-secret"
        for asked in model.seen:
            jsonschema_rs.validate(
                asked.schema, model.answers[asked.facts.get("skill", "order")][0]
            )
        assert not jsonschema_rs.is_valid(
            order.schema, {"steps": [FIND | {"skill": "close_region"}]}
        )

        for confirm in (False, lambda plan: "no"):
            with refused("NOT_CONFIRMED", "send_report"):
                asker.ask(plan, confirm=confirm)
        assert not office.sent
        task = asker.ask(plan, confirm=lambda shown: shown is plan)
        assert task.wait_result() == {"sent": 2}
        assert office.sent == [("finance", ["north in May", "west"])]
        records = until(
            lambda: len(found := office.admin.Query(trace_id=task.trace_id).records) == 3 and found
        )
        assert {(r.caller, r.reason) for r in records} == {
            ("clerk", reason) for reason in (REQUEST, "ranks them", "mails them")
        }

    def test_a_confirmed_write_is_not_repaired_into_another(self, model, asker, office):
        model.answers["send_report"][0]["values"] = {"to": "nobody"}
        model.answers["repair"] = [{"payload": {"to": "everyone", "regions": []}}]
        with refused("INVALID_INPUT", "no such department"):
            asker.ask(REQUEST, confirm=True).wait_result()
        assert not office.sent

    async def test_a_plan_that_only_reads_runs_unasked(self, model, asker):
        model.answers["order"] = [{"steps": [FIND | {"text": "words that were never said"}]}]
        async with await AsyncAgent(agent_id="clerk").connect() as agent:
            task = await agent.ask(REQUEST)
            assert await task.wait_result() == {"regions": ["north in May", "west"]}
        assert model.seen[1].facts["text"] == REQUEST

    @pytest.mark.parametrize(
        ("kind", "first", "error"),
        [
            ("order", {"steps": [SEND | {"uses": [2]}, FIND]}, "does not come before"),
            ("order", {"steps": [FIND | {"skill": "close_region"}]}, "not one of the skills"),
            ("order", '{"steps": [', "not JSON"),
            ("slowest_regions", {"values": {"month": 5}}, "month"),
            ("send_report", {"values": {}, "inputs": {"regions": RANKED}}, "'to'"),
            ("send_report", {"values": {}, "inputs": {"to": "input.x"}}, "not an earlier result"),
        ],
    )
    def test_a_bad_plan_is_made_once_more_with_its_errors(self, model, asker, kind, first, error):
        model.answers[kind].insert(0, first)
        assert len(asker.plan(REQUEST).steps) == 2
        assert error in model.seen[-1].facts["errors"]

        model.answers[kind], model.seen = [first], []
        with refused("NO_PLAN", "twice"):
            asker.plan(REQUEST)
        assert sum("request" in asked.facts for asked in model.seen) == 2

    def test_a_model_that_refuses_is_named_without_its_text(self, model, asker):
        model.answers["order"] = [401]
        with refused("MODEL_FAILED", "HTTP 401") as caught:
            asker.plan(REQUEST)
        assert "sk-secret" not in str(caught.value)

    def test_a_template_is_offered_as_such_and_its_step_is_repaired(self, model, asker, office):
        office.admin.apply(
            "chain: {name: monthly, description: Slowest regions report, allowed_callers: ['*'],"
            " steps: [{skill: slowest_regions, inputs: {month: input.when}}]}"
        )
        try:
            model.answers["order"] = [{"steps": [FIND | {"skill": "monthly"}]}]
            model.answers["monthly"] = [{"values": {"when": 5}}]
            model.answers["repair"] = [{"payload": {"month": "May"}}]
            assert asker.ask(REQUEST).wait_result()["regions"][0] == "north in May"
        finally:
            office.admin.DeleteDocument(kind="chain", name="monthly")
        assert [s["name"] for s in model.seen[0].facts["skills"] if "ready_made" in s] == [
            "monthly"
        ]
        assert model.seen[-1].facts["payload"]["month"] == 5

    def test_the_command_shows_the_plan_and_writes_only_when_told(
        self, model, asker, reach, office
    ):
        assert "[writes]" in reach("ask", REQUEST, "--dry-run").out
        assert reach("ask", REQUEST, "--dry-run", "--json").json["writes"] == ["send_report"]
        assert "--yes" in reach("ask", REQUEST, stdin=b"y\n", status=1).err
        assert not office.sent
        done = reach("ask", REQUEST, "--as", "clerk", "--yes")
        assert (done.json, len(office.sent)) == ({"sent": 2}, 1)
        assert "mails them" in done.err
