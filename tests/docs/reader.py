"""Follows a page as a reader would, with one shell and one Python session.

A comment `# → TEXT` says what is printed, and `…` in it stands for anything. A YAML block is
applied, or saved if its first line is a comment that names a file.
"""

import io
import os
import re
import signal
import subprocess
from contextlib import ExitStack, redirect_stdout
from pathlib import Path

from agent_reach_sdk import Agent
from reach_cli.main import run
from tests.support.waiting import until

PATIENCE_S = 120
_STATUS = re.compile(r"\n::status (\d+)\n")


def reach(*arguments):
    """What a command prints, or None if it fails. It runs in this process, which is quicker."""
    printed = io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True)
    with redirect_stdout(printed):
        status = run(arguments)
    return None if status else printed.buffer.getvalue().decode()


def shows(code, output):
    """Whether the output holds what the comments of the code say, in their order."""
    lines = [".*".join(map(re.escape, t.split("…"))) for t in re.findall(r"# → (.*)", code)]
    return re.search("(?s:.*?)".join(lines), output) is not None


def commands(script):
    """Splits a script into whole commands, each with the `# →` lines that follow it."""
    found, pending = [], ""
    for line in script.splitlines(keepends=True):
        if not pending and (line.isspace() or line.startswith("# →")):
            found[-1] += line
            continue
        pending += line
        parsed = subprocess.run(["bash", "-n"], input=pending.encode(), capture_output=True)
        if parsed.returncode == 0 and not line.endswith("\\\n"):
            found.append(pending)
            pending = ""
    assert not pending, f"not a whole command: {pending}"
    return found


class Shell:
    """Leaving the block stops what it has started."""

    def __init__(self, log, env):
        self._log = log
        with log.open("ab") as output:
            self._process = subprocess.Popen(
                ["bash", "-o", "pipefail", "-u"],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env={**os.environ, **env},
                bufsize=0,
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        try:
            self._process.communicate(b"kill $(jobs -p); wait\n", PATIENCE_S)
        except BaseException:
            os.killpg(self._process.pid, signal.SIGKILL)
            raise

    def run(self, script):
        return "".join(self._run(command) for command in commands(script))

    def _run(self, command):
        start = self._log.stat().st_size
        self._process.stdin.write(
            f"{{ {command}\n}} </dev/null; printf '\\n::status %s\\n' $?\n".encode()
        )

        def output():
            return self._log.read_bytes()[start:].decode(errors="replace")

        try:
            until(lambda: _STATUS.search(output()) or self._process.poll() is not None, PATIENCE_S)
            assert _STATUS.findall(output()) == ["0"], "it failed"
            if re.search(r" &(\s+#.*)?$", command, re.MULTILINE):
                until(lambda: shows(command, output()), PATIENCE_S)
            assert shows(command, output()), "it printed something else"
        except AssertionError as failure:
            failure.add_note(f"$ {command}{output()}")
            raise
        return _STATUS.sub("", output())


class Reader(ExitStack):
    """`placeholders` maps what stands for a thing of the reader's own to the test's."""

    def __init__(self, shell):
        super().__init__()
        self.shell = self.enter_context(shell)
        self.names = {"__name__": "__main__"}
        self.placeholders = {}

    def __exit__(self, *failure):
        for agent in [each for each in self.names.values() if isinstance(each, Agent)]:
            agent.close()
        return super().__exit__(*failure)

    def fill(self, text):
        for placeholder, real in self.placeholders.items():
            text = text.replace(placeholder, real)
        return text

    def follow(self, block):
        ways = {"sh": self.shell.run, "python": self._execute, "yaml": self.apply}
        assert block.language in ways, f"{block}: say in test_examples.py how it is checked"
        ways[block.language](self.fill(block.text))

    def apply(self, text):
        named = re.match(r"# (\S+\.yaml)\n", text)
        file = Path(named[1] if named else "document.yaml")
        file.write_text(text, "utf-8")
        assert named or reach("apply", "-f", str(file))

    def _execute(self, code):
        with redirect_stdout(io.StringIO()) as printed:
            exec(code, self.names)
        assert shows(code, printed.getvalue()), f"{code}\nprinted:\n{printed.getvalue()}"
