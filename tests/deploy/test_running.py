"""The dev overlay's workloads as local processes, operated as docs/operations.md says."""

import json
import os
import re
import shutil
import ssl
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jwt
import pytest
from cryptography import x509

from agentreach.wire.channels import Tls
from reach_cli.local.mesh import SERVICES
from reach_cli.main import run
from tests.deploy import image
from tests.deploy.manifests import ROOT, allows, copy_overlay, named, render
from tests.deploy.node import LOOPBACK, Node
from tests.support.certificates import ask, client_context
from tests.support.waiting import until
from tools.programs import find

JWKS_PATH = "/openid/v1/jwks"
# The first test to run also pays for the install and the start.
pytestmark = pytest.mark.timeout(420)


@pytest.fixture(scope="module")
def overlay(tmp_path_factory):
    return copy_overlay("dev", tmp_path_factory.mktemp("dev") / "k8s")


@pytest.fixture(scope="module")
def node(overlay, apiserver, tmp_path_factory):
    objects = render(overlay)
    apiserver.apply(objects)
    variables = image.build(tmp_path_factory.mktemp("image"))
    # Not under pytest's folder, which PostgreSQL's user may be unable to enter.
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, pytest.MonkeyPatch.context() as patch:
        Path(folder).chmod(0o711)
        node = Node(Path(folder), objects, apiserver, variables)
        secrets = overlay / "secrets"
        patch.setenv("REACH_ADDRESS", f"localhost:{node.pods['registry-0'].port('api')}")
        patch.setenv("REACH_TOKEN_FILE", str(secrets / "admin.token"))
        patch.setenv("REACH_CA_FILE", str(secrets / "ca.crt"))
        patch.setenv("REACH_CERT_FILE", str(secrets / "client.tls.crt"))
        patch.setenv("REACH_KEY_FILE", str(secrets / "client.tls.key"))
        try:
            # One service ahead of the others, so that five do not compile the same modules.
            node.run("etcd", "postgres", "registry")
            node.run(*(name for name in SERVICES if name != "registry"))
            trust_the_cluster(node, overlay)
            node.run("sample-agent")
            yield node
        finally:
            node.kill()


def trust_the_cluster(node, overlay):
    # Under another name than kubernetes.default.svc, the registry sends the API server no token.
    role = "--clusterrole=system:service-account-issuer-discovery"
    node.apiserver.kubectl(
        "create", "clusterrolebinding", "keys", role, "--group=system:unauthenticated"
    )
    text = (ROOT / "deploy/k8s/components/sample-agent/documents.yaml").read_text()
    local = text.replace("https://kubernetes.default.svc/", f"{node.apiserver.url}/")
    (overlay / "documents.yaml").write_text(local)
    assert run(["apply", "-f", str(overlay / "documents.yaml")]) == 0


@pytest.fixture
def reach(node, capsys):
    def command(*arguments):
        """What the command printed, as JSON, or None if it failed."""
        capsys.readouterr()
        status = run(list(map(str, arguments)))
        printed, command.error = capsys.readouterr()
        return None if status else json.loads(printed)

    return command


def greet(reach, name):
    output = reach("call", "sample.greet", "--payload", json.dumps({"name": name}))
    assert output == {"greeting": f"Hello, {name}!", "pod": "sample-agent-0"}, reach.error
    return re.search(r"task (\w+)", reach.error)[1]


def hops(node):
    return {(source.workload, target.workload, port) for source, target, port in node.connections()}


def test_a_task_runs_on_the_agent_that_shows_its_service_account(node, reach, overlay):
    task_id = greet(reach, "Ada")
    token = Path(node.pods["sample-agent-0"].env["REACH_TOKEN_FILE"]).read_text()
    claims = jwt.decode(token, options={"verify_signature": False})
    assert claims["sub"] == "system:serviceaccount:agent-reach:sample-agent"
    until(lambda: reach("audit", "list", "--task", task_id, "--json"))

    secrets = overlay / "secrets"
    files = (secrets / name for name in ("ca.crt", "client.tls.crt", "client.tls.key"))
    context = client_context(Tls(*files))
    port, admin = node.pods["gateway-0"].port("api"), (secrets / "admin.token").read_text()
    _, text = ask(port, context, "/v1/route/preview", admin, post={"skill": "sample.greet"})
    assert [each["agent_id"] for each in json.loads(text)["candidates"]] == ["sample-agent"]


@pytest.mark.parametrize(
    ("account", "options", "cause"),
    [
        ("router", ["--audience=agent-reach"], "has no identity for"),
        ("sample-agent", [], "Audience"),
    ],
)
def test_another_account_or_audience_is_refused(node, reach, monkeypatch, account, options, cause):
    monkeypatch.setenv("REACH_TOKEN", node.token(account, *options))
    assert reach("get", "skills", "--json") is None
    assert cause in reach.error


def test_the_token_mounted_in_the_registry_can_read_the_clusters_keys(node):
    env = node.pods["registry-0"].env
    context = ssl.create_default_context(cafile=env["REACH_JWKS_CA_FILE"])
    token = Path(env["REACH_JWKS_TOKEN_FILE"]).read_text()
    assert json.loads(ask(node.apiserver.port, context, JWKS_PATH, token)[1])["keys"]


def test_the_policies_allow_every_connection_that_the_workloads_hold(node, reach):
    greet(reach, "Bo")
    expected = {
        ("sample-agent", "registry", 7700),
        # Straight to the pod's address, which its certificate does not hold.
        ("sample-agent", "executor", 7700),
        ("registry", "executor", 7700),
        ("executor", "router", 7700),
        ("executor", "audit", 7700),
        ("gateway", "registry", 7700),
        ("executor", "postgres", 5432),
        ("audit", "postgres", 5432),
        ("registry", "etcd", 2379),
        ("etcd", "etcd", 2380),
    }
    seen = until(lambda: (found := hops(node)) >= expected and found)
    assert [each for each in seen if not allows(node.objects, *each)] == []


def test_each_certificate_holds_the_cluster_names_that_were_rewritten(node):
    assert {pod.workload for _, pod in node.dialled} == {"registry", "etcd", "postgres"}
    for host, pod in node.dialled:
        (volume,) = [v for v in pod.spec["volumes"] if v["name"] in ("own", "tls", "secrets")]
        pem = node.data("Secret", volume["secret"]["secretName"])["tls.crt"]
        extensions = x509.load_pem_x509_certificate(pem.encode()).extensions
        names = extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        assert host in names.get_values_for_type(x509.DNSName)


def test_the_service_monitor_can_scrape_every_service(node):
    monitor = named(node.objects, "ServiceMonitor")["agent-reach"]["spec"]
    (endpoint,) = monitor["endpoints"]
    tls = endpoint["tlsConfig"]
    ca = node.data("ConfigMap", tls["ca"]["configMap"]["name"])[tls["ca"]["configMap"]["key"]]
    context = ssl.create_default_context(cadata=ca)
    for name in SERVICES:
        service = named(node.objects, "Service")[name]
        assert monitor["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
        (port,) = [each for each in service["spec"]["ports"] if each["name"] == endpoint["port"]]
        local = node.of(name)[0].port(port["targetPort"])
        assert "# TYPE" in ask(local, context, "/metrics", name=tls["serverName"])[1]


def test_etcd_refuses_the_certificate_that_agents_hold(node, overlay):
    assert etcdctl(node, overlay, "endpoint", "health").returncode == 0
    quickly = "--command-timeout=1s"
    assert etcdctl(node, overlay, quickly, "endpoint", "health", holder="client").returncode == 1


def test_an_agent_finds_a_new_executor_and_no_call_fails_while_the_old_one_ends(node, reach):
    (old,), new = node.of("executor"), node.add("executor")
    new.start()
    new.wait_ready()
    until(lambda: (node.pods["sample-agent-0"], new, 7700) in node.connections())
    with ThreadPoolExecutor() as threads:
        ending = threads.submit(old.terminate)
        while not ending.done():
            greet(reach, "Cy")
        ending.result()
    del node.pods[old.name]
    greet(reach, "Di")


def test_a_new_signing_key_takes_over_and_the_old_one_is_retired(node, reach, overlay, monkeypatch):
    secrets = overlay / "secrets"
    old_token = (secrets / "admin.token").read_text().strip()
    (secrets / "signing.key").unlink()
    node.objects = render(overlay)
    for name in reversed(SERVICES):
        node.of(name)[0].terminate()
    node.run(*SERVICES)
    with monkeypatch.context() as patch:
        patch.setenv("REACH_TOKEN", old_token)
        greet(reach, "Ed")

    key_id = jwt.get_unverified_header(old_token)["kid"]
    assert reach("revoke", "--key", key_id, "--json") == {"key_id": key_id, "revoked": True}
    greet(reach, "Flo")
    monkeypatch.setenv("REACH_TOKEN", old_token)
    until(lambda: reach("get", "skills", "--json") is None)
    assert "its key was retired" in reach.error


def etcdctl(node, overlay, *arguments, holder="etcd-client"):
    secrets = overlay / "secrets"
    command = [
        find("etcdctl"),
        f"--endpoints=https://{LOOPBACK}:{node.pods['etcd-0'].port('client')}",
        f"--cacert={secrets}/etcd-ca.crt",
        f"--cert={secrets}/{holder}.tls.crt",
        f"--key={secrets}/{holder}.tls.key",
    ]
    env = {"PATH": os.defpath, "ETCDCTL_API": "3"}
    return subprocess.run([*command, *arguments], env=env, capture_output=True)


def test_a_backup_restores_a_mesh_that_has_lost_every_volume(node, reach, overlay, tmp_path):
    saved = greet(reach, "Gil")
    until(lambda: reach("audit", "list", "--task", saved, "--json"))
    client = node.pods["audit-0"].env
    database = {name: value for name, value in client.items() if name.startswith("PGSSL")}
    connect = f"--dbname={client['REACH_DATABASE']}"
    # etcd first: it holds the audit anchor, which must not be ahead of the restored records.
    etcdctl(node, overlay, "snapshot", "save", tmp_path / "etcd.db").check_returncode()
    dump = [find("pg_dump"), connect, "--format=custom", f"--file={tmp_path}/sql.dump"]
    subprocess.run(dump, env=database, check=True)
    lost = greet(reach, "Hal")

    node.kill()
    shutil.rmtree(node.pods["postgres-0"].root / "var/lib/postgresql/data")
    for member in node.of("etcd"):
        shutil.rmtree(member.root / "var/lib/etcd/data")
        flags = ("--name=", "--data-dir=", "--initial-")
        identity = [word for word in member.command if word.startswith(flags)]
        done = etcdctl(node, overlay, "snapshot", "restore", tmp_path / "etcd.db", *identity)
        done.check_returncode()
    node.run("etcd", "postgres")
    restore = [find("pg_dump").with_name("pg_restore"), connect, "--single-transaction"]
    subprocess.run([*restore, tmp_path / "sql.dump"], env=database, check=True)
    node.run(*SERVICES)
    # It gets in only if the `issuer` document is back.
    node.run("sample-agent")

    assert reach("task", "get", saved, "--json")["output"]["greeting"] == "Hello, Gil!"
    assert reach("task", "get", lost, "--json") is None
    assert reach("audit", "list", "--task", saved, "--json")
    later = greet(reach, "Ivy")
    until(lambda: reach("audit", "list", "--task", later, "--json"))
    assert reach("audit", "verify", "--json"), reach.error
