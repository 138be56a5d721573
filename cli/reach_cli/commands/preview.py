"""`reach preview`."""

from typing import Annotated

import typer

from agentreach.v1 import router_pb2
from reach_cli import options
from reach_cli.connection import connect
from reach_cli.output import print_json, print_table, status
from reach_cli.terminal import Styled, say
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
    say(status("allowed" if answer.allowed else "refused"), answer.explanation)
    facts = {
        "skill": answer.skill and f"{answer.skill} ({plain(answer)['match']} match)",
        "decided by": answer.rule,
        "approval": "a person must approve the call first" if answer.needs_approval else "",
        "fails with": answer.refusal.reason,
        "because": "" if answer.refusal.message in answer.explanation else answer.refusal.message,
    }
    print_table((), ((Styled(f"  {name}", "dim"), fact) for name, fact in facts.items() if fact))
    if answer.rules:
        print_table(
            ("  RULE", "EFFECT", "APPLIES", "WHY"),
            (
                (
                    f"  {rule.kind}/{rule.name}",
                    rule.effect,
                    "yes" if rule.applied else "no",
                    rule.why,
                )
                for rule in answer.rules
            ),
        )
    if answer.candidates:
        print_table(
            ("  AGENT", "VERSION", "CANDIDATE"),
            (
                (
                    f"  {agent.agent_id}",
                    agent.version,
                    f"no: {agent.left_out_because}" if agent.left_out_because else "yes",
                )
                for agent in answer.candidates
            ),
        )
