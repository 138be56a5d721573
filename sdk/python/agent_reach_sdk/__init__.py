"""The Python SDK: offer skills to the mesh, and call the skills of other agents."""

from agent_reach_sdk._agent import Agent
from agent_reach_sdk._async_agent import AsyncAgent
from agent_reach_sdk._base_skill import BaseSkill
from agent_reach_sdk._capability import Capability
from agent_reach_sdk._context import AsyncTaskContext, TaskContext
from agent_reach_sdk._events import (
    AttemptStarted,
    Chunk,
    Event,
    Progress,
    Question,
    Retracted,
    StateChanged,
    Status,
    Turn,
)
from agent_reach_sdk._files import File
from agent_reach_sdk._handles import AsyncTask, Task
from agent_reach_sdk._plan import Plan
from agent_reach_sdk._search import Skills, SkillSummary
from agentreach.wire.errors import ReachError

__all__ = [
    "Agent",
    "AsyncAgent",
    "AsyncTask",
    "AsyncTaskContext",
    "AttemptStarted",
    "BaseSkill",
    "Capability",
    "Chunk",
    "Event",
    "File",
    "Plan",
    "Progress",
    "Question",
    "ReachError",
    "Retracted",
    "SkillSummary",
    "Skills",
    "StateChanged",
    "Status",
    "Task",
    "TaskContext",
    "Turn",
]
