"""An SDK agent whose calls are counted, a caller, and chains over them."""

import json
from functools import wraps

from agent_reach_sdk import Agent
from tests.support.stage import Stage, name
from tests.support.waiting import until


class Kit(Stage):
    """In documents and payloads `@x` is this test's skill x, and the step is named x."""

    def __init__(self, mesh):
        super().__init__(mesh)
        self.prefix = name("k")
        self.calls = []
        self.agent, self.user = self.connected(), self.connected()
        self.caller = self.client(self.user.agent_id)
        self.allow(f"{self.prefix}.*")

    def allow(self, pattern):
        self.document("policy", name=f"run_{self.prefix}", target_skill=pattern, effect="allow")
        self.document("route", name=f"find_{self.prefix}", target_skill=pattern)

    def connected(self):
        agent = Agent(name("agent"))
        self.callback(agent.close, drain_timeout=0)
        return agent.connect(self.mesh.address, token=self.mesh.admin_token)

    def named(self, text):
        return text.replace("@", f"{self.prefix}.")

    def offer(self, **fields):
        def register(function):
            @wraps(function)
            def counted(*context, **payload):
                self.calls.append((function.__name__, payload))
                return function(*context, **payload)

            declared = json.loads(self.named(json.dumps(fields)))
            self.agent.skill(self.named(f"@{function.__name__}"), **declared)(counted)
            return function

        return register

    def body(self, *steps, **fields):
        steps = [{"skill": step} if isinstance(step, str) else step for step in steps]
        steps = [{"name": step["skill"].removeprefix("@"), **step} for step in steps]
        return self.named(json.dumps({"name": "@chain", "steps": steps, **fields}))

    def chain(self, *steps, **fields):
        if self.agent is not None:
            self.agent.register()
        return self.admin.apply(f'{{"chain": {self.body(*steps, **fields)}}}')

    def sequence(self, *skills, **fields):
        after = [{"after": [skill[1:]]} for skill in skills]
        pairs = zip(skills, [{}, *after], strict=False)
        return self.chain(*({"skill": skill, **more} for skill, more in pairs), **fields)

    def start(self, payload=None, skill="@chain", **options):
        return self.user.invoke_skill(self.named(skill), payload, sync_wait_ms=0, **options)

    def run(self, payload=None, **options):
        return finished(self.start(payload, **options))

    @property
    def called(self):
        return [skill for skill, _ in self.calls]


def finished(task):
    list(task.events())
    return task


def approval_of(task):
    return until(lambda: task.refresh().approvals)[0]


def steps_of(report, verdict):
    return [entry["step"] for entry in report[verdict]]
