"""The gateway under the TLS settings that every service shares."""

import json
import ssl
from dataclasses import replace

import pytest

from agentreach.wire.channels import Tls
from agentreach.wire.errors import ReachError
from tests.support.certificates import ask, client_context, for_loopback, variables


def test_mutual_tls_admits_only_a_client_with_a_certificate(new_mesh, tmp_path):
    tls = for_loopback(tmp_path, "mesh")
    settings = {"REACH_MUTUAL_TLS": "true", "REACH_PUBLIC_ADDRESS": "mesh.example:443"}
    with new_mesh(settings | variables(tls), services=("registry", "gateway")) as mesh:
        port = int(mesh["gateway"].settings["REACH_PORT"])
        with pytest.raises((ssl.SSLError, ConnectionError)):
            ask(port, client_context(Tls(tls.ca_file)), "/v1/discovery")
        found = json.loads(ask(port, client_context(tls), "/v1/discovery")[1])
    assert found == {"address": "mesh.example:443", "tls": True}


def test_a_key_that_does_not_fit_the_certificate_is_named(new_mesh, tmp_path):
    tls = replace(for_loopback(tmp_path, "one"), key_file=for_loopback(tmp_path, "other").key_file)
    with pytest.raises(ReachError, match="cannot use REACH_CERT_FILE, REACH_KEY_FILE"):
        new_mesh(variables(tls), services=("gateway",)).start()
