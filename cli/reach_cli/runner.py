"""The child process of `reach run`: runs a file and serves the agents that it defines."""

import asyncio
import os
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from pathlib import Path
from types import ModuleType

from agent_reach_sdk import Agent, AsyncAgent, ReachError
from reach_cli.terminal import Styled, note

POLL_S = 0.05


def _providers(module: ModuleType) -> list[Agent | AsyncAgent]:
    found = [each for each in list(vars(module).values()) if isinstance(each, Agent | AsyncAgent)]
    return list({id(agent): agent for agent in found if agent.skills}.values())


def _report_when_registered(module: ModuleType, ready_fd: int) -> None:
    """From a thread, because a file may call serve() itself and never return."""
    while not ((agents := _providers(module)) and all(agent.registered for agent in agents)):
        time.sleep(POLL_S)
    for agent in agents:
        note(Styled(f"{agent.agent_id} serves", "green"), ", ".join(agent.skills))
    with suppress(BrokenPipeError):  # A newer version has replaced this one already.
        os.write(ready_fd, b"ready")


def _stop_when_orphaned(lifeline_fd: int) -> None:
    os.read(lifeline_fd, 1)
    os.kill(os.getpid(), signal.SIGTERM)


async def _serve(agents: list[Agent | AsyncAgent]) -> None:
    stop = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)

    async def do(agent: Agent | AsyncAgent, step: str) -> None:
        method = getattr(agent, step)
        await (method() if isinstance(agent, AsyncAgent) else asyncio.to_thread(method))

    try:
        for agent in agents:
            if not agent.connected:
                await do(agent, "connect")
            await do(agent, "register")
        await stop.wait()
    finally:
        await asyncio.gather(*(do(agent, "close") for agent in agents))


def main(path: Path, ready_fd: int, lifeline_fd: int) -> int:
    # Under its own name, so that `if __name__ == "__main__"` does not run.
    module = ModuleType(path.stem)
    module.__file__ = str(path)
    sys.modules.setdefault(path.stem, module)
    sys.path.insert(0, str(path.resolve().parent))
    sys.argv = [str(path)]
    threading.Thread(target=_report_when_registered, args=(module, ready_fd), daemon=True).start()
    threading.Thread(target=_stop_when_orphaned, args=(lifeline_fd,), daemon=True).start()
    try:
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
        if not (agents := _providers(module)):
            raise ReachError("INVALID_ARGUMENT", f"{path} defines no Agent with a skill")
        if not any(agent.closed for agent in agents):
            asyncio.run(_serve(agents))
    except ReachError as error:
        note(Styled("error:", "red"), str(error))
        return 1
    except Exception as error:
        users_frames = error.__traceback__ and error.__traceback__.tb_next
        traceback.print_exception(type(error), error, users_frames)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])))
