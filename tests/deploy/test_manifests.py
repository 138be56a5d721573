"""Every overlay, with every component, against a real API server."""

import base64
import copy
import subprocess

import pytest

from reach_cli.local.authority import Authority
from reach_cli.local.mesh import SERVICES
from tests.deploy.apiserver import Refused
from tests.deploy.image import instructions
from tests.deploy.manifests import (
    ROOT,
    allows,
    copy_overlay,
    labels,
    named,
    render,
    selects,
    workloads,
)

OVERLAYS = sorted(path.name for path in (ROOT / "deploy/k8s/overlays").iterdir())
AGENTS, MONITORING = {"agent-reach/agents": "true"}, {"agent-reach/monitoring": "true"}


@pytest.fixture(scope="module", params=OVERLAYS)
def objects(request, tmp_path_factory, apiserver):
    folder = tmp_path_factory.mktemp(request.param)
    options = []
    if request.param == "production":
        (folder / "url").write_text("postgresql://reach:secret@db.example.com/reach\n")
        options = ["--database-url", folder / "url", "--database-ca", Authority(folder).file]
    overlay = copy_overlay(request.param, folder / "k8s")
    # A namespace of its own, which also shows that the overlay's can be changed.
    kustomization = overlay / "kustomization.yaml"
    text = kustomization.read_text()
    kustomization.write_text(text.replace("namespace: agent-reach", f"namespace: {request.param}"))
    rendered = render(overlay, "--namespace", request.param, *options)
    apiserver.apply(rendered)
    return rendered


def pod_of(workload):
    spec = copy.deepcopy(workload["spec"]["template"]["spec"])
    for claim in workload["spec"].get("volumeClaimTemplates", []):
        name = claim["metadata"]["name"]
        spec["volumes"].append({"name": name, "persistentVolumeClaim": {"claimName": name}})
    metadata = workload["metadata"] | {"labels": labels(workload)}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def test_the_restricted_level_admits_the_pod_of_every_workload(objects, apiserver):
    pods = [pod_of(workload) for workload in workloads(objects).values()]
    admitted = apiserver.apply(pods, "--dry-run=server")
    assert all(f"pod/{name} " in admitted for name in (*SERVICES, "etcd", "sample-agent"))


def test_a_workload_that_breaks_the_restricted_level_fails(objects, apiserver):
    workload = copy.deepcopy(workloads(objects)["router"])
    del workload["spec"]["template"]["spec"]["containers"][0]["securityContext"]["capabilities"]
    with pytest.raises(Refused, match='would violate PodSecurity "restricted'):
        apiserver.apply([workload], "--dry-run=server")
    with pytest.raises(Refused, match='forbidden: violates PodSecurity "restricted'):
        apiserver.apply([pod_of(workload)], "--dry-run=server")


@pytest.mark.parametrize(("kind", "name"), [("Deployment", "router"), ("ServiceMonitor", "etcd")])
def test_an_unknown_field_fails(objects, apiserver, kind, name):
    misspelt = copy.deepcopy(named(objects, kind)[name])
    misspelt["spec"]["replica"] = 2
    with pytest.raises(Refused, match=r"spec\.replica"):
        apiserver.apply([misspelt], "--dry-run=server")


def test_every_part_of_the_mesh_has_probes_resources_and_a_budget(objects):
    user = int(dict(instructions())["USER"].partition(":")[0])
    for name in (*SERVICES, "etcd"):
        workload = workloads(objects)[name]
        pod = workload["spec"]["template"]["spec"]
        (container,) = pod["containers"]
        assert {"startupProbe", "livenessProbe", "readinessProbe"} <= container.keys()
        assert {"cpu", "memory"} <= container["resources"]["requests"].keys()
        assert "memory" in container["resources"]["limits"]
        assert pod["securityContext"]["runAsUser"] == user != 0
        budget = named(objects, "PodDisruptionBudget")[name]["spec"]
        assert selects(budget["selector"], labels(workload))


def test_every_secret_that_a_workload_mounts_exists_and_no_other(objects):
    mounted = {
        volume["secret"]["secretName"]
        for workload in workloads(objects).values()
        for volume in workload["spec"]["template"]["spec"]["volumes"]
        if "secret" in volume
    }
    assert mounted == named(objects, "Secret").keys()


def test_only_the_registry_gets_the_signing_key_and_no_pod_a_ca_key(objects):
    holders = {}
    for name, secret in named(objects, "Secret").items():
        for key, value in secret["data"].items():
            if b"PRIVATE KEY" in base64.b64decode(value) and key != "tls.key":
                holders[key] = [*holders.get(key, []), name.rpartition("-")[0]]
    assert holders == {"signing.key": ["registry"], "audit.key": ["audit"]}


def test_the_policies_open_what_users_need(objects):
    needed = [(AGENTS, name, 7700) for name in ("registry", "executor", "gateway")]
    needed += [(MONITORING, name, 9090) for name in SERVICES]
    needed += [(MONITORING, "etcd", 2381), ("executor", AGENTS, 8301)]
    needed += [(name, None, 5432) for name in ("executor", "audit")]
    needed += [(name, None, 443) for name in ("registry", "router", "executor")]
    needed += [("registry", None, 6443), ("executor", "executor", 7700)]
    assert [each for each in needed if not allows(objects, *each)] == []


def test_the_policies_close_the_rest(objects):
    closed = [(source, "etcd", 2379) for source in ("executor", "sample-agent", AGENTS, None)]
    closed += [({}, "registry", 7700), (AGENTS, "audit", 7700), (AGENTS, "executor", 9090)]
    closed += [("gateway", None, 443), ("sample-agent", None, 5432), ("executor", {}, 8301)]
    assert [each for each in closed if allows(objects, *each)] == []


def test_the_repository_holds_no_secret():
    search = ["git", "grep", "-lE", "PRIVATE KEY|kind: Secret|secretGenerator", "--", "deploy"]
    found = subprocess.run(search, cwd=ROOT, capture_output=True, text=True)
    assert (found.returncode, found.stdout) == (1, "")
