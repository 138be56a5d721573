"""`reach dev` and `reach serve` as processes, and the README's first steps on top of them."""

import os
import re
import signal
import socket
import stat
import subprocess
import sys

from reach_cli.local.ports import free_block
from tests.cli.programs import REACH, ROOT, Program
from tests.support.waiting import until

QUICKSTART = ROOT / "examples" / "quickstart"
READY = "Ctrl-C stops it"
ROUTE = b"route: {name: kept, target_skill: greet, source: someone}"


def test_the_readme_shows_the_quickstart_as_it_is():
    shown = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    assert shown[:2] == [(QUICKSTART / name).read_text() for name in ("greeter.py", "visitor.py")]


def test_a_dev_mesh_runs_the_quickstart_and_survives_what_is_done_to_it(
    reach, tmp_path, monkeypatch
):
    directory = tmp_path / "my mesh"
    monkeypatch.setenv("REACH_DEV_DIR", str(directory))
    dev = [REACH, "dev", "--port", "0"]

    with Program(dev, tmp_path / "first") as first:
        first.wait_for(READY)
        assert stat.S_IMODE(directory.stat().st_mode) == 0o700
        assert stat.S_IMODE((directory / "env").stat().st_mode) == 0o600
        address = sourced(directory, "REACH_ADDRESS")
        assert sourced(directory, "REACH_HTTP").startswith("http://127.0.0.1:")

        with Program([sys.executable, QUICKSTART / "greeter.py"], tmp_path / "greeter") as greeter:
            greeter.wait_for("greeter is ready")
            visit = subprocess.check_output([sys.executable, QUICKSTART / "visitor.py"], text=True)
        assert visit == "{'greeting': 'Hello, Ada!'}\n"
        reach("apply", "-f", "-", stdin=ROUTE)

        second = subprocess.run(dev, capture_output=True, text=True)
        assert (second.returncode, "already running" in second.stderr) == (1, True)
        assert (directory / "env").exists()

        [router] = [child for child in first.descendants if "reach_router" in child.cmdline()]
        router.kill()
        first.wait_for("restarting the router")
        until(lambda: subprocess.run([REACH, "get", "skills"]).returncode == 0)
    # Leaving the block sent SIGKILL.
    assert "no mesh is running" in reach("get", "agents", status=1).err

    with Program(dev, tmp_path / "again") as again:
        again.wait_for(READY)
        assert len(first.descendants) == 6
        assert not first.survivors()
        assert sourced(directory, "REACH_ADDRESS") == address
        assert [route["name"] for route in reach("get", "routes", "--json").json] == ["kept"]
        [task] = reach("get", "tasks", "--json").json
        assert (task["caller"], task["state"]) == ("visitor", "succeeded")
        until(lambda: reach("audit", "list", "--task", task["task_id"], "--json").json)

        again.process.send_signal(signal.SIGINT)
        assert again.wait() == 0
        assert not again.survivors()
        assert not (directory / "env").exists()
        assert "Traceback" not in again.output


def sourced(directory, variable):
    script = f'. "$0/env" && printenv {variable}'
    return subprocess.check_output(["sh", "-c", script, directory], text=True).strip()


def refusal(*arguments):
    done = subprocess.run([REACH, *arguments], capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1), done.stderr
    return done.stderr


def test_a_port_in_use_is_named_and_a_stale_env_file_goes(tmp_path):
    (tmp_path / "env").write_text("export REACH_ADDRESS=127.0.0.1:1\n")
    first = free_block(10)
    with socket.create_server(("127.0.0.1", first + 4)):
        assert f"port {first + 4} is in use" in refusal("dev", "--dir", tmp_path, f"--port={first}")
    assert not (tmp_path / "env").exists()


def test_someone_elses_env_file_is_left_alone(tmp_path):
    (tmp_path / "env").write_text("SECRET=mine\n")
    assert "not written by `reach dev`" in refusal("dev", "--dir", tmp_path, "--port=0")
    assert (tmp_path / "env").read_text() == "SECRET=mine\n"


def test_an_etcd_that_is_not_there_is_named(tmp_path):
    etcd = f"127.0.0.1:{free_block(1)}"
    assert etcd in refusal("dev", "--dir", tmp_path, "--port=0", "--etcd", etcd)


def test_a_served_registry_accepts_the_tokens_of_keygen(reach, tmp_path, monkeypatch):
    reach("keygen", tmp_path)
    port = free_block(1)
    monkeypatch.setenv("REACH_ADDRESS", f"127.0.0.1:{port}")
    monkeypatch.setenv("REACH_TOKEN_FILE", str(tmp_path / "admin.token"))
    settings = {
        "REACH_PORT": str(port),
        "REACH_DATA_DIR": str(tmp_path),
        "REACH_SIGNING_KEY_FILE": str(tmp_path / "signing.key"),
        "REACH_TOKEN_FILE": str(tmp_path / "registry.token"),
    }
    with Program([REACH, "serve", "registry"], tmp_path / "log", settings) as registry:
        registry.wait_for('"event": "ready"')
        assert reach("token", "ada", "--json").json["subject"] == "ada"
        os.kill(registry.process.pid, signal.SIGTERM)
        assert registry.wait() == 0
