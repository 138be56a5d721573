"""The demo, run each way that a newcomer may get it."""

import re
import signal
import subprocess
import sys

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
        r"refusal +refused +report-agent +sales.forecast",
        r"attempt +lost +report-agent +sales.simulate +(?P=victim)",
        r"call +succeeded +report-agent +sales.simulate +(?P=successor)",
    ]
    assert re.search(".*".join(story), demo.output, re.DOTALL), demo.output
    return demo


@pytest.mark.parametrize(("variables", "store"), [([], "embedded store"), (["ETCD=1"], "etcd at")])
def test_make_demo_tells_the_story_and_leaves_nothing(tmp_path, etcd, variables, store):
    assert store in watch_demo(["make", "demo", *variables], tmp_path, ROOT).output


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
@pytest.mark.parametrize("source", [built_wheel, git_url])
def test_an_installed_package_runs_the_demo_outside_the_checkout(tmp_path, source):
    venv = tmp_path / "venv"
    subprocess.run([UV, "venv", "--quiet", "--python", sys.executable, venv], check=True)
    install = [UV, "pip", "install", "--quiet", "--python", venv, source(tmp_path)]
    subprocess.run(install, check=True, cwd=tmp_path)
    watch_demo([venv / "bin" / "reach", "demo"], tmp_path, tmp_path)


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
