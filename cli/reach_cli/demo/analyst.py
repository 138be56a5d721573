"""The demo's agent: `python -m reach_cli.demo.analyst ID`. It ends when its stdin does."""

import os
import sys
import time

from agent_reach_sdk import Agent, TaskContext
from reach_cli.demo.forecasting import fit

ROUNDS = 10
ROUND_S = 0.3

analyst = Agent(agent_id=sys.argv[1], version="1.0.0", heartbeat_interval=1)


@analyst.skill("sales.forecast", scope="read_only")
def forecast(region: str, weeks: int = 3) -> dict[str, object]:
    """Forecast a region's weekly sales."""
    trend = fit(region)
    return {"region": region, "units": [round(units) for units in trend.ahead(weeks)]}


@analyst.skill("sales.simulate", scope="read_only")
def simulate(ctx: TaskContext, region: str, target: int, weeks: int = 13) -> dict[str, object]:
    """Estimate the chance that a quarter's sales reach a target."""
    trend = fit(region)
    done, quarters, hits = ctx.last_checkpoint or (0, 0, 0)
    if done:
        ctx.progress(done / ROUNDS, f"going on from the checkpoint of round {done}")
    for number in range(done + 1, ROUNDS + 1):
        until = time.monotonic() + ROUND_S
        while time.monotonic() < until:
            quarters += 1
            hits += trend.simulate_total(weeks) >= target
        ctx.checkpoint([number, quarters, hits])
        ctx.progress(number / ROUNDS, f"{quarters:,} quarters simulated by {analyst.agent_id}")
    return {"chance": round(hits / quarters, 3), "quarters": quarters}


sys.stdin.readline()  # The demo says when the mesh is up.
analyst.connect()
analyst.register()
print("registered", flush=True)
sys.stdin.read()
os._exit(0)
