"""Who an agent is and what it offers: all that needs no connection."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, overload

from agent_reach_sdk._base_skill import BaseSkill, offerings
from agent_reach_sdk._capability import Capability
from agent_reach_sdk._handlers import Handler
from agentreach.v1 import common_pb2
from agentreach.wire.errors import ReachError
from agentreach.wire.ids import new_id
from agentreach.wire.limits import DEFAULT_HEARTBEAT_MS

DEFAULT_MAX_CONCURRENCY = 64
DEFAULT_OUTAGE_TIMEOUT_S = 30.0


class Profile:
    def __init__(
        self,
        agent_id: str,
        *,
        agent_name: str = "",
        version: str = "",
        metadata: Mapping[str, str] | None = None,
        endpoint: str | None = None,
        capabilities: Iterable[Capability] = (),
        heartbeat_interval: float = DEFAULT_HEARTBEAT_MS / 1000,
        max_concurrency: int | None = None,
        outage_timeout: float = DEFAULT_OUTAGE_TIMEOUT_S,
    ) -> None:
        """Times are in seconds. A call waits `outage_timeout` for a mesh that is away.

        `max_concurrency` is 64 for handlers and unlimited for an endpoint; 0 is unlimited.
        """
        self.agent_id = agent_id
        self.instance_id = new_id()
        self._outage_timeout = outage_timeout
        self._handlers: dict[str, Handler] = {}
        self._capabilities: dict[str, Capability] = {}
        if max_concurrency is None:
            max_concurrency = 0 if endpoint else DEFAULT_MAX_CONCURRENCY
        try:
            if not agent_id:
                raise ValueError("it needs an agent_id")
            if not heartbeat_interval >= 0.001:
                raise ValueError("heartbeat_interval must be a positive number of seconds")
            if max_concurrency < 0:
                raise ValueError("max_concurrency cannot be negative")
            for capability in capabilities:
                if not isinstance(capability, Capability) or capability.name in self._capabilities:
                    raise ValueError(f"{capability!r} is not a Capability with a name of its own")
                self._capabilities[capability.name] = capability
            self._about = common_pb2.Agent(
                agent_id=agent_id,
                instance_id=self.instance_id,
                agent_name=agent_name,
                version=version,
                # Labels such as {"sla_ms": 5000} are common, and mean their text.
                metadata={key: str(value) for key, value in dict(metadata or {}).items()},
                endpoint=endpoint or "",
                max_concurrency=max_concurrency,
                heartbeat_interval_ms=round(heartbeat_interval * 1000),
            )
        except (TypeError, ValueError, OverflowError) as error:
            raise ReachError("INVALID_ARGUMENT", f"agent {agent_id!r}: {error}") from None

    @overload
    def skill[Function: Callable[..., Any]](self, name: Function, /) -> Function: ...
    @overload
    def skill[Function: Callable[..., Any]](
        self, name: str | None = None, **fields: Any
    ) -> Callable[[Function], Function]: ...
    def skill(self, name: Any = None, **fields: Any) -> Any:
        """Offers the function as a skill from the next register(), and returns it unchanged.

        The name defaults to the function's, and `fields` are those of a `Capability`.
        """
        if callable(name):
            return self.skill(**fields)(name)

        def offer[Function: Callable[..., Any]](function: Function) -> Function:
            skill = name or getattr(function, "__name__", "")
            if self._about.endpoint:
                raise ReachError(
                    "INVALID_ARGUMENT",
                    f"{self.agent_id!r} is served at its endpoint, so the handler of {skill!r} "
                    "would never run; remove `endpoint`, or declare a Capability instead",
                )
            if skill in self._handlers:
                raise ReachError("INVALID_ARGUMENT", f"{skill!r} already has a handler")
            declared = self._capabilities[skill].fields if skill in self._capabilities else {}
            self._handlers[skill] = handler = Handler(function, skill, {**declared, **fields})
            self._capabilities[skill] = handler.capability
            return function

        return offer

    def add_skill(self, skill: BaseSkill, **fields: Any) -> None:
        """Offers each of its operations from the next register(). `fields` apply to them all."""
        for name, (method, declared) in offerings(skill).items():
            self.skill(name, **declared | fields)(method)

    @property
    def skills(self) -> tuple[str, ...]:
        """The names of what it offers."""
        return tuple(self._capabilities)

    def _describe(self, *, ready: bool) -> common_pb2.Agent:
        agent = common_pb2.Agent(
            skills=[capability.to_proto() for capability in self._capabilities.values()],
            not_ready=not ready,
        )
        agent.MergeFrom(self._about)
        return agent

    def _check_servable(self) -> None:
        missing = self._capabilities.keys() - self._handlers.keys()
        if missing and not self._about.endpoint:
            message = f"nothing would run {min(missing)!r}; give it a handler, or set `endpoint`"
            raise ReachError("INVALID_ARGUMENT", message)
