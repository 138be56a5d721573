"""Writes a 50 MB sales report, once it knows for which quarter."""

import tempfile
from pathlib import Path
from typing import Literal

from agent_reach_sdk import Agent, File, TaskContext

REPORT_BYTES = 50_000_000

data = Agent(agent_id="data")


@data.skill("desk.sales_report", scope="read_only", allowed_callers=["support-*"])
def sales_report(ctx: TaskContext) -> File:
    """Export a quarter's orders as CSV. The rows are made up."""
    quarter = ctx.ask("Which quarter?", schema=Literal["Q1", "Q2", "Q3", "Q4"])
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"sales-{quarter}.csv")
        with path.open("wb") as report:
            report.write(b"quarter,product,amount\n")
            rows = "".join(f"{quarter},product-{n},{n * 37 % 500}\n" for n in range(1000)).encode()
            while report.tell() < REPORT_BYTES:
                report.write(rows)
        return ctx.attach(path)


data.connect().register()
print("data is ready", flush=True)
data.serve()
