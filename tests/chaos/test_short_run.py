"""`make chaos` in small: every kind of fault once."""

import pytest

from chaos import faults, run
from chaos.checker import judge
from chaos.cluster import Cluster

SEED, TASKS, FAULTS = 1, 500, len(faults.KINDS)
LIMIT_S = 240


@pytest.mark.timeout(600)
def test_every_promise_holds_through_every_kind_of_fault(tmp_path):
    with Cluster(tmp_path, gateways=False) as cluster:
        history = run.run(cluster, SEED, TASKS, FAULTS, LIMIT_S)
    assert judge(history, run.minimum(SEED, TASKS, FAULTS)) == {}, f"the logs are in {tmp_path}"
    assert any(task.attempt > 1 for task in history.tasks)
