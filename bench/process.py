"""The worker and the caller, each a process: `python -m bench.process ROLE CONFIG_FILE`."""

import gc
import json
import os
import sys
from dataclasses import asdict
from pathlib import Path

import uvloop

from bench import load, systems
from reach_server.process import GC_THRESHOLD


async def call(system: systems.System, config: systems.Config) -> None:
    """Prints a sample for each number in flight."""
    pids = {"caller": os.getpid(), **config["pids"]}
    async with system.connect(config) as client:
        client.payload_bytes = config.get("payload_bytes", client.payload_bytes)
        await load.prime(client, max(config["in_flight"]))
        for in_flight in config["in_flight"]:
            await load.measure(client, in_flight, config["warm_up"], {})
            sample = await load.measure(client, in_flight, config["seconds"], pids)
            print(json.dumps(asdict(sample)), flush=True)


def main(role: str, config_file: str) -> None:
    config = json.loads(Path(config_file).read_text())
    system = systems.load(config["system"])
    # Every system gets the event loop and the collector settings of the mesh's own services.
    gc.freeze()
    gc.set_threshold(GC_THRESHOLD)
    uvloop.run(system.serve(config) if role == "worker" else call(system, config))


if __name__ == "__main__":
    main(*sys.argv[1:])
