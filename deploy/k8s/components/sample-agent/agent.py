"""An agent whose identity is its Kubernetes service account."""

import os
from pathlib import Path

from agent_reach_sdk import Agent

agent = Agent(agent_id="sample-agent")


@agent.skill("sample.greet", scope="read_only")
def greet(name: str) -> dict:
    """Greet someone by name."""
    return {"greeting": f"Hello, {name}!", "pod": os.environ["POD"]}


agent.connect()
agent.register()
Path(os.environ["READY_FILE"]).touch()
agent.serve()
