"""Finds skills by what they do, and reads their manifests."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from agent_reach_sdk import _tools
from agent_reach_sdk._link import Link
from agentreach.v1 import common_pb2, router_pb2
from agentreach.v1.router_pb2_grpc import RouterServiceStub
from agentreach.wire import jsontext
from agentreach.wire.errors import ReachError
from agentreach.wire.limits import MAX_TOP_K


@dataclass(frozen=True)
class SkillSummary:
    name: str
    description: str = ""
    usage_hint: str = ""
    avoid_when: str = ""
    version: str = ""
    scope: str = "write"
    tags: tuple[str, ...] = ()
    category: str = ""
    online: bool = False
    score: float = 0
    input_schema: Any = field(default=None, repr=False, hash=False)

    def openai_tool(self) -> dict[str, Any]:
        """An item of `tools` for OpenAI's Chat Completions API."""
        return {"type": "function", "function": self._definition("parameters")}

    def anthropic_tool(self) -> dict[str, Any]:
        """An item of `tools` for Anthropic's Messages API."""
        return self._definition("input_schema")

    def _definition(self, schema_key: str) -> dict[str, Any]:
        avoid = self.avoid_when and f"Avoid when: {self.avoid_when}"
        offline = "" if self.online else "No agent offers this at the moment."
        lines = (self.description or self.name, self.usage_hint, avoid, offline)
        return {
            "name": _tools.tool_name(self.name),
            "description": "\n".join(filter(None, lines)),
            schema_key: _tools.parameters(self.input_schema),
        }


class Skills(list[SkillSummary]):
    """Best first. `mode` is "hybrid" or "lexical", and `notice` says why if it is not the best."""

    def __init__(
        self, skills: Iterable[SkillSummary], *, mode: str, notice: str, indexing: bool
    ) -> None:
        super().__init__(skills)
        self.mode = mode
        self.notice = notice
        self.indexing = indexing

    def openai_tools(self) -> list[dict[str, Any]]:
        return [skill.openai_tool() for skill in self]

    def anthropic_tools(self) -> list[dict[str, Any]]:
        return [skill.anthropic_tool() for skill in self]


async def search(link: Link, query: str, top_k: int) -> Skills:
    if not (isinstance(top_k, int) and 1 <= top_k <= MAX_TOP_K):
        raise ReachError("INVALID_ARGUMENT", f"top_k must be from 1 to {MAX_TOP_K}, not {top_k!r}")
    request = router_pb2.SearchRequest(
        query=_text("query", query), top_k=top_k, with_input_schemas=True
    )
    response: router_pb2.SearchResponse = await link.patiently(
        partial(link.call, lambda channel: RouterServiceStub(channel).Search, request)
    )
    return skills_of(response)


async def describe(link: Link, name: str) -> router_pb2.SkillListing:
    request = router_pb2.DescribeSkillRequest(name=_text("skill name", name))
    response: router_pb2.DescribeSkillResponse = await link.patiently(
        partial(link.call, lambda channel: RouterServiceStub(channel).DescribeSkill, request)
    )
    return response.listing


def skills_of(response: router_pb2.SearchResponse) -> Skills:
    mode = "hybrid" if response.mode == router_pb2.SEARCH_MODE_HYBRID else "lexical"
    summaries = map(_summary, response.skills)
    return Skills(summaries, mode=mode, notice=response.notice, indexing=response.indexing)


def _summary(skill: router_pb2.SkillSummary) -> SkillSummary:
    return SkillSummary(
        name=skill.name,
        description=skill.description,
        usage_hint=skill.usage_hint,
        avoid_when=skill.avoid_when,
        version=skill.version,
        scope="read_only" if skill.scope == common_pb2.SCOPE_READ_ONLY else "write",
        tags=tuple(skill.tags),
        category=skill.category,
        online=skill.online,
        score=skill.score,
        input_schema=jsontext.loads(skill.input_schema_json or "null"),
    )


def _text(what: str, value: object) -> str:
    if not isinstance(value, str):
        raise ReachError("INVALID_ARGUMENT", f"the {what} must be text, not {type(value).__name__}")
    return value.encode(errors="replace").decode()
