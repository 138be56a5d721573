"""A whole mesh with mutual TLS on every hop, on the certificates of `reach secrets`.

The router's, executor's and audit service's do not hold the IP address that they are dialled at.
"""

import json
from contextlib import ExitStack
from dataclasses import astuple, replace

import grpc
import psutil
import pytest

from agent_reach_sdk import Agent, Capability, ReachError
from agentreach.wire.channels import Tls
from reach_cli.local.authority import Authority
from reach_cli.local.mesh import SERVICES
from reach_cli.main import run
from tests.support.agents import grpc_endpoint, http_endpoint
from tests.support.certificates import ask, client_context, for_loopback, variables
from tests.support.client import Client, refused
from tests.support.waiting import until
from tools.servers import Etcd

OPEN = {"scope": "read_only", "allowed_callers": ["caller"]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("secrets")
    assert run(["secrets", str(path)]) == 0
    return path


def held_by(folder, name, ca="ca"):
    return Tls(folder / f"{ca}.crt", folder / f"{name}.tls.crt", folder / f"{name}.tls.key")


@pytest.fixture(scope="module")
def mesh(folder, new_mesh, tmp_path_factory):
    member = astuple(held_by(folder, "etcd", "etcd-ca"))
    to_etcd = variables(held_by(folder, "etcd-client", "etcd-ca"))
    settings = {name.replace("REACH", "REACH_ETCD"): path for name, path in to_etcd.items()}
    with Etcd(tmp_path_factory.mktemp("etcd"), tls=member) as etcd:
        settings |= {"REACH_MUTUAL_TLS": "true", "REACH_OFFLINE_GRACE_MS": "1000"}
        secured = new_mesh(settings, etcd=etcd.address)
        for process in secured.processes:
            process.settings |= variables(held_by(folder, process.service))
        with secured:
            yield secured


@pytest.fixture
def use(mesh, folder, monkeypatch):
    """Makes this process a client with those files; at first, with the right ones."""

    def set_variables(tls):
        for name, value in (mesh.env | variables(tls)).items():
            monkeypatch.setenv(name, value)

    set_variables(held_by(folder, "client"))
    return set_variables


@pytest.fixture
def connected(use):
    with ExitStack() as stack:

        def connect(agent, address=None):
            agent.connect(address)
            stack.callback(agent.close)
            return agent

        yield connect


def port_of(process):
    return int(process.settings["REACH_PORT"])


def channel_to(address, tls, name):
    credentials = grpc.ssl_channel_credentials(*tls.read())
    return grpc.secure_channel(address, credentials, [("grpc.ssl_target_name_override", name)])


def test_a_task_passes_through_the_sdk_the_cli_and_the_gateway(mesh, folder, connected, capsys):
    provider = Agent(agent_id="doubler")
    provider.skill("double", **OPEN)(lambda **payload: {"n": 2 * payload["n"]})
    connected(provider).register()
    caller = connected(Agent(agent_id="caller"), f"https://{mesh['gateway'].address}")
    task = caller.invoke_skill(skill="double", payload={"n": 21})
    assert task.wait_result() == {"n": 42}
    peers = {each.raddr.port for each in psutil.Process().net_connections("tcp") if each.raddr}
    assert port_of(mesh["executor"]) in peers, "the SDK fell back on the relay"

    def reach(*arguments):
        assert run(arguments) == 0
        return capsys.readouterr().out

    # These go through the registry's relay, to each of the three services behind it.
    assert json.loads(reach("call", "double", "--payload", '{"n": 4}')) == {"n": 8}
    assert "doubler" in reach("preview", "double", "--as", "caller")
    until(lambda: task.task_id in reach("audit", "list", "--json"))

    context, path = client_context(held_by(folder, "client")), "/v1/route/preview"
    call = {"source": "caller", "skill": "double"}
    _, text = ask(port_of(mesh["gateway"]), context, path, mesh.admin_token, post=call)
    assert json.loads(text)["allowed"]


def test_one_executor_passes_a_cancel_to_the_tasks_owner(mesh, folder, connected):
    patient = variables(held_by(folder, "executor")) | {"REACH_OFFLINE_GRACE_MS": "120000"}
    second = mesh.add_replica("executor", **patient)
    second.wait_ready()
    provider = Agent(agent_id="idler")
    provider.skill("idle", **OPEN)(lambda **_: {})
    connected(provider).register()
    provider.deregister()  # So that the task waits, and only its owner can cancel it.
    tls, token = held_by(folder, "client"), mesh.admin_token
    with (
        Client(None, token, channel_to(mesh["executor"].address, tls, "agent-reach")) as other,
        Client(None, token, channel_to(second.address, tls, "agent-reach")) as owner,
    ):
        task = owner.Submit(skill="idle").task
        assert other.CancelTask(task_id=task.task_id).task.error.reason == "CANCELLED"
    second.stop()


ENDPOINTS = {
    "https": lambda tls: http_endpoint(lambda headers, body: (200, body), tls),
    "grpcs": lambda tls: grpc_endpoint(lambda sent, _: [{"output_json": sent.payload_json}], tls),
}


def call_endpoint(connected, endpoint, skill):
    capabilities = [Capability(name=skill, **OPEN)]
    connected(Agent(agent_id=skill, endpoint=endpoint, capabilities=capabilities)).register()
    caller = connected(Agent(agent_id="caller"))
    return caller.invoke_skill(skill=skill, payload={"n": 1}).wait_result()


@pytest.mark.parametrize("scheme", ENDPOINTS)
def test_an_endpoint_that_demands_a_certificate_is_called(folder, connected, unique, scheme):
    with ENDPOINTS[scheme](Authority(folder).issue("endpoint", ["127.0.0.1"])) as endpoint:
        assert call_endpoint(connected, endpoint, unique(scheme)) == {"n": 1}


@pytest.mark.parametrize("scheme", ENDPOINTS)
def test_an_endpoint_from_another_ca_gets_no_call(folder, tmp_path, connected, unique, scheme):
    tls = replace(for_loopback(tmp_path, "other"), ca_file=folder / "ca.crt")
    with ENDPOINTS[scheme](tls) as endpoint, pytest.raises(ReachError, match="certificate"):
        call_endpoint(connected, endpoint, unique(scheme))


@pytest.mark.parametrize("service", [name for name in SERVICES if name != "gateway"])
def test_every_service_refuses_a_client_without_a_certificate(mesh, folder, service):
    channel = channel_to(mesh[service].address, Tls(folder / "ca.crt"), "agent-reach")
    with Client(None, mesh.admin_token, channel) as client, refused("UNAVAILABLE", "hung up"):
        client.Discover()


@pytest.mark.parametrize("through", ["registry", "gateway"])
@pytest.mark.parametrize(
    ("fault", "advice"),
    [
        ("no certificate", "REACH_CERT_FILE"),
        ("a stranger's certificate", "REACH_CERT_FILE"),
        ("an expired certificate", "REACH_CERT_FILE"),
        ("the wrong CA", "trusted.*check REACH_CA_FILE"),
    ],
)
def test_a_client_is_told_what_to_check(
    mesh, folder, use, tmp_path, capsys, through, fault, advice
):
    right, other = held_by(folder, "client"), for_loopback(tmp_path, "other")
    use(
        {
            "no certificate": Tls(right.ca_file),
            "a stranger's certificate": replace(other, ca_file=right.ca_file),
            "an expired certificate": Authority(folder).issue("expired", lifetime_s=-60),
            "the wrong CA": replace(right, ca_file=other.ca_file),
        }[fault]
    )
    address = f"{'https://' if through == 'gateway' else ''}{mesh[through].address}"
    with refused("UNAVAILABLE", advice):
        Agent(agent_id="caller").connect(address)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("REACH_ADDRESS", address)
        assert run(["get", "skills"]) == 1
    assert advice.rpartition(" ")[2] in capsys.readouterr().err


def test_a_client_in_clear_text_is_told_to_use_tls(use, capsys):
    use(Tls())
    assert run(["get", "skills"]) == 1
    assert "if it requires TLS, set REACH_CA_FILE" in capsys.readouterr().err


def test_a_replica_names_its_certificate_only_if_that_lacks_its_address(mesh, folder):
    channel = channel_to(mesh.address, held_by(folder, "client"), "localhost")
    with Client(None, mesh.admin_token, channel) as client:
        replicas = client.Discover().replicas
    names = {replica.service: replica.server_name for replica in replicas}
    assert (names["registry"], names["router"]) == ("", "router.agent-reach.svc")
