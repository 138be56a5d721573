"""The demo, run each way that a newcomer may get it."""

import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from reach_cli.demo.forecasting import fit
from tests.cli.programs import REACH, ROOT, Program
from tests.support.waiting import until

UV = ROOT / ".tools/uv/bin/uv"


def watch_demo(command, tmp_path, cwd):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    env = {"TMPDIR": str(scratch), "HOME": str(scratch), "PYTHONDONTWRITEBYTECODE": ""}
    with Program(command, tmp_path / "log", env, cwd=cwd) as demo:
        assert demo.wait() == 0, demo.output
    assert len(demo.descendants) >= 8
    assert not demo.survivors()
    assert not list(scratch.iterdir())

    forecast = [round(units) for units in fit("south").ahead(3)]
    story = [
        r"analyst-1 +ready.*analyst-3 +ready",
        r"error: UNKNOWN_SKILL",
        r"decision +refused\nwhy [^\n]*no route lets 'report-agent'",
        r"route/reports_read_sales created",
        re.escape(f'"units": {forecast}'),
        r"attempt 1 on (?P<victim>\S+)\n[^$]*\$ kill -KILL \d+ # (?P=victim)",
        r"attempt 2 on (?!(?P=victim))(?P<successor>\S+)\n",
        r"going on from the checkpoint",
        r'100% [\d,]+ quarters simulated by (?P=successor)\n\{"chance": 0\.\d+',
        r"kill -STOP \d+ # (?P<silent>\S+)\nThe lease of (?P=silent) expired",
        r"chain/shop.order created",
        r"stock, quote started.*\$ reach approve \w+.*error: NO_COURIER",
        r"rollback \w+ succeeded\n  undone: charge\n  undone: reserve\n",
        r"refusal +refused +report-agent +sales.forecast",
        r"attempt +lost +report-agent +sales.simulate +(?P=victim)",
        r"call +succeeded +report-agent +sales.simulate +(?P=successor)",
        r"intact: \d+ records",
    ]
    assert re.search(".*".join(story), demo.output, re.DOTALL), demo.output
    return demo


def test_make_demo_tells_the_story_on_either_store_and_leaves_nothing(tmp_path_factory, etcd):
    def make(folder, variables):
        return watch_demo(["make", "demo", *variables], folder, ROOT).output

    folders = [tmp_path_factory.mktemp("demo") for _ in range(2)]
    # Side by side, because a demo mostly waits.
    with ThreadPoolExecutor() as pool:
        embedded, real = pool.map(make, folders, ([], ["ETCD=1"]))
    assert "on the embedded store" in embedded
    assert "on etcd at" in real


def built_wheel(tmp_path):
    subprocess.run([UV, "build", "--quiet", "--wheel", "--out-dir", tmp_path, ROOT], check=True)
    return next(tmp_path.glob("*.whl"))


def git_url(tmp_path):
    """A repository of its own, so that it holds this tree whether or not that is committed."""
    repository = tmp_path / "repository.git"
    subprocess.run(["git", "init", "--quiet", "--bare", repository], check=True)
    git = ["git", f"--git-dir={repository}", f"--work-tree={ROOT}"]
    git += ["-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    subprocess.run([*git, "add", "--all"], check=True, cwd=ROOT)
    subprocess.run([*git, "commit", "--quiet", "--no-verify", "-m", "Tree"], check=True, cwd=ROOT)
    return f"git+{repository.as_uri()}"


@pytest.mark.timeout(400)
def test_an_installed_package_runs_the_demo_outside_the_checkout(tmp_path_factory):
    def install_and_run(folder, source):
        venv = folder / "venv"
        subprocess.run([UV, "venv", "--quiet", "--python", sys.executable, venv], check=True)
        install = [UV, "pip", "install", "--quiet", "--python", venv, source(folder)]
        subprocess.run(install, check=True, cwd=folder)
        watch_demo([venv / "bin" / "reach", "demo"], folder, folder)

    sources = (built_wheel, git_url)
    folders = [tmp_path_factory.mktemp(source.__name__) for source in sources]
    with ThreadPoolExecutor() as pool:
        list(pool.map(install_and_run, folders, sources))


def test_ctrl_c_ends_the_demo_and_leaves_nothing(tmp_path):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    with Program([REACH, "demo"], tmp_path / "log", {"TMPDIR": str(scratch)}) as demo:
        demo.wait_for("10%")
        demo.process.send_signal(signal.SIGINT)
        assert demo.wait() == 130
    until(lambda: not demo.survivors())
    assert not list(scratch.iterdir())
    assert "Traceback" not in demo.output
