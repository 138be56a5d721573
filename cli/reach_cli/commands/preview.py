"""`reach preview`."""

from typing import Annotated

import typer

from agentreach.v1 import router_pb2
from reach_cli import options
from reach_cli.connection import connect
from reach_cli.output import print_facts, print_json, print_table, status
from reach_cli.terminal import say
from reach_model.plain import plain, plain_preview


async def preview(
    skill: options.Skill,
    acting_as: options.ActingAs = None,
    context: options.Context = None,
    payload: options.Payload = None,
    version: options.Version = "",
    kind: Annotated[str, typer.Option(help="With --as: human, agent or tool.")] = "",
    role: Annotated[list[str] | None, typer.Option(help="With --as: a role it holds.")] = None,
    as_json: options.AsJson = False,
) -> None:
    """Nothing runs. A refusal is an answer, so the exit status is 0 either way."""
    if acting_as == "" or ((kind or role) and acting_as is None):
        raise options.invalid("name the caller to preview with --as ID")
    request = router_pb2.PreviewRequest(
        source=acting_as or "",
        source_kind=kind,
        source_roles=role,
        skill=skill,
        context_json=options.context_json(context),
        payload_json=options.payload_json(payload),
        version=version,
    )
    async with connect() as mesh:
        answer = await mesh.ask(mesh.router.Preview, request)
    if as_json:
        print_json(plain_preview(answer))
    else:
        _explain(answer)


def _explain(answer: router_pb2.PreviewResponse) -> None:
    print_facts(
        {
            "decision": status("allowed" if answer.allowed else "refused"),
            "why": answer.explanation,
            "skill": answer.skill and f"{answer.skill} ({plain(answer)['match']} match)",
            "decided by": answer.rule,
            "caller gets": answer.refusal.reason,
        }
    )
    if answer.rules:
        say()
        print_table(("RULE", "EFFECT", "APPLIES", "WHY"), map(_rule_row, answer.rules))
    if answer.candidates:
        say()
        rows = (_agent_row(agent, answer.explanation) for agent in answer.candidates)
        print_table(("AGENT", "VERSION", "CANDIDATE"), rows)


def _rule_row(rule: router_pb2.RuleVerdict) -> tuple[str, ...]:
    return f"{rule.kind}/{rule.name}", rule.effect, "yes" if rule.applied else "no", rule.why


def _agent_row(agent: router_pb2.CandidateVerdict, explanation: str) -> tuple[str, ...]:
    if not agent.left_out_because:
        return agent.agent_id, agent.version, "yes"
    why = "see above" if agent.left_out_because in explanation else agent.left_out_because
    return agent.agent_id, agent.version, f"no: {why}"
