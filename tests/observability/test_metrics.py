"""The dashboards and rules against real Prometheus, which scrapes a mesh under traffic."""

import json
import re
import subprocess
import time
from pathlib import Path
from urllib.parse import urlencode

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from agentreach.v1.common_pb2 import Agent
from agentreach.v1.executor_pb2 import SubmitRequest
from reach_cli.local.ports import free_block
from reach_executor import metrics
from reach_executor.core import admission
from reach_executor.core.task import SUCCEEDED
from reach_model.identity import Caller
from tests.support.client import refused
from tests.support.stage import WRITE, name
from tests.support.waiting import until
from tools.daemons import Daemon, ask_http
from tools.programs import find

ROOT = Path(__file__).parents[2]
RULES_FILE = ROOT / "deploy/prometheus/rules.yml"
RULES = [
    rule for group in yaml.safe_load(RULES_FILE.read_text())["groups"] for rule in group["rules"]
]
QUERIES = {
    f"{path.stem}: {panel['title']} {target['refId']}": target["expr"]
    for path in sorted((ROOT / "deploy/grafana").glob("*.json"))
    for panel in json.loads(path.read_text())["panels"]
    for target in panel.get("targets", ())
}
VARIABLES = {"$__rate_interval": "1m", "$__range": "1h", "$namespace": ".*", "$skill": ".*"}
RETRY = {"reason": "FLAKY", "retryable": True}


class Prometheus:
    def __init__(self, address):
        self._address = address
        self._started = time.time()

    def values(self, query):
        """All that a panel would draw."""
        for variable, value in VARIABLES.items():
            query = query.replace(variable, value)
        span = {"start": self._started, "end": time.time(), "step": 0.1}
        answer = ask_http(
            self._address, f"/api/v1/query_range?{urlencode({'query': query} | span)}"
        )
        assert answer, f"Prometheus rejects {query}"
        series = json.loads(answer)["data"]["result"]
        return [float(value) for each in series for _, value in each["values"]]

    def shows(self, query):
        return any(value > 0 for value in self.values(query))

    def sees(self, query):
        until(lambda: self.shows(query))


@pytest.fixture
def prometheus(observed, tmp_path):
    targets = [process.metrics_address for process in observed.processes]
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(RULES_FILE)],
        "scrape_configs": [{"job_name": "mesh", "static_configs": [{"targets": targets}]}],
    }
    (tmp_path / "prometheus.yml").write_text(json.dumps(config))
    address = f"127.0.0.1:{free_block(1)}"
    command = [
        find("prometheus"),
        f"--config.file={tmp_path}/prometheus.yml",
        f"--storage.tsdb.path={tmp_path}/data",
        f"--web.listen-address={address}",
    ]
    with Daemon(command, tmp_path / "log") as daemon:
        daemon.wait_until(lambda: ask_http(address, "/-/ready"))
        yield Prometheus(address)


def scrape(process, metric, **labels):
    text = ask_http(process.metrics_address, "/metrics").decode()
    return sum(
        sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if sample.name == metric and labels.items() <= sample.labels.items()
    )


def unknown_metrics(prometheus, query):
    """Those that a query names and Prometheus lacks, which `or` and `absent` would hide."""
    names = set(re.findall(r"[\w:]*\b(?:reach|process)_[\w:]+", query))
    return [metric for metric in names if not prometheus.values(metric)]


def test_every_panel_and_recording_rule_shows_the_traffic(stage, prometheus):
    executor, audit = stage.mesh["executor"], stage.mesh["audit"]
    stage.allow()
    stage.allow(write := name("write"))
    stage.allow(careful := name("careful"))
    stage.document("policy", target_skill=careful, effect="require_approval")
    slow = stage.register(agent={"metadata": {"sla_ms": "0.001"}, "max_concurrency": 1})
    writer = stage.register(skills=[{"name": write, "scope": WRITE}, {"name": careful}])
    waiting = stage.submit(skill=careful)
    prometheus.sees("count(reach_ready) == 5")  # A rate needs a sample from before.
    audit.stop()
    executor.kill()
    executor.start()
    executor.wait_ready()
    until(lambda: scrape(executor, "reach_adopted_tasks_total"))
    agent, writing = stage.link(slow), stage.link(writer)
    first = stage.submit()
    held = agent.next()
    queued = stage.submit()
    with refused("UNKNOWN_SKILL"):  # Its record has to wait for the audit service.
        stage.submit(skill=name("asked_for"))
    for query in ("reach_queued_tasks", "reach_audit_lag_seconds", "reach_problem"):
        prometheus.sees(query)
    audit.start()
    agent.finish(held)
    agent.finish(agent.next())
    assert stage.ended(first).output_json == stage.ended(queued).output_json == "null"
    stage.register(agent={"heartbeat_interval_ms": 500}, skills=[{"name": name("brief")}])

    def traffic():
        task = stage.submit()
        agent.report(agent.next(), error=RETRY)
        agent.finish(agent.next())
        stage.ended(task)
        task = stage.submit()
        agent.report(agent.next(), error={"reason": "INVALID_INPUT"})
        stage.ended(task)
        task = stage.submit(skill=write)
        writing.next()
        stage.admin.CancelTask(task_id=task.task_id)
        with refused("UNKNOWN_SKILL"):
            stage.submit(skill=name("asked_for"))

    empty = QUERIES | {rule["record"]: rule["record"] for rule in RULES if "record" in rule}
    deadline = time.monotonic() + 60
    while empty := {title: query for title, query in empty.items() if not prometheus.shows(query)}:
        assert time.monotonic() < deadline, f"no data in {list(empty)}"
        traffic()
    stage.admin.CancelTask(task_id=waiting.task_id)

    every_query = " ".join([*QUERIES.values(), *(rule["expr"] for rule in RULES)])
    assert not unknown_metrics(prometheus, every_query)
    assert unknown_metrics(prometheus, "reach_redy or vector(1)") == ["reach_redy"]
    assert b"asked_for" not in ask_http(executor.metrics_address, "/metrics")


def test_outcomes_failovers_and_sla_misses_are_counted_exactly(stage):
    executor = stage.mesh["executor"]
    stage.allow()
    failovers = scrape(executor, "reach_failovers_total", cause="failed")
    for sla_ms, result in (("600000", "met"), ("0.001", "missed")):
        agent = stage.attach(agent={"metadata": {"sla_ms": sla_ms}})
        series = {"agent": agent.agent.subject, "result": result}
        until(lambda: series["agent"].encode() in ask_http(executor.metrics_address, "/metrics"))  # noqa: B023
        task = stage.submit()
        agent.report(agent.next(), error=RETRY)
        agent.finish(agent.next())
        stage.ended(task)
        assert scrape(executor, "reach_sla_attempts_total", **series) == 2
        agent.agent.Deregister(agent_id=agent.agent.subject, instance_id=agent.agent.instance_id)
        agent.hang_up()
    assert scrape(executor, "reach_failovers_total", cause="failed") == failovers + 2
    ended = {"skill": stage.skill, "outcome": "succeeded"}
    assert scrape(executor, "reach_task_duration_seconds_count", **ended) == 2
    # Each task sat out a back-off of 100 ms.
    assert scrape(executor, "reach_task_duration_seconds_bucket", **ended, le="0.025") == 0
    assert scrape(executor, "reach_task_duration_seconds_sum", **ended) > 0.19


def test_labels_are_bounded_and_an_unreadable_sla_is_ignored(monkeypatch):
    for table in ("_durations", "_sla_counts", "_slas"):
        monkeypatch.setattr(metrics, table, {})
    for text in ("soon", "", "nan", "-1"):
        metrics.follow_sla(("vague", "1"), Agent(metadata={"sla_ms": text}))
    for number in range(600):
        metrics.follow_sla((f"agent{number}", "1"), Agent(metadata={"sla_ms": "5"}))
        request = SubmitRequest(skill=f"skill{number}")
        task = admission.unchecked_task(request, Caller("caller"), "a" * 32, 1)
        task.phase, task.ended_at_us = SUCCEEDED, 2
        metrics.task_ended(task)
    samples = [sample for family in metrics.Tasks({}).collect() for sample in family.samples]
    for label in ("skill", "agent"):
        values = {sample.labels[label] for sample in samples if label in sample.labels}
        assert values == {f"{label}{number}" for number in range(500)} | {"(other)"}
    assert sum(sample.value for sample in samples if sample.name.endswith("_count")) == 600


@pytest.mark.parametrize("arguments", ["test rules rules_test.yml", "check config prometheus.yml"])
def test_promtool_accepts_the_rules(arguments):
    command = [find("prometheus").with_name("promtool"), *arguments.split()]
    done = subprocess.run(command, cwd=RULES_FILE.parent, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_every_alert_is_tested_and_has_advice():
    tested = RULES_FILE.with_name("rules_test.yml").read_text()
    manual = (ROOT / "docs/observability.md").read_text()
    for alert in (rule["alert"] for rule in RULES if "alert" in rule):
        assert f"- alertname: {alert}\n" in tested
        assert f"| `{alert}` |" in manual
