"""A router's catalogue in memory, changed as the registry would change it."""

import json

from agentreach.v1.common_pb2 import SCOPE_READ_ONLY, Agent, Document, Skill
from agentreach.v1.registry_pb2 import Entry
from reach_model.decision import Call, decide
from reach_model.documents import canonical
from reach_model.identity import Caller
from reach_model.plan import Plan
from reach_router.catalogue import Catalogue
from reach_router.planner import Planner

ANN = Caller("ann")
ADMIN = Caller("root", "human", ("admin",))
EVERYONE = {"callers": ["*"]}


class World:
    def __init__(self):
        self.catalogue = Catalogue()
        self.entries = {}

    def put(self, key, **value):
        """With no value, removes the entry."""
        before = self.entries.pop(key, None)
        if value:
            self.entries[key] = Entry(key=key, **value)
        return self.catalogue.apply([(before, self.entries.get(key))])

    def offer(self, agent_id, name="s", *, labels=None, not_ready=False, **declared):
        skill = Skill(name=name, **{"scope": SCOPE_READ_ONLY, **declared})
        agent = Agent(agent_id=agent_id, instance_id=agent_id, skills=[skill], metadata=labels)
        agent.not_ready = not_ready
        return self.put(agent_id, agent=agent)

    def document(self, kind, name, **body):
        document = canonical(Document(kind=kind, name=name, body_json=json.dumps(body)))
        return self.put(f"{kind}/{name}", document=document)

    def route(self, name="r", target_skill="s", **body):
        return self.document("route", name, target_skill=target_skill, **body)

    def policy(self, effect, name=None, target_skill="s", **body):
        return self.document(
            "policy", name or effect, effect=effect, target_skill=target_skill, **body
        )

    def plan(self, skill="s", caller=ANN):
        return Planner(self.catalogue, caller).plan(skill)

    def decide(self, skill="s", caller=ANN, origin=None, **call):
        return decide(Plan(self.plan(skill, caller)), Call(caller, origin or caller, **call))

    def outcome(self, *arguments, **call):
        """The reason for a refusal, or else the agents of the first tier that has any."""
        decision = self.decide(*arguments, **call)
        if decision.refusal:
            return decision.refusal.reason
        usable = [grant for grant in decision.grants if grant.providers]
        first = [grant for grant in usable if grant.tier == usable[0].tier]
        return sorted(provider.agent_id for grant in first for provider in grant.providers)
