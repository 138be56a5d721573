from reach_executor.pacing import ENOUGH_ITEMS, MAX_HOLD_S, STEP_S, Pacing

COMMIT_S = 0.0004


def commit_after(pacing, now, *, gap_s=0.0005, items=1, open_tasks=3):
    """Returns whether the next commit is held back, and the time."""
    ended = now + gap_s + COMMIT_S
    return pacing.should_hold(items, open_tasks, now + gap_s, ended), ended


def holding():
    pacing = Pacing()
    _, now = commit_after(pacing, 100.0)
    held, now = commit_after(pacing, now)
    assert held
    return pacing, now


def test_only_small_commits_of_several_tasks_in_quick_succession_are_held():
    for unlike in ({"open_tasks": 1}, {"items": ENOUGH_ITEMS}, {"gap_s": 0.01}):
        pacing, now = holding()
        assert not commit_after(pacing, now, **unlike)[0], unlike


def test_a_hold_goes_on_only_while_the_loop_is_busy_and_within_its_bounds():
    for queued, busy_s, held_s, goes_on in (
        (5, STEP_S, STEP_S, True),
        (5, 0, STEP_S, False),
        (ENOUGH_ITEMS, STEP_S, STEP_S, False),
        (5, STEP_S, MAX_HOLD_S + STEP_S, False),
    ):
        pacing, now = holding()
        assert pacing.should_hold_on(queued, busy_s, now + held_s) == goes_on


def test_a_batch_that_took_several_steps_to_gather_is_followed_by_another_hold():
    for steps in (1, 2):
        pacing, now = holding()
        for left in reversed(range(steps)):
            now += STEP_S
            pacing.should_hold_on(5 if left else ENOUGH_ITEMS, STEP_S, now)
        assert commit_after(pacing, now, items=ENOUGH_ITEMS)[0] == (steps > 1)


def share_of_time_held(gathered):
    pacing, began = holding()
    now, held_s = began, 0
    while now < began + 10:
        held, now = commit_after(pacing, now)
        if held:
            now, held_s = now + STEP_S, held_s + STEP_S
            assert not pacing.should_hold_on(gathered, 0, now)
    return held_s / (now - began)


def test_a_lone_caller_beside_long_tasks_is_hardly_ever_held():
    assert share_of_time_held(gathered=1) < 0.01
    assert share_of_time_held(gathered=8) > 0.5
