"""`reach init`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from reach_cli import options
from reach_cli.output import print_table
from reach_cli.terminal import Styled, say

STARTER = Path(__file__).parent.parent / "starter"
NEXT_STEPS = {
    "pytest": "test it on a throw-away mesh (pip install pytest)",
    "reach dev": "run a mesh, in a terminal of its own",
    "reach run agent.py --reload": "serve the agent, and again whenever you save it",
    "python caller.py": "call it",
}


def init(
    directory: Annotated[
        Path, typer.Argument(metavar="[DIR]", help="Where to write. Default: here.")
    ] = Path(),
) -> None:
    """It replaces no file."""
    files = {directory / source.stem: source for source in sorted(STARTER.glob("*.txt"))}
    if existing := [str(target) for target in files if target.exists() or target.is_symlink()]:
        raise options.invalid(f"nothing was written, because {', '.join(existing)} would be lost")
    directory.mkdir(parents=True, exist_ok=True)
    for target, source in files.items():
        target.write_bytes(source.read_bytes())
    say(Styled("Wrote", "green"), ", ".join(map(str, files)))
    say()
    say("Next:" if directory == Path() else f"Next, after `cd {shlex.quote(str(directory))}`:")
    print_table((), ((Styled(f"  {step}", "cyan"), why) for step, why in NEXT_STEPS.items()))
