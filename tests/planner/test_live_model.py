"""The protocol against a real model, served on loopback. It prints the plans as they are."""

import os

import pytest

from agent_reach_sdk import ReachError

MODEL = os.environ.get("REACH_PLANNER_URL"), os.environ.get("REACH_PLANNER_MODEL")
REQUESTS = {
    "find the slowest regions in May": ["slowest_regions"],
    "which 3 regions had the slowest sales in March?": ["slowest_regions"],
    "send a report on the regions north and west to finance": ["send_report"],
    "find the slowest regions of May and send the report to finance": [
        "slowest_regions",
        "send_report",
    ],
}


@pytest.mark.live_model
@pytest.mark.timeout(1200)
def test_a_real_model_gives_plans_that_the_mesh_accepts(start_planner, asker):
    assert all(MODEL), "set REACH_PLANNER_URL and REACH_PLANNER_MODEL"
    ran = right = 0
    with start_planner(*MODEL) as planner:
        planner.wait_for("serves")
        for request, skills in REQUESTS.items():
            try:
                plan = asker.plan(request)
            except ReachError as error:
                if error.reason != "NO_PLAN":
                    raise
                print(f"{request}\n{error}\n")
                continue
            print(f"{request}\n{plan}\n")
            asker.ask(plan, confirm=True).wait_result()
            ran += 1
            right += [step.skill for step in plan.steps] == skills
    print(f"{ran} of {len(REQUESTS)} plans ran; {right} had the right skills in the right order")
    assert ran
