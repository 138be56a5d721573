"""Who may issue which token, and how long a revocation has to be kept. Pure."""

import json
from collections.abc import Iterator

from pydantic import ValidationError

from agentreach.v1.common_pb2 import Document, Identity
from agentreach.v1.registry_pb2 import IssueTokenRequest, Revocation
from agentreach.wire.errors import ReachError
from agentreach.wire.limits import KIB
from reach_model import documents, skills
from reach_model.identity import Caller
from reach_model.patterns import matches
from reach_registry.catalog import Catalog, readable

DAY_MS = 24 * 3600 * 1000
DEFAULT_LIFETIME_MS = 30 * DAY_MS
MAX_LIFETIME_MS = 3660 * DAY_MS
# Encoded, a token must stay under gRPC's 8 KiB of metadata.
MAX_CLAIMS_BYTES = 4 * KIB
# Subjects whose tokens are signed straight from the key file, and those of outside issuers.
RESERVED_SUBJECTS = ("admin", "reach-*", "*:*")
_EXPIRY_MARK = ".x"


def token_id(unique: str, expires_at_ms: int) -> str:
    """The id says when the token ends, so that its revocation can be dropped then."""
    return f"{unique}{_EXPIRY_MARK}{expires_at_ms // 1000 + 1}"


def needed_until_ms(revocation: Revocation) -> int:
    _, marked, expiry_s = revocation.token_id.partition(_EXPIRY_MARK)
    if marked and expiry_s.isdecimal():
        return int(expiry_s) * 1000
    return revocation.revoked_at_ms + MAX_LIFETIME_MS


def requested(request: IssueTokenRequest, caller: Caller) -> tuple[Caller, int]:
    """The identity that the request asks for, and its lifetime in milliseconds."""
    if not caller.owned:
        caller.require_role("issue tokens", "admin", "owner:PATTERN")
    wanted = Caller(
        request.subject, request.kind or "agent", tuple(request.roles), tuple(request.provides)
    )
    _check_form(wanted)
    if wanted.roles or wanted.kind == "human":
        caller.require_role("issue a token with roles, or for a person", "admin")
    for pattern in wanted.provides:
        if not caller.owns(pattern):
            message = (
                f"{caller.subject!r} does not own {pattern!r}, so may not let others provide it"
            )
            raise ReachError("PERMISSION_DENIED", message)
    lifetime_ms = request.lifetime_s * 1000 or DEFAULT_LIFETIME_MS
    if lifetime_ms > MAX_LIFETIME_MS:
        raise ReachError("INVALID_ARGUMENT", "a token may last ten years at most")
    return wanted, lifetime_ms


def check_claim(subject: str, held: Identity | None, owner: Caller, catalog: Catalog) -> None:
    """A token is its subject, with all its access. So an owner may not use another's name."""
    offered = [
        skill.name
        for agent in catalog.agents.values()
        if agent.agent_id == subject
        for skill in agent.skills
    ]
    if held:
        is_provider = held.provides and not held.roles and held.kind != "human"
        free = bool(is_provider) and all(map(owner.owns, held.provides))
    elif owner.owns(subject):
        free = True
    else:
        named = any(p != "*" and matches(p, subject) for p in _named_by_others(owner, catalog))
        free = not named and not _in_condition(subject, owner, catalog)
    reserved = any(matches(pattern, subject) for pattern in RESERVED_SUBJECTS)
    if reserved or not free or not all(map(owner.owns, offered)):
        message = (
            f"the name {subject!r} is in use outside what {owner.subject!r} owns; choose a new "
            f"one that matches {owner.owned[0]}, or ask an admin for the token"
        )
        raise ReachError("PERMISSION_DENIED", message)


def holdings(held: Identity | None, issued: Caller, issuer: Caller) -> Identity:
    """Adds a token to what its subject holds. A name that an owner takes counts as its team's."""
    held = held or Identity()
    provides = issued.provides or (() if issuer.has_role("admin") else issuer.owned)
    return Identity(
        kind="human" if "human" in (held.kind, issued.kind) else "",
        roles=sorted({*held.roles, *issued.roles}),
        provides=sorted({*held.provides, *provides}),
        issued_at_ms=max(held.issued_at_ms, issued.issued_at_ms),
        expires_at_ms=max(held.expires_at_ms, issued.expires_at_ms),
    )


def _check_form(wanted: Caller) -> None:
    skills.check_name("subject", wanted.subject)
    try:
        documents.IdentityMapping(
            match="*", kind=wanted.kind, roles=wanted.roles, provides=wanted.provides
        )
    except ValidationError as error:
        problem = error.errors()[0]
        message = f"{problem['loc'][0]}: {problem['msg'].removeprefix('Value error, ')}"
        raise ReachError("INVALID_ARGUMENT", message) from None
    if len(json.dumps([wanted.subject, wanted.roles, wanted.provides])) > MAX_CLAIMS_BYTES:
        message = "the token would be too long to send; use a few patterns such as `billing.*`"
        raise ReachError("TOO_LARGE", message)


def _of_others(owner: Caller, catalog: Catalog) -> Iterator[Document]:
    return (document for document in catalog.documents() if not operates(owner, document))


def _named_by_others(owner: Caller, catalog: Catalog) -> Iterator[str]:
    """Patterns of the subjects to which someone else has given something."""
    for document in _of_others(owner, catalog):
        match readable(document):
            case documents.Rule(source=source):
                yield source
            case documents.SkillDocument(allowed_callers=callers):
                yield from callers or ()
            case documents.Issuer(identities=mappings):
                yield from (mapping.subject for mapping in mappings if mapping.subject)
    for name, offers in catalog.offers.items():
        if not owner.owns(name):
            for offer in offers.values():
                yield offer.agent.agent_id
                yield from offer.skill.allowed_callers.callers


def _in_condition(subject: str, owner: Caller, catalog: Catalog) -> bool:
    rules = map(readable, _of_others(owner, catalog))
    conditions = [rule.condition for rule in rules if isinstance(rule, documents.Rule)]
    return any(f"{quote}{subject}{quote}" in text for text in conditions for quote in "'\"")


def operates(caller: Caller, document: Document) -> bool:
    """Whether the caller may see, replace or delete the document."""
    if caller.has_role("admin") or not caller.owned:
        return caller.has_role("admin")
    # Even `owner:*` must not add an issuer, whose mapping can make anyone an admin.
    if document.kind in ("issuer", "settings") or readable(document) is None:
        return False
    return all(map(caller.owns, documents.concerns(document)))
