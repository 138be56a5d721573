"""`reach keygen`."""

from pathlib import Path
from typing import Annotated

import typer

from reach_cli import options
from reach_cli.local.keys import ensure_key, mint, service_token, write_private
from reach_cli.local.mesh import SERVICES
from reach_cli.output import print_json, print_table
from reach_server.tokens import SigningKey


def keygen(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="Where to write the files.")],
    ttl: options.Ttl = "365d",
    as_json: options.AsJson = False,
) -> None:
    """Needs no mesh. Run it again to renew the tokens: keys that exist are kept."""
    files = write_keys(directory, options.lifetime_s(ttl))
    rows = [(str(path), holder, variable) for path, holder, variable in files]
    if as_json:
        print_json([dict(zip(("file", "holder", "variable"), row, strict=True)) for row in rows])
    else:
        print_table(("FILE", "HOLDER", "VARIABLE"), rows)


def write_keys(directory: Path, lifetime_s: int) -> list[tuple[Path, str, str]]:
    """Returns each file with its holder and the variable that names it."""
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    signing = ensure_key(directory, "signing")
    key = SigningKey.load(signing)
    tokens = {service: service_token(key, service, lifetime_s) for service in SERVICES}
    tokens["admin"] = mint(key, "admin", "human", ["admin"], ["*"], lifetime_s)
    files = [
        (signing, "registry", "REACH_SIGNING_KEY_FILE"),
        (ensure_key(directory, "audit"), "audit", "REACH_AUDIT_KEY_FILE"),
    ]
    for holder, token in tokens.items():
        path = directory / f"{holder}.token"
        write_private(path, f"{token}\n".encode())
        files.append((path, holder, "REACH_TOKEN_FILE"))
    return files
