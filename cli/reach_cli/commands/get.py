"""`reach get`."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any

import typer

from agentreach.v1 import executor_pb2, registry_pb2, router_pb2
from agentreach.wire import jsontext
from reach_cli import options
from reach_cli.connection import Mesh, connect
from reach_cli.output import brief, elapsed, json_text, local_time, print_json, print_table, status
from reach_cli.terminal import Part, note
from reach_model.plain import plain

Item = dict[str, Any]
Columns = Mapping[str, Callable[[Item], Part]]

# The kind of document behind each word; "" is every kind.
DOCUMENTS = {
    "routes": "route",
    "policies": "policy",
    "chains": "chain",
    "dictionary": "skill",
    "issuers": "issuer",
    "settings": "settings",
    "documents": "",
}


def _field(name: str, default: str = "") -> Callable[[Item], Part]:
    def cell(item: Item) -> str:
        value = item.get(name)
        if isinstance(value, list):
            return brief(", ".join(map(str, value)))
        return default if value in (None, "") else str(value)

    return cell


def _agent_status(agent: Item) -> Part:
    return status("drained" if agent["drained"] else "not_ready" if agent["not_ready"] else "ready")


_DESCRIBED: Columns = {
    "KIND": _field("kind"),
    "NAME": _field("name"),
    "DESCRIPTION": lambda document: brief(document.get("description") or ""),
}
_RULE: Columns = {
    "NAME": _field("name"),
    "SOURCE": _field("source", "*"),
    "SKILL": _field("target_skill"),
    "EFFECT": _field("effect", "allow"),
}
_CONDITION: Columns = {"CONDITION": lambda rule: brief(rule.get("condition") or "")}
COLUMNS: dict[str, Columns] = {
    "agents": {
        "AGENT": _field("agent_id"),
        "STATUS": _agent_status,
        "VERSION": _field("version"),
        "REACHED BY": _field("endpoint", "stream"),
        "LEASE": lambda agent: elapsed(agent["lease_ms"]),
        "SKILLS": lambda agent: brief(", ".join(skill["name"] for skill in agent["skills"])),
    },
    "skills": {
        "SKILL": _field("name"),
        "SCOPE": _field("scope"),
        "VERSIONS": _field("versions"),
        "AGENTS": _field("agent_ids"),
        "DESCRIPTION": lambda skill: brief(skill["description"]),
    },
    "tasks": {
        "TASK": _field("task_id"),
        "CREATED": lambda task: local_time(task["created_at_ms"]),
        "STATE": lambda task: status(task["state"]),
        "SKILL": _field("skill"),
        "CALLER": _field("caller"),
        "AGENT": _field("agent_id"),
    },
    "approvals": {
        "TASK": _field("task_id"),
        "SKILL": _field("skill"),
        "CALLER": _field("caller"),
        "POLICY": _field("policy"),
        "EXPIRES": lambda approval: local_time(approval["expires_at_ms"]),
        "REASON": lambda approval: brief(approval["reason"]),
        # In full: nobody should approve what they were not shown.
        "PAYLOAD": lambda approval: json_text(approval["payload"]),
        "FILES": lambda approval: ", ".join(file["name"] for file in approval["files"]),
    },
    **dict.fromkeys(DOCUMENTS, _DESCRIBED),
    "routes": {**_RULE, "PRIORITY": _field("priority", "0"), **_CONDITION},
    "policies": {**_RULE, **_CONDITION},
    "chains": {
        "NAME": _field("name"),
        "VERSION": _field("version"),
        "SCOPE": _field("scope"),
        "STEPS": lambda chain: brief(", ".join(step["name"] for step in chain["steps"])),
        "DESCRIPTION": _DESCRIBED["DESCRIPTION"],
    },
}


async def get(
    what: Annotated[str, typer.Argument(metavar="WHAT", help=f"{', '.join(COLUMNS)}.")],
    acting_as: options.ActingAs = None,
    skill: Annotated[str, typer.Option(help="Only tasks of this skill.")] = "",
    caller: Annotated[str, typer.Option(help="Only tasks of this caller.")] = "",
    state: Annotated[str, typer.Option(help="Only tasks in this state.")] = "",
    limit: Annotated[int, typer.Option(min=1, metavar="N", help="The newest N tasks.")] = 100,
    as_json: options.AsJson = False,
) -> None:
    """Only what you may see is listed. `dictionary` is the `skill` documents."""
    what = {"policy": "policies"}.get(what.lower(), what.lower())
    what = f"{what}s" if f"{what}s" in COLUMNS else what
    if what not in COLUMNS:
        raise options.invalid(f"cannot list {what!r}; choose from {', '.join(COLUMNS)}")
    if what != "tasks" and (skill or caller or state):
        raise options.invalid("--skill, --caller and --state apply to tasks only")
    tasks = executor_pb2.ListTasksRequest(skill=skill, caller=caller, state=_state(state))
    async with connect() as own:
        mesh = await own.acting_as(acting_as)
        if what == "tasks":
            items = list(
                map(plain, await mesh.collect(mesh.executor.ListTasks, tasks, what, limit))
            )
        else:
            items = await _fetch(mesh, what)
    if as_json:
        print_json(items)
    elif items:
        columns = COLUMNS[what]
        print_table(list(columns), ([cell(item) for cell in columns.values()] for item in items))
    else:
        note(f"no {what}")


async def _fetch(mesh: Mesh, what: str) -> list[Item]:
    if what == "agents":
        agents = await mesh.collect(
            mesh.registry.ListAgents, registry_pb2.ListAgentsRequest(), what
        )
        return list(map(plain, agents))
    if what == "skills":
        found = await mesh.collect(mesh.router.ListSkills, router_pb2.ListSkillsRequest(), what)
        return [listing.pop("skill") | listing for listing in map(plain, found)]
    if what == "approvals":
        waiting = await mesh.ask(mesh.executor.ListApprovals, executor_pb2.ListApprovalsRequest())
        return list(map(plain, waiting.approvals))
    request = registry_pb2.ListDocumentsRequest(kind=DOCUMENTS[what])
    return [
        {"kind": document.kind, "name": document.name} | jsontext.loads(document.body_json)
        for document in (await mesh.ask(mesh.registry.ListDocuments, request)).documents
    ]


def _state(word: str) -> executor_pb2.TaskState.ValueType:
    states = {
        name.removeprefix("TASK_STATE_").lower(): number
        for name, number in executor_pb2.TaskState.items()
        if number
    }
    if word and word.lower() not in states:
        raise options.invalid(f"--state is one of {', '.join(states)}, not {word!r}")
    return states.get(word.lower(), executor_pb2.TASK_STATE_UNSPECIFIED)
