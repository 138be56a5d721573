"""`reach token`, `reach revoke` and `reach login`."""

import asyncio
import sys
from typing import Annotated

import typer

from agentreach.v1 import registry_pb2
from agentreach.wire.credentials import Target, find_target, save_login
from reach_cli import options
from reach_cli.connection import connect
from reach_cli.output import local_time, print_json
from reach_cli.terminal import say
from reach_model.plain import plain


async def token(
    subject: Annotated[str, typer.Argument(metavar="SUBJECT", help="An agent's id or a person.")],
    kind: Annotated[str, typer.Option(help="human, agent or tool.")] = "agent",
    role: Annotated[
        list[str] | None,
        typer.Option(help="admin, approver, auditor, orchestrator, service or owner:PATTERN."),
    ] = None,
    provides: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN", help="Skills that it may register, such as 'billing.*'."),
    ] = None,
    ttl: options.Ttl = "30d",
    as_json: options.AsJson = False,
) -> None:
    """--role and --provides can be repeated. --json adds the id that `reach revoke` takes."""
    request = registry_pb2.IssueTokenRequest(
        subject=subject,
        kind=kind,
        roles=role,
        provides=provides,
        lifetime_s=options.lifetime_s(ttl),
    )
    async with connect() as mesh:
        issued = await mesh.ask(mesh.registry.IssueToken, request)
    if as_json:
        print_json({"token": issued.token} | plain(issued.identity))
    else:
        say(issued.token)


async def revoke(
    subject: Annotated[
        str | None, typer.Argument(metavar="SUBJECT", help="Every token issued to it so far.")
    ] = None,
    token_id: Annotated[str | None, typer.Option("--id", metavar="ID", help="One token.")] = None,
    key_id: Annotated[
        str | None,
        typer.Option("--key", metavar="ID", help="A signing key, and every token that it signed."),
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    targets = {"subject": subject, "token_id": token_id, "key_id": key_id}
    given = {name: value for name, value in targets.items() if value}
    if len(given) != 1:
        raise options.invalid("give either a SUBJECT or --id or --key")
    request = registry_pb2.RevokeTokenRequest(**given)
    async with connect() as mesh:
        await mesh.ask(mesh.registry.RevokeToken, request)
    if as_json:
        print_json(plain(request) | {"revoked": True})
    elif key_id:
        say(f"retired the signing key {key_id}")
    else:
        say(f"revoked every token of {subject}" if subject else f"revoked the token {token_id}")


def login(
    address: Annotated[
        str | None,
        typer.Argument(metavar="ADDRESS", help="HOST:PORT or a URL. Default: REACH_ADDRESS."),
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """The token is asked for, or read from stdin, and is stored only if the mesh accepts it."""
    if sys.stdin and sys.stdin.isatty():
        secret = typer.prompt("Token", hide_input=True, err=True).strip()
    else:
        secret = options.read_text("-").strip()
    if not secret:
        raise options.invalid("no token was given on stdin")
    asyncio.run(_check_and_save(find_target(address, secret), as_json))


async def _check_and_save(target: Target, as_json: bool) -> None:
    async with connect(target) as mesh:
        caller = await mesh.caller()
    save_login(target.address, target.token())
    if as_json:
        print_json({"address": target.address} | plain(caller.to_proto()))
    else:
        say(f"logged in as {caller.subject} until {local_time(caller.expires_at_ms)}")
        say(f"the token is used whenever REACH_ADDRESS={target.address}")
