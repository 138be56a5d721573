"""Sets up one skill, its route, a caller and agents on a mesh, under names of their own."""

import json
import os
from contextlib import ExitStack

from agentreach.v1 import common_pb2, executor_pb2
from tests.support.agents import Link
from tests.support.client import Client
from tests.support.waiting import until

READ, WRITE = common_pb2.SCOPE_READ_ONLY, common_pb2.SCOPE_WRITE


def name(word):
    return f"{word}_{os.urandom(6).hex()}"


def state(task):
    return executor_pb2.TaskState.Name(task.state).removeprefix("TASK_STATE_").lower()


class Stage(ExitStack):
    def __init__(self, mesh):
        super().__init__()
        self.mesh = mesh
        self.skill = name("skill")
        self.admin = self.enter_context(Client(mesh.address, mesh.admin_token))
        self.caller = self.client(name("caller"))

    def client(self, subject, address=None, **claims):
        token = self.mesh.token(subject, **claims)
        client = self.enter_context(Client(address, token)) if address else self.admin.using(token)
        client.subject, client.token = subject, token
        return client

    def document(self, kind, **fields):
        body = {"name": f"{kind}_of_{self.skill}", "target_skill": self.skill, **fields}
        self.admin.apply(json.dumps({kind: body}))
        return body["name"]

    def allow(self, skill=None, **route):
        """Lets everyone find and run the skill."""
        skill = skill or self.skill
        self.document("policy", name=f"run_{skill}", target_skill=skill, effect="allow")
        return self.document("route", name=f"find_{skill}", target_skill=skill, **route)

    def register(self, agent_id=None, *, skills=None, agent=None, **skill):
        """Returns the agent's client. `agent` has further fields of its registration."""
        client = self.client(agent_id or name("agent"), provides=["*"])
        client.instance_id = name("instance")
        client.registration = {
            "agent_id": client.subject,
            "instance_id": client.instance_id,
            "heartbeat_interval_ms": 60_000,
            "skills": skills or [{"name": self.skill, "scope": READ, **skill}],
            **(agent or {}),
        }
        client.Register(agent=client.registration)
        return client

    def link(self, agent, executor=None):
        address = (executor or self.mesh["executor"]).address
        link = Link(address, agent.token, agent.instance_id)
        link.agent = agent
        self.callback(link.hang_up)
        return link

    def attach(self, agent_id=None, **registration):
        return self.link(self.register(agent_id, **registration))

    def endpoint(self, server, max_concurrency=0, **skill):
        url = server if isinstance(server, str) else self.enter_context(server)
        return self.register(agent={"endpoint": url, "max_concurrency": max_concurrency}, **skill)

    def submit(self, payload=None, *, by=None, **fields):
        fields.setdefault("skill", self.skill)
        if payload is not None:
            fields["payload_json"] = json.dumps(payload, ensure_ascii=False)
        return (by or self.caller).Submit(**fields).task

    def now(self, task):
        return self.admin.GetTask(task_id=task.task_id).task

    def reaches(self, task, wanted):
        return until(lambda: state(current := self.now(task)) == wanted and current)

    def ended(self, task):
        ended = self.admin.GetTask(task_id=task.task_id, wait_ms=50_000).task
        assert ended.ended_at_ms, ended
        return ended

    def events(self, task, after=0):
        pages = self.admin.WatchTask(task_id=task.task_id, after_sequence=after)
        return [event for page in pages for event in page.events]

    def audited(self, count=1, **filters):
        """Oldest first, once there are at least `count`."""
        return until(
            lambda: len(found := self.admin.Query(**filters).records) >= count and found[::-1]
        )
