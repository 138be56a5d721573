"""An agent of a run as a process: `python -m chaos.agent ROLE_FILE`."""

import sys
from contextlib import nullcontext
from pathlib import Path

import msgspec
import uvloop

from chaos import providers, workload
from chaos.history import Notebook
from chaos.outside import reaching_only
from chaos.roles import Role

PARTS = {
    "worker": providers.worker,
    "endpoint": providers.endpoint,
    "caller": workload.caller,
    "flood": workload.flood,
}


def main(role_file: str) -> None:
    role = msgspec.json.decode(Path(role_file).read_bytes(), type=Role)
    notes = Notebook(Path(role.directory, f"{role.name}.notes")) if role.takes_notes else None
    with reaching_only(role.address) if role.outside else nullcontext():
        uvloop.run(PARTS[role.part](role, notes))


if __name__ == "__main__":
    main(*sys.argv[1:])
