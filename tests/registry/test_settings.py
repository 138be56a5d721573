from dataclasses import astuple

import pytest

from reach_registry.settings import RegistrySettings
from tests.support.certificates import for_loopback
from tests.support.client import Client, refused
from tools.servers import Etcd


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({}, "REACH_DATA_DIR"),
        ({"REACH_ETCD": "http://127.0.0.1:2379"}, "is not HOST:PORT"),
        ({"REACH_ETCD": "127.0.0.1:2379, etcd.example:2379"}, "etcd.example:2379 without TLS"),
        ({"REACH_ETCD": "127.0.0.1:2379", "REACH_ETCD_KEY_FILE": "key"}, "set both"),
    ],
)
def test_a_store_that_cannot_be_used_safely_is_named(monkeypatch, variables, cause):
    for name, value in {"REACH_SIGNING_KEY_FILE": "key", **variables}.items():
        monkeypatch.setenv(name, value)
    with refused("INVALID_ARGUMENT", cause):
        RegistrySettings.from_environment()


def test_etcd_is_reached_over_mutual_tls(new_mesh, tmp_path):
    ca, certificate, key = map(str, astuple(for_loopback(tmp_path, "etcd")))
    settings = {
        "REACH_ETCD_CA_FILE": ca,
        "REACH_ETCD_CERT_FILE": certificate,
        "REACH_ETCD_KEY_FILE": key,
    }
    with (
        Etcd(tmp_path, tls=(ca, certificate, key)) as etcd,
        new_mesh(settings, services=["registry"], etcd=etcd.address) as mesh,
        Client(mesh.address, mesh.admin_token) as client,
    ):
        client.apply("route: {name: kept, target_skill: x}")
        assert [document.name for document in client.ListDocuments().documents] == ["kept"]
