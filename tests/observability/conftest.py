import json

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from reach_cli.main import run
from tests.support.agents import http_endpoint
from tests.support.stage import Stage
from tests.support.waiting import revive, until


class Collector:
    """An OTLP receiver."""

    def __init__(self):
        self.bodies = []

    def receive(self, _, body):
        self.bodies.append(body)
        return 200, b""

    def spans(self, trace_id, at_least=0):
        def arrived():
            return [
                span
                for body in self.bodies
                for resource in ExportTraceServiceRequest.FromString(body).resource_spans
                for scope in resource.scope_spans
                for span in scope.spans
                if span.trace_id.hex() == trace_id
            ]

        until(lambda: len(arrived()) >= at_least)
        return arrived()


@pytest.fixture(scope="session")
def collector():
    collector = Collector()
    with http_endpoint(collector.receive) as collector.url:
        yield collector


@pytest.fixture(scope="session")
def observed(new_mesh, collector):
    """A mesh that exports spans. `stage` restarts any service that a test leaves stopped."""
    settings = {
        "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": collector.url,
        "OTEL_BSP_SCHEDULE_DELAY": "50",
    }
    with new_mesh(settings) as mesh:
        yield mesh


@pytest.fixture
def stage(observed):
    with Stage(observed) as stage:
        yield stage
    revive(observed.processes)


@pytest.fixture
def reach(observed, capsys, monkeypatch):
    """Runs a command as the admin. Returns its exit status and what it printed."""

    def command(*arguments, token=observed.admin_token):
        monkeypatch.setenv("REACH_ADDRESS", observed.address)
        monkeypatch.setenv("REACH_TOKEN", token)
        status = run(arguments)
        out, err = capsys.readouterr()
        return status, json.loads(out) if "--json" in arguments else out + err

    return command
