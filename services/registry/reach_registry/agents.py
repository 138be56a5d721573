"""Registers, lists and drains agents."""

import math
from contextlib import suppress

from agentreach.v1.audit_pb2 import Record
from agentreach.v1.common_pb2 import Agent
from agentreach.v1.registry_pb2 import ListAgentsResponse, RevokeTokenRequest
from agentreach.wire.errors import ReachError
from agentreach.wire.ids import new_id, now_ms
from agentreach.wire.limits import BATCH_BYTES, DEFAULT_HEARTBEAT_MS, HEARTBEATS_PER_LEASE
from reach_model import skills
from reach_model.endpoints import AllowList
from reach_model.identity import Caller
from reach_registry import admission, keys
from reach_registry.catalog import Catalog
from reach_registry.cohorts import Cohorts
from reach_registry.mirror import Mirror
from reach_registry.outbox import Outbox
from reach_registry.presence import Presence, registration_record, remember_skills
from reach_registry.store import Lease, Write

PAGE_AGENTS = 1000


class Agents:
    def __init__(
        self,
        mirror: Mirror,
        catalog: Catalog,
        outbox: Outbox,
        presence: Presence,
        allowed: AllowList,
    ) -> None:
        self._mirror = mirror
        self._catalog = catalog
        self._outbox = outbox
        self._presence = presence
        self._cohorts = Cohorts(catalog, presence)
        self._allowed = allowed

    async def register(self, agent: Agent, caller: Caller) -> None:
        """Fills in the fields of `agent` that the registry sets."""
        agent.agent_id = admission.acting_for(caller, agent.agent_id)
        agent.instance_id = agent.instance_id or new_id()
        agent.heartbeat_interval_ms = agent.heartbeat_interval_ms or DEFAULT_HEARTBEAT_MS
        agent.drained, agent.token_id = False, caller.token_id
        admission.check_declaration(agent, caller)
        admission.check_endpoint(agent, self._allowed, self._catalog)
        key = keys.agent(agent.agent_id, agent.instance_id)
        fences = {keys.skill_fence(skill.name) for skill in agent.skills}

        def decide(write: Write, lease: Lease) -> None:
            before = self._catalog.agents.get(key)
            agent.lease_ms = lease.ttl_s * 1000
            agent.registered_at_ms = before.registered_at_ms if before else now_ms()
            if agent == before:
                return
            declared = admission.newly_declared(agent, before)
            admission.check_dictionary(declared, caller, self._catalog)
            admission.check_conflicts(agent, declared, caller, self._catalog)
            write.values[key] = agent.SerializeToString()
            write.values.update(dict.fromkeys(fences, new_id().encode()))
            if before:
                remember_skills(write, before, keeping={skill.name for skill in agent.skills})
            record = registration_record(
                "updated" if before else "registered", caller.subject, agent
            )
            self._outbox.record_or_refuse(write, record)

        try:
            await self._presence.enlist(
                key,
                math.ceil(HEARTBEATS_PER_LEASE * agent.heartbeat_interval_ms / 1000),
                decide,
                lease=self._reusable_lease(key, agent),
                guarded=fences,
                reads=[keys.DOCUMENTS_FENCE],
            )
        except ReachError as error:
            if error.reason != "LEASE_LOST":
                raise
            message = "the registration took longer than its lease; try again"
            raise ReachError("UNAVAILABLE", message, retryable=True) from None

    async def heartbeat(self, agent_id: str, instance_id: str, caller: Caller) -> None:
        await self._presence.heartbeat(_key(agent_id, instance_id, caller))

    async def paced_beat(self, agent_id: str, instance_id: str, caller: Caller) -> float:
        """A heartbeat of an agent that can be told in how many seconds to send the next."""
        return await self._cohorts.heartbeat(_key(agent_id, instance_id, caller))

    async def deregister(self, agent_id: str, instance_id: str, caller: Caller) -> None:
        await self._remove(_key(agent_id, instance_id, caller), caller)

    async def deregister_revoked(self, revoked: RevokeTokenRequest, caller: Caller) -> None:
        """An endpoint holds no stream that could be ended, so calls would reach it for a lease."""
        for key, agent in list(self._catalog.agents.items()):
            if agent.agent_id == revoked.subject or agent.token_id == revoked.token_id != "":
                await self._remove(key, caller)

    async def _remove(self, key: str, caller: Caller) -> None:
        def decide(write: Write) -> None:
            if agent := self._catalog.agents.get(key):
                self._presence.remove(write, key)
                record = registration_record("deregistered", caller.subject, agent)
                self._outbox.record(write, record)

        if key in self._catalog.lapsed:
            # A listing that goes while it has no lease is reported as expired.
            with suppress(ReachError):
                await self._presence.heartbeat(key)
        await self._mirror.transact([key], decide)

    def page(self, after: str, caller: Caller) -> ListAgentsResponse:
        """An owner sees only its own skills of another's agent, and not where the agent lives."""
        response, size, last = ListAgentsResponse(), 0, ""
        by_id = {f"{a.agent_id} {a.instance_id}": a for a in self._catalog.agents.values()}
        for position in sorted(position for position in by_id if position > after):
            agent = by_id[position]
            whole = agent.agent_id == caller.subject or caller.has_role("admin", "auditor")
            owned = [] if whole else [skill for skill in agent.skills if caller.owns(skill.name)]
            if not whole and not owned:
                continue
            if size > BATCH_BYTES or len(response.agents) == PAGE_AGENTS:
                response.next_page_token = last
                break
            response.agents.append(agent)
            shown = response.agents[-1]
            shown.drained, shown.token_id = agent.agent_id in self._catalog.drained, ""
            if not whole and len(owned) < len(agent.skills):
                del shown.skills[:]
                shown.skills.extend(owned)
                shown.endpoint = ""
            size, last = size + shown.ByteSize(), position
        return response

    async def drain(self, agent_id: str, undo: bool, caller: Caller) -> None:
        skills.check_name("agent_id", agent_id)
        key = keys.DRAINS + agent_id

        def decide(write: Write) -> None:
            processes = [
                agent for agent in self._catalog.agents.values() if agent.agent_id == agent_id
            ] or [agent for agent in self._catalog.departed.values() if agent.agent_id == agent_id]
            names = {skill.name for agent in processes for skill in agent.skills}
            if not (names and all(map(caller.owns, names))):
                caller.require_role(f"drain {agent_id!r} without owning all its skills", "admin")
            drained = agent_id in self._catalog.drained
            if not (processes or drained or keys.SUBJECTS + agent_id in self._catalog.subjects):
                raise ReachError("NOT_FOUND", f"there is no agent {agent_id!r}")
            if drained == undo:
                write.values[key] = None if undo else b""
                outcome = "restored" if undo else "drained"
                record = Record(
                    kind="drain", outcome=outcome, caller=caller.subject, agent_id=agent_id
                )
                self._outbox.record_or_refuse(write, record)

        await self._mirror.transact([key, *keys.ALL_SKILL_FENCES], decide)

    def _reusable_lease(self, key: str, agent: Agent) -> Lease | None:
        before, lease = self._catalog.agents.get(key), self._catalog.own_lease(key)
        if before and lease and before.heartbeat_interval_ms == agent.heartbeat_interval_ms:
            return Lease(lease, before.lease_ms // 1000)
        return None


def _key(agent_id: str, instance_id: str, caller: Caller) -> str:
    agent_id = admission.acting_for(caller, agent_id)
    admission.check_id("instance_id", instance_id)
    return keys.agent(agent_id, instance_id)
