"""The console, in a real browser on a real mesh."""

import json

from playwright.sync_api import expect

from tests.gateway.client import send
from tests.support.stage import WRITE, name, state

MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'
BIG = 2**53 + 1


def main(page):
    return page.locator("main")


def click(page, label):
    main(page).get_by_role("button", name=label, exact=True).click()


def test_the_link_signs_in_and_a_bad_token_does_not(page, stage):
    expect(page.locator(".viewer")).to_contain_text("admin")
    assert "token" not in page.url
    page.get_by_role("button", name="Sign out").click()
    page.get_by_label("Token").fill("forged")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("not valid")
    page.get_by_label("Token").fill(stage.caller.token)
    page.keyboard.press("Enter")
    expect(page.locator(".viewer")).to_contain_text(stage.caller.subject)
    expect(main(page)).to_contain_text("No agent is online")


def test_agents_and_their_calls_show_live_and_one_can_be_drained(page, stage):
    stage.allow()
    link = stage.attach(name("000"), agent={"agent_name": MARKUP})
    for _ in range(20):
        stage.submit()
    expect(page.locator(".edge", has_text=stage.caller.subject)).to_contain_text("20 calls")
    row = page.get_by_role("row").filter(has_text=link.agent.subject)
    expect(row).to_contain_text(MARKUP)
    row.get_by_role("button", name="Drain").click()
    expect(row).to_contain_text("drained")
    assert stage.admin.Preview(skill=stage.skill).candidates[0].left_out_because


def test_a_skill_is_found_tried_and_followed_to_its_end(page, stage):
    properties = {
        "count": {"type": "integer"},
        "city": {"type": "string"},
        "unit": {"enum": ["c", "f"]},
    }
    schema = json.dumps({"properties": properties, "required": ["count"]})
    link = stage.attach(description=f"Weighs zeppelins {MARKUP}", input_schema_json=schema)
    page.get_by_role("link", name="Skills").click()
    page.get_by_label("Search skills").fill("zeppelin")
    page.locator(".tile", has_text=stage.skill).click()
    page.get_by_label("count").fill(str(BIG))
    page.get_by_label("unit").select_option(label="f")
    click(page, "Run")

    dispatch = link.next()
    assert json.loads(dispatch.payload_json) == {"count": BIG, "unit": "f"}
    link.report(dispatch, progress={"fraction": 0.5, "message": MARKUP})
    link.report(dispatch, chunk=MARKUP)
    expect(page.get_by_label("Progress")).to_have_js_property("value", 0.5)
    expect(page.locator(".stream")).to_have_text(MARKUP)
    question = {"text": "Which hangar?", "schema_json": '{"type": "integer"}'}
    asked = link.agent.Submit(parent_token=dispatch.dispatch_token, question=question).task
    page.get_by_label("answer").fill("7")
    click(page, "Reply")
    assert stage.ended(asked).output_json == "7"

    link.finish(dispatch, {"weight": BIG, "note": MARKUP})
    expect(page.locator(".output")).to_contain_text(str(BIG))
    expect(page.locator(".waterfall")).to_contain_text(f"attempt 1 · {link.agent.subject}")
    expect(page.locator("main img, main b")).to_have_count(0)


def test_a_task_is_listed_with_its_progress_and_cancelled(page, stage):
    stage.allow()
    link = stage.attach()
    task = stage.submit()
    link.report(link.next(), progress={"fraction": 0.25, "message": "a quarter"})
    page.get_by_role("link", name="Tasks").click()
    page.get_by_label("Skill", exact=True).fill(stage.skill)
    page.keyboard.press("Tab")
    expect(page.locator("tbody tr")).to_have_count(1)
    expect(page.locator("tbody tr")).to_contain_text("a quarter")
    page.get_by_role("link", name=stage.skill).click()
    click(page, "Cancel")
    assert state(stage.ended(task)) == "cancelled"


def test_a_route_is_checked_applied_previewed_edited_and_deleted(page, stage):
    link = stage.attach()

    def preview(expected):
        page.get_by_role("link", name="Preview").click()
        page.get_by_label("Skill").fill(stage.skill)
        page.get_by_label("Caller").fill("visitor")
        page.get_by_label("Context").fill('{"team": "no"}')
        click(page, "Preview")
        expect(page.locator(".notice")).to_contain_text(expected)

    preview("UNKNOWN_SKILL")
    page.get_by_role("link", name="Rules").click()
    editor = page.get_by_label("Document", exact=True)
    route = f"route:\n  name: {stage.skill}\n  target_skill: {stage.skill}\n  description: 'no'\n"
    editor.fill(route + "  condition: context.team ==")
    click(page, "Dry run")
    expect(page.get_by_role("alert")).to_contain_text("body:5")
    editor.fill(route + '  condition: context.team == "no"')
    click(page, "Dry run")
    expect(page.locator(".diff")).to_contain_text(f"+   target_skill: {stage.skill}")
    assert not stage.admin.Preview(
        source="visitor", skill=stage.skill, context_json='{"team": "no"}'
    ).allowed
    click(page, "Apply")
    expect(main(page)).to_contain_text("Applied.")
    preview("Allowed")
    expect(main(page)).to_contain_text(link.agent.subject)

    main(page).get_by_role("link", name=stage.skill).click()
    expect(main(page).get_by_role("button", name="Delete")).to_be_visible()
    click(page, "Dry run")
    expect(page.locator("main .badge")).to_have_text("unchanged")
    page.once("dialog", lambda dialog: dialog.accept())
    click(page, "Delete")
    page.wait_for_url("**/#/documents")
    preview("UNKNOWN_SKILL")


def test_an_approval_is_decided_and_found_in_a_verified_audit(page, stage):
    stage.allow()
    link = stage.attach(scope=WRITE, require_permission=True)
    task = stage.submit({"amount": BIG}, reason=MARKUP)
    page.get_by_role("link", name="Approvals").click()
    request = page.locator(".card", has_text=stage.skill)
    expect(request).to_contain_text(str(BIG))
    expect(request).to_contain_text(MARKUP)
    request.get_by_label("Reason").fill("looks right")
    request.get_by_role("button", name="Approve").click()
    link.finish(link.next())
    expect(request).to_have_count(0)

    stage.audited(3, task_id=task.task_id)
    page.goto(f"/#/audit/{task.trace_id}")
    expect(page.locator(".notice")).to_contain_text("Intact")
    expect(page.locator(".record")).to_have_count(3)
    page.locator(".record", has_text="approved").click()
    expect(page.locator(".more").filter(visible=True)).to_contain_text("looks right")


def test_an_approver_sees_all_of_the_payload_and_its_files(page, stage):
    stage.allow()
    stage.attach(scope=WRITE, require_permission=True)
    gateway, token = stage.mesh["gateway"].address, stage.caller.token
    file = send(gateway, "POST", "/v1/files?name=payees.csv", b"eve", token).body
    payload = {"amount": "\u202e0001", "filler": "a " * 60_000, "to": "the-last-word"}
    call = {"skill": stage.skill, "payload": payload, "files": [file], "wait_ms": 0}
    task_id = send(gateway, "POST", "/v1/tasks", call, token).body["task_id"]
    page.get_by_role("link", name="Approvals").click()
    request = page.locator(".card", has_text=stage.skill)
    expect(request).to_contain_text("\\u202e0001")
    request.get_by_role("button", name="more characters").click()
    expect(request).to_contain_text("the-last-word")
    with page.expect_download() as saved:
        request.get_by_role("button", name="payees.csv (3 bytes)").click()
    assert saved.value.path().read_bytes() == b"eve"
    stage.caller.CancelTask(task_id=task_id)


def test_a_run_whose_answer_was_lost_is_not_made_twice(page, stage):
    link = stage.attach(scope=WRITE)
    lost = []

    def lose_the_answer(route):
        lost.append(route.fetch().json()["task_id"])
        route.abort()

    page.goto(f"/#/skills/{stage.skill}")
    page.route("**/v1/tasks", lose_the_answer, times=1)
    click(page, "Run")
    expect(main(page)).to_contain_text("cannot be reached")
    link.finish(link.next())
    click(page, "Run")
    expect(page.locator(".facts", has_text="Started")).to_contain_text(lost[0])
    click(page, "Run")
    assert link.next().task_id != lost[0]


def test_the_browser_itself_refuses_markup_and_inline_scripts(browser, mesh):
    with browser.new_context() as context:
        page = context.new_page()
        page.goto(mesh.http_url)
        attempt = (
            "() => { try { document.body.innerHTML = '<b>x</b>' } catch (e) { return e.name } }"
        )
        assert page.evaluate(attempt) == "TypeError"
        assert context.request.get(f"{mesh.http_url}/console/..%2f__init__.py").status == 404
