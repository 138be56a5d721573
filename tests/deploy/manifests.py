"""Renders the overlays as a user would, and reads the result."""

import shutil
import subprocess
from pathlib import Path

import yaml

from reach_cli.main import run
from tools.programs import find

ROOT = Path(__file__).resolve().parents[2]


def copy_overlay(name, directory):
    """With every component switched on, and without the developer's own secrets."""
    shutil.copytree(ROOT / "deploy/k8s", directory, ignore=shutil.ignore_patterns("secrets"))
    overlay = directory / "overlays" / name
    kustomization = yaml.safe_load((overlay / "kustomization.yaml").read_text())
    components = sorted((directory / "components").iterdir())
    kustomization["components"] = [f"../../components/{each.name}" for each in components]
    (overlay / "kustomization.yaml").write_text(yaml.safe_dump(kustomization))
    return overlay


def render(overlay, *secrets_options):
    assert run(["secrets", str(overlay / "secrets"), *map(str, secrets_options)]) == 0
    command = [find("kube-apiserver").with_name("kubectl"), "kustomize", overlay]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return list(yaml.load_all(done.stdout, yaml.CSafeLoader))


def named(objects, *kinds):
    return {each["metadata"]["name"]: each for each in objects if each["kind"] in kinds}


def workloads(objects):
    return named(objects, "Deployment", "StatefulSet")


def labels(workload):
    return workload["spec"]["template"]["metadata"]["labels"]


def selects(selector, held):
    expressions = selector.get("matchExpressions", [])
    assert all(each["operator"] == "In" for each in expressions)
    return selector.get("matchLabels", {}).items() <= held.items() and all(
        held.get(each["key"]) in each["values"] for each in expressions
    )


def allows(objects, source, target, port):
    """Whether the network policies allow a TCP connection.

    An end is a workload's name, the labels of another namespace, or None outside the cluster.
    """
    pods = {name: labels(workload) for name, workload in workloads(objects).items()}
    policies = [policy["spec"] for policy in named(objects, "NetworkPolicy").values()]

    def fits(peer, end):
        ((kind, selector),) = peer.items()
        if kind == "podSelector":
            return isinstance(end, str) and selects(selector, pods[end])
        assert kind == "namespaceSelector"
        return isinstance(end, dict) and selects(selector, end)

    def opens(rule, peers, other):
        ports = [e["port"] for e in rule.get("ports", []) if e.get("protocol", "TCP") == "TCP"]
        on_port = "ports" not in rule or port in ports
        return on_port and (peers not in rule or any(fits(peer, other) for peer in rule[peers]))

    def passes(own, direction, peers, other):
        if not isinstance(own, str):
            return True
        binding = [
            policy
            for policy in policies
            if direction in policy["policyTypes"] and selects(policy["podSelector"], pods[own])
        ]
        rules = [rule for policy in binding for rule in policy.get(direction.lower(), [])]
        return not binding or any(opens(rule, peers, other) for rule in rules)

    return passes(source, "Egress", "to", target) and passes(target, "Ingress", "from", source)
