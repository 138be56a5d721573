"""The gateway under the TLS settings that every service shares."""

import http.client
import json
import ssl
from contextlib import closing

import pytest

from agentreach.wire.errors import ReachError
from tests.support.certificates import self_signed


def discover(address, context):
    with closing(http.client.HTTPSConnection(address, context=context, timeout=60)) as connection:
        connection.request("GET", "/v1/discovery")
        return json.load(connection.getresponse())


def test_mutual_tls_admits_only_a_client_with_a_certificate(new_mesh, tmp_path):
    certificate, key = self_signed(tmp_path, "mesh")
    settings = {
        "REACH_CA_FILE": certificate,
        "REACH_CERT_FILE": certificate,
        "REACH_KEY_FILE": key,
        "REACH_MUTUAL_TLS": "true",
        "REACH_PUBLIC_ADDRESS": "mesh.example:443",
    }
    with new_mesh(settings, services=("registry", "gateway")) as mesh:
        context = ssl.create_default_context(cafile=certificate)
        with pytest.raises((ssl.SSLError, ConnectionError)):
            discover(mesh["gateway"].address, context)
        context.load_cert_chain(certificate, key)
        found = discover(mesh["gateway"].address, context)
    assert found == {"address": "mesh.example:443", "tls": True}


def test_a_key_that_does_not_fit_the_certificate_is_named(new_mesh, tmp_path):
    certificate, key = self_signed(tmp_path, "one")[0], self_signed(tmp_path, "other")[1]
    settings = {"REACH_CERT_FILE": certificate, "REACH_KEY_FILE": key}
    with pytest.raises(ReachError, match="cannot use REACH_CERT_FILE, REACH_KEY_FILE"):
        new_mesh(settings, services=("gateway",)).start()
