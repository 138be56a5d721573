import os
import signal

from tests.support.stage import Stage
from tests.support.waiting import until
from tools.servers import Etcd

HEALTHY = {
    "registry": "ready",
    "router": "ready",
    "executor": "ready",
    "audit": "ready",
    "gateway": "listed",
}


def reaches(reach, **changed):
    """Returns each service's problems, once the states are the healthy ones with these changes."""

    def check():
        status, answer = reach("status", "--json")
        rows = answer["replicas"]
        if {row["service"]: row["state"] for row in rows} != HEALTHY | changed:
            return None
        assert (status, answer["healthy"]) == ((1, False) if changed else (0, True))
        return {row["service"]: " ".join(row["problems"]) for row in rows}

    return until(check)


def test_a_healthy_mesh_has_no_problems_and_only_operators_may_ask(observed, reach):
    assert not any(reaches(reach).values())
    assert reach("status", token=observed.token("reader", roles=["auditor"]))[0] == 0
    status, said = reach("status", token=observed.token("anyone"))
    assert status == 1
    assert "admin or auditor" in said


def test_a_missing_service_is_named_with_what_it_does_to_the_others(observed, reach):
    router = observed["router"]
    router.stop()
    try:
        problems = reaches(reach, router="missing", executor="degraded")
        assert "no router has answered" in problems["executor"]
        assert "no router is running" in reach("status")[1]
    finally:
        router.start()
    reaches(reach)


def test_a_frozen_replica_is_unreachable(observed, reach):
    os.kill(observed["audit"].pid, signal.SIGSTOP)
    try:
        status, answer = reach("status", "--json")
    finally:
        os.kill(observed["audit"].pid, signal.SIGCONT)
    [audit] = [row for row in answer["replicas"] if row["service"] == "audit"]
    assert (status, audit["state"]) == (1, "unreachable")
    assert "does not answer the registry" in audit["problems"][0]
    reaches(reach)


def test_a_registry_that_has_lost_etcd_says_so(new_mesh, tmp_path):
    with Etcd(tmp_path) as etcd:
        mesh = new_mesh(etcd=etcd.address, services=["registry"])
        mesh.start()
    try:
        with Stage(mesh) as stage:
            [problem] = until(lambda: stage.admin.CheckReplica().problems)
    finally:
        mesh.kill()
    assert "etcd" in problem
