"""Where a client connects, and where its token may go."""

import fcntl
import json
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from agent_reach_sdk import Agent
from agentreach.wire.channels import Tls
from agentreach.wire.credentials import find_target, save_login
from tests.support.client import refused


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("REACH_DEV_DIR", str(tmp_path))


@pytest.fixture
def dev_lock(tmp_path):
    (tmp_path / "env").write_text("export REACH_ADDRESS=127.0.0.1:7700\nexport REACH_TOKEN='dev'\n")
    with (tmp_path / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield lock


@contextmanager
def gateway(body):
    class Discovery(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.path == "/v1/discovery" else 404)
            self.end_headers()
            self.wfile.write(body.encode())

    with HTTPServer(("127.0.0.1", 0), Discovery) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"


def test_the_dev_token_is_used_for_its_own_mesh_only(dev_lock, monkeypatch):
    assert find_target().address == "127.0.0.1:7700"
    assert find_target().token() == find_target("localhost:7700").token() == "dev"
    monkeypatch.setenv("REACH_TOKEN", "dev")
    with refused("UNAUTHENTICATED", "no token for the mesh at 127.0.0.1:7701"):
        find_target("127.0.0.1:7701").token()


def test_the_files_of_a_dead_dev_mesh_are_ignored(dev_lock):
    target = find_target()
    dev_lock.close()
    with refused("UNAVAILABLE", "start one with `reach dev`"):
        Agent("a").connect()
    with refused("UNAVAILABLE", "`reach dev` at 127.0.0.1:7700 is not running"):
        target.token()
    with refused("UNAUTHENTICATED", "no token"):
        find_target("127.0.0.1:7700").token()


def test_tokens_are_looked_for_in_order(dev_lock, tmp_path, monkeypatch):
    target = find_target()
    save_login("localhost:7700", "login")
    assert target.token() == "login"
    (tmp_path / "token").write_bytes(b"\xef\xbb\xbffile\r\n")
    monkeypatch.setenv("REACH_TOKEN_FILE", str(tmp_path / "token"))
    assert target.token() == "file"
    monkeypatch.setenv("REACH_TOKEN", "variable")
    assert target.token() == "variable"
    assert find_target(token="argument").token() == "argument"
    assert "argument" not in repr(find_target(token="argument"))


def test_a_login_is_private_and_for_one_address(tmp_path):
    save_login("mesh.example:7700", "secret")
    (saved,) = (tmp_path / ".agent-reach" / "logins").iterdir()
    assert saved.stat().st_mode & 0o777 == 0o600
    with refused("UNAUTHENTICATED"):
        find_target("other.example:7700").token()


def test_clear_text_stays_on_loopback_unless_the_network_encrypts(monkeypatch):
    for address in ("127.0.0.1:1", "localhost:1", "[::1]:1"):
        assert find_target(address).tls is None
    assert find_target("127.0.0.1:1").tls_for("10.0.0.1:1") == Tls()
    monkeypatch.setenv("REACH_NETWORK_ENCRYPTS", "false")
    assert find_target("127.0.0.1.example:1").tls == Tls()
    monkeypatch.setenv("REACH_NETWORK_ENCRYPTS", "true")
    assert find_target("mesh.example:1").tls is None


@pytest.mark.parametrize("address", ["mesh", "mesh:0", "mesh:99999", "grpc://mesh:1", "a b:1"])
def test_a_malformed_address_is_named(address):
    with refused("INVALID_ARGUMENT", "neither HOST:PORT"):
        find_target(address)


def test_a_url_is_asked_for_the_address():
    with gateway(json.dumps({"address": "127.0.0.1:7700", "tls": True})) as url:
        target = find_target(url)
    assert (target.address, target.tls) == ("127.0.0.1:7700", Tls())
    with gateway("<html>") as url, refused("INVALID_ARGUMENT", "not an Agent-Reach gateway"):
        find_target(url)


@pytest.mark.parametrize("scheme", ["", "http://"])
def test_an_address_where_nothing_listens_is_named(scheme):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"{scheme}127.0.0.1:{closed.getsockname()[1]}"
        with refused("UNAVAILABLE", f"cannot reach the (mesh|gateway) at {address}"):
            Agent("a").connect(address, token="any")
