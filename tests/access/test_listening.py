"""Only the settings are read here; nothing listens."""

import pytest

from reach_server.settings import ServiceSettings
from tests.support.client import refused


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.1", "mesh.example"])
@pytest.mark.parametrize(
    "protection",
    [{"REACH_NETWORK_ENCRYPTS": "true"}, {"REACH_CERT_FILE": "a.crt", "REACH_KEY_FILE": "a.key"}],
)
def test_a_service_listens_beyond_loopback_only_with_encryption(monkeypatch, host, protection):
    monkeypatch.setenv("REACH_HOST", host)
    monkeypatch.setenv("REACH_ADVERTISE_HOST", "mesh.example")
    with refused("INVALID_ARGUMENT", "without TLS"):
        ServiceSettings.from_environment()
    for name, value in protection.items():
        monkeypatch.setenv(name, value)
    assert ServiceSettings.from_environment().host == host
