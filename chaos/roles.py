"""What an agent process of a run is told."""

from typing import Literal

from msgspec import Struct

from agent_reach_sdk import AsyncAgent
from agentreach.wire.retry import through_outages

CONNECT_PATIENCE_S = 120.0
HEARTBEAT_S = 1.0  # the shortest, so that faults outlast leases

Part = Literal["worker", "endpoint", "caller", "flood"]


class Role(Struct, frozen=True):
    name: str
    part: Part
    address: str
    directory: str
    agent_id: str = ""
    token: str = ""
    heartbeat_s: float = HEARTBEAT_S
    outside: bool = False  # it can reach nothing but `address`
    takes_notes: bool = True
    # For a caller.
    seed: int = 0
    per_second: float = 0
    executors: tuple[str, ...] = ()

    async def connect(self, agent: AsyncAgent) -> None:
        """A process may be started in the middle of an outage."""
        await through_outages(CONNECT_PATIENCE_S)(agent.connect, self.address, token=self.token)
