"""`reach secrets`."""

import re
import secrets
from pathlib import Path
from typing import Annotated

import typer
import yaml

from reach_cli import options
from reach_cli.commands.keygen import write_keys
from reach_cli.local.authority import Authority
from reach_cli.local.keys import write_private
from reach_cli.local.mesh import SERVICES
from reach_cli.output import print_json
from reach_cli.terminal import say

ETCD_MEMBERS = 3
# In every service's certificate, so that one Prometheus job can verify them all.
SHARED_NAME = "agent-reach"
# For `kubectl port-forward`.
LOOPBACK = ("localhost", "127.0.0.1")
_NAMESPACE = re.compile(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?")
_HOST = re.compile(r"(\*\.)?[a-z0-9-]+(\.[a-z0-9-]+)*|[0-9a-f]*:[0-9a-f]*:[0-9a-f:.]*")


def generate(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="An overlay's secrets folder.")],
    namespace: Annotated[str, typer.Option(help="The overlay's namespace.")] = "agent-reach",
    host: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A further name or IP of the registry and the gateway."),
    ] = None,
    database_url: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Holds your own PostgreSQL's URL; - for stdin."),
    ] = None,
    database_ca: Annotated[
        str | None, typer.Option(metavar="FILE", help="The CA of that PostgreSQL, in PEM.")
    ] = None,
    ttl: options.Ttl = "365d",
    as_json: options.AsJson = False,
) -> None:
    """Needs no mesh. Run it again, with the same --namespace and --host, to renew certificates and
    tokens: the CAs, the signing keys and the database's URL are kept."""
    lifetime_s = options.lifetime_s(ttl)
    hosts = [name.strip().lower() for name in host or ()]
    if not _NAMESPACE.fullmatch(namespace):
        raise options.invalid(f"--namespace {namespace!r} is not a Kubernetes namespace")
    if wrong := [name for name in hosts if not _HOST.fullmatch(name)]:
        raise options.invalid(f"--host takes a DNS name or an IP address, not {wrong[0]!r}")
    database = _read_database(database_url, database_ca)
    if directory.is_dir() and any(directory.iterdir()) and not (directory / "admin.token").exists():
        # An overlay's own folder, given by mistake, would lose its kustomization.yaml.
        raise options.invalid(f"{directory} holds other files; name a folder for the secrets alone")

    write_keys(directory, lifetime_s)
    (directory / ".gitignore").write_text("*\n")
    _write_certificates(directory, namespace, hosts, lifetime_s)
    if not (directory / "database.password").exists():
        write_private(directory / "database.password", secrets.token_hex(24).encode())
    for name, content in database.items():
        write_private(directory / name, content.encode())
    external = (directory / "database.crt").exists()
    if not external:
        password = (directory / "database.password").read_text()
        url = f"postgresql://reach:{password}@postgres.{namespace}.svc:5432/postgres"
        write_private(directory / "database.url", url.encode())
    kustomization = yaml.safe_dump(_kustomization(external), sort_keys=False)
    (directory / "kustomization.yaml").write_text(kustomization)

    where = "external" if external else "in the cluster"
    if as_json:
        print_json({"directory": str(directory), "namespace": namespace, "database": where})
    else:
        say(f"wrote the secrets of the namespace {namespace} to {directory}; PostgreSQL is {where}")
        say("git ignores this folder: back it up somewhere safe")


def _read_database(url_file: str | None, ca_file: str | None) -> dict[str, str]:
    if url_file is None and ca_file is None:
        return {}
    if url_file is None or ca_file is None:
        raise options.invalid("give both --database-url and --database-ca, or neither")
    if "://" in url_file:
        raise options.invalid("--database-url takes a file that holds the URL, or - for stdin")
    url, ca = options.read_text(url_file).strip(), options.read_text(ca_file)
    if not re.fullmatch(r"postgres(ql)?://\S+", url):
        raise options.invalid(f"{url_file} must hold one postgresql:// URL")
    if "-----BEGIN CERTIFICATE-----" not in ca:
        raise options.invalid(f"{ca_file} holds no PEM certificate")
    return {"database.url": url, "database.crt": ca}


def _write_certificates(directory: Path, namespace: str, hosts: list[str], life_s: int) -> None:
    def in_cluster(name: str) -> list[str]:
        return [f"{name}.{namespace}.svc", f"{name}.{namespace}.svc.cluster.local"]

    mesh = Authority(directory)
    for service in SERVICES:
        public = [*hosts, *LOOPBACK] if service in ("registry", "gateway") else []
        mesh.issue(service, [*in_cluster(service), SHARED_NAME, *public], life_s)
    mesh.issue("postgres", [*in_cluster("postgres"), *LOOPBACK], life_s)
    mesh.issue("client", (), life_s)
    # A CA of its own: whoever etcd admits can add a signing key, and every agent holds a
    # certificate from the other one.
    etcd = Authority(directory, "etcd-ca")
    members = [name for n in range(ETCD_MEMBERS) for name in in_cluster(f"etcd-{n}.etcd")]
    etcd.issue("etcd", [*members, *LOOPBACK], life_s)
    etcd.issue("etcd-client", (), life_s)


def _kustomization(external_database: bool) -> dict[str, object]:
    """The CAs' keys and the admin's token stay out of the cluster."""

    def tls(name: str, ca: str = "ca") -> list[str]:
        return [f"ca.crt={ca}.crt", f"tls.crt={name}.tls.crt", f"tls.key={name}.tls.key"]

    files = {service: [*tls(service), f"token={service}.token"] for service in SERVICES}
    files["registry"].append("signing.key")
    files["audit"].append("audit.key")
    files["client"] = tls("client")
    files["etcd"] = tls("etcd", "etcd-ca")
    files["etcd-client"] = tls("etcd-client", "etcd-ca")
    database_ca = "database.crt" if external_database else "ca.crt"
    files["database"] = ["url=database.url", f"ca.crt={database_ca}"]
    if not external_database:
        files["postgres"] = [*tls("postgres"), "password=database.password"]
    return {
        "apiVersion": "kustomize.config.k8s.io/v1beta1",
        "kind": "Kustomization",
        # Kustomize adds a hash to each name, so new content restarts the pods that use it.
        "secretGenerator": [{"name": name, "files": each} for name, each in files.items()],
        "configMapGenerator": [
            {"name": "mesh-ca", "files": ["ca.crt"], "options": {"disableNameSuffixHash": True}}
        ],
    }
