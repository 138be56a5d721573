"""`reach search`."""

from collections.abc import Sequence
from typing import Annotated

import typer

from agentreach.v1 import router_pb2
from agentreach.wire.limits import DEFAULT_TOP_K, MAX_TOP_K
from reach_cli import options
from reach_cli.connection import connect
from reach_cli.output import brief, print_json, print_table
from reach_cli.terminal import Part, Styled, note
from reach_model.plain import plain
from reach_model.skills import check_name


async def search(
    text: Annotated[list[str], typer.Argument(metavar="TEXT", help="What you want done.")],
    top_k: Annotated[
        int, typer.Option("--top-k", "-k", min=1, max=MAX_TOP_K, metavar="N", help="How many.")
    ] = DEFAULT_TOP_K,
    acting_as: options.ActingAs = None,
    as_json: options.AsJson = False,
) -> None:
    """Only skills that you can find are ranked, best first, whether or not they are online."""
    if acting_as is not None:
        check_name("id after --as", acting_as)
    request = router_pb2.SearchRequest(
        query=" ".join(text), top_k=top_k, source=acting_as or "", with_input_schemas=as_json
    )
    async with connect() as mesh:
        answer = await mesh.ask(mesh.router.Search, request)
    if answer.notice:
        note(answer.notice)
    print_skills(answer.skills, as_json)


def print_skills(skills: Sequence[router_pb2.SkillSummary], as_json: bool) -> None:
    if as_json:
        print_json([plain(skill) for skill in skills])
    elif skills:
        print_table(("SKILL", "STATUS", "SCOPE", "DESCRIPTION"), map(_row, skills))
    else:
        note("no skill matches")


def _row(skill: router_pb2.SkillSummary) -> tuple[Part, ...]:
    state = Styled("online", "green") if skill.online else Styled("offline", "yellow")
    return skill.name, state, plain(skill)["scope"], brief(skill.description or skill.usage_hint)
