"""A real kube-apiserver on loopback, with no controller and no node."""

import json
import os
import secrets
import ssl
import subprocess
import time
from contextlib import contextmanager, suppress

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from reach_cli.local.authority import Authority
from reach_cli.local.ports import free_block
from tests.support.certificates import ask
from tools.daemons import Daemon
from tools.programs import find


class Refused(Exception):
    pass


class ApiServer:
    def __init__(self, directory):
        self.port = free_block(1)
        self.url = f"https://127.0.0.1:{self.port}"
        self.tls = Authority(directory).issue("apiserver", ["127.0.0.1"])
        self._directory = directory
        token = secrets.token_hex()
        (directory / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
        cluster = {"server": self.url, "certificate-authority": str(self.tls.ca_file)}
        config = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        (directory / "kubeconfig").write_text(json.dumps(config))

    def kubectl(self, *arguments, objects=()):
        done = subprocess.run(
            [find("kube-apiserver").with_name("kubectl"), *arguments],
            input="".join(map(json.dumps, objects)),
            env={"HOME": self._directory, "KUBECONFIG": self._directory / "kubeconfig"},
            capture_output=True,
            text=True,
        )
        if done.returncode:
            raise Refused(done.stderr)
        return done.stdout

    def apply(self, objects, *options):
        """Pod Security only warns about a Deployment, so a warning has to fail too."""
        strict = ("--validate=strict", "--warnings-as-errors", "--server-side")
        return self.kubectl("apply", *strict, *options, "-f", "-", objects=objects)

    def is_ready(self):
        time.sleep(0.2)  # Each question costs it more than a little.
        context = ssl.create_default_context(cafile=self.tls.ca_file)
        with suppress(OSError):
            return ask(self.port, context, "/readyz")[0] == 200


@contextmanager
def running_apiserver(directory, etcd_address):
    server = ApiServer(directory)
    accounts_key = directory / "accounts.key"
    accounts_key.write_bytes(
        rsa.generate_private_key(65537, 2048).private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        )
    )
    command = [
        find("kube-apiserver"),
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        f"--secure-port={server.port}",
        f"--tls-cert-file={server.tls.cert_file}",
        f"--tls-private-key-file={server.tls.key_file}",
        f"--etcd-servers=http://{etcd_address}",
        f"--etcd-prefix=/kubernetes-{os.getpid()}",
        # Nothing here watches.
        "--watch-cache=false",
        f"--token-auth-file={directory}/tokens.csv",
        "--authorization-mode=RBAC",
        "--service-cluster-ip-range=10.96.0.0/24",
        "--service-account-issuer=https://kubernetes.default.svc.cluster.local",
        f"--service-account-key-file={accounts_key}",
        f"--service-account-signing-key-file={accounts_key}",
    ]
    with Daemon(command, directory / "log", env={"PATH": os.defpath}) as daemon:
        daemon.wait_until(server.is_ready)
        yield server
