"""The `reach` command. A command's module is imported only when it runs, so help is quick."""

import functools
import importlib
import inspect
import io
import os
import sys
from collections.abc import Callable, Sequence
from difflib import get_close_matches
from typing import Any

import typer
from typer.core import TyperGroup

from reach_cli.terminal import Styled, note

# Each command's function in reach_cli.commands, which may be async, and its summary. The
# function's docstring goes on from the summary. A row without a function is a group.
COMMANDS = {
    "demo": ("demo:demo", "Watch the whole story on a throw-away mesh."),
    "dev": ("dev:dev", "Run a mesh on this machine."),
    "init": ("init:init", "Write a working agent, a caller and a test."),
    "run": ("run:run", "Serve the agent in a Python file."),
    "serve": ("serve:serve", "Run one service, configured by REACH_* variables."),
    "host": ("host:host", "Serve a folder of skills."),
    "mcp": ("mcp:mcp", "Offer your skills to an MCP client on stdio."),
    "attach": ("", "Bring an existing server into the mesh."),
    "attach mcp": ("attach_mcp:attach_mcp", "Offer an MCP server's tools as skills."),
    "attach a2a": ("attach_a2a:attach_a2a", "Serve the skills of an A2A agent."),
    "call": ("call:call", "Call a skill and follow its progress."),
    "ask": ("ask:ask", "Say what you want done, and have it planned and run."),
    "planner": ("planner:planner", "Serve the planner that `reach ask` needs."),
    "preview": ("preview:preview", "Explain who would run a call, or what refuses it."),
    "search": ("search:search", "Find skills by what you want done."),
    "get": ("get:get", "List agents, skills, chains, routes, policies, tasks or approvals."),
    "apply": ("documents:apply", "Store routes, policies and other documents, all or none."),
    "delete": ("documents:delete", "Delete a document."),
    "task": ("", "Follow, show, answer, resume or cancel a task."),
    "task watch": ("tasks:watch", "Follow a task to its end and print its output."),
    "task get": ("tasks:get", "Show a task as it is now."),
    "task reply": ("tasks:reply", "Answer a question that a task has asked."),
    "task resume": ("tasks:resume", "Continue a chain that failed or was cancelled."),
    "task download": ("files:download", "Save the files of a task."),
    "task cancel": ("tasks:cancel", "Cancel a task and those below it."),
    "approve": ("tasks:approve", "Let a waiting task run."),
    "reject": ("tasks:reject", "Refuse a waiting task."),
    "trace": ("trace:trace", "Draw a task's trace as a waterfall."),
    "status": ("status:status", "Show each service's health and what is wrong."),
    "drain": ("drain:drain", "Take an agent out of rotation, or put it back."),
    "audit": ("", "Read and check the audit trail."),
    "audit list": ("audit:list_records", "Find audit records."),
    "audit export": ("audit_chain:export", "Write the whole trail as JSON lines."),
    "audit verify": ("audit_chain:verify", "Check that the trail, or an export, is unchanged."),
    "token": ("tokens:token", "Issue a token and print it."),
    "revoke": ("tokens:revoke", "Revoke a token, all of a subject's, or a signing key."),
    "login": ("tokens:login", "Store your token for a mesh."),
    "secrets": ("secrets:generate", "Make the keys, certificates and tokens for Kubernetes."),
    "keygen": ("keygen:keygen", "Make the keys and first tokens for `reach serve`."),
    "check-agent": ("check_agent:check_agent", "Test any agent against the contract."),
}
INTERRUPTED = 130


class _LazyGroup(TyperGroup):
    def __init__(self, path: str, summary: str) -> None:
        super().__init__(name=path.rpartition(" ")[2], help=summary, rich_markup_mode=None)
        self._paths = {
            full.rpartition(" ")[2]: full for full in COMMANDS if full.rpartition(" ")[0] == path
        }

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        return super().parse_args(ctx, args or ["--help"])

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, COMMANDS[path][1]) for name, path in self._paths.items()])

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        if cmd_name not in self._paths:
            near = get_close_matches(cmd_name, self._paths, n=1)
            hint = f"did you mean {near[0]!r}?" if near else f"see `{ctx.command_path} --help`"
            ctx.fail(f"there is no command {cmd_name!r}; {hint}")
        path = self._paths[cmd_name]
        location, summary = COMMANDS[path]
        if not location:
            return _LazyGroup(path, summary)
        module, _, name = location.partition(":")
        function = getattr(importlib.import_module(f"reach_cli.commands.{module}"), name)
        app = typer.Typer(add_completion=False, rich_markup_mode=None)
        description = f"{summary}\n\n{inspect.getdoc(function) or ''}"
        app.command(cmd_name, help=description)(_reporting_errors(function))
        return typer.main.get_command(app)


def _reporting_errors(function: Callable[..., Any]) -> Callable[..., None]:
    import asyncio

    from agentreach.wire.errors import ReachError

    @functools.wraps(function)
    def command(**arguments: object) -> None:
        try:
            if inspect.iscoroutine(outcome := function(**arguments)):
                asyncio.run(outcome)
        except ReachError as error:
            raise typer.TyperException(str(error)) from None
        except BrokenPipeError:
            raise  # Typer exits quietly.
        except OSError as error:
            where = f"{error.filename}: " if error.filename else ""
            raise typer.TyperException(f"{where}{error.strerror or error}") from None

    return command


def run(arguments: Sequence[str]) -> int:
    """Returns the exit status: 1 for a failure, 2 for wrong usage and 130 after Ctrl-C."""
    root = _LazyGroup("", "Agent-Reach lets any agent reach any other agent's skills.")
    root.context_settings["help_option_names"] = ["-h", "--help"]
    try:
        "".join(arguments).encode()
        return root.main(arguments, "reach", standalone_mode=False) or 0
    except UnicodeEncodeError as error:
        note(Styled("error:", "red"), f"some text is not valid UTF-8: {error.reason}")
        return 2
    except typer.TyperException as error:
        message = " ".join(line.strip() for line in error.format_message().split("\n"))
        message = message.replace(": Value error, ", ": ", 1)
        note(Styled("error:", "red"), message)
        return error.exit_code
    except typer.Abort, KeyboardInterrupt:
        return INTERRUPTED


def main() -> None:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # Its failures reach us as errors too.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    sys.exit(run(sys.argv[1:]))
