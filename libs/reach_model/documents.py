"""The operator's documents, and what makes each one valid."""

import json
from functools import lru_cache
from typing import Annotated, Any, Literal, Self, get_args
from urllib.parse import urlsplit

from pydantic import BeforeValidator, Field, ValidationError, field_validator, model_validator

from agentreach.v1 import common_pb2
from agentreach.wire import jsontext
from agentreach.wire.errors import ReachError
from agentreach.wire.limits import MAX_MANIFEST_BYTES, check_size
from agentreach.wire.operations import DEFAULT_OPERATION
from reach_model import identity
from reach_model.chain import MAX_FLOW_BYTES
from reach_model.chain import Chain as Chain
from reach_model.fields import (
    Amount,
    ConditionText,
    FieldError,
    Location,
    Milliseconds,
    Model,
    Name,
    Pattern,
    RangeText,
    Text,
    Whole,
    one_of,
    unknown,
)
from reach_model.manifest import SkillDocument as SkillDocument
from reach_model.strict_json import loads_unambiguous

DEFAULT_APPROVAL_TIMEOUT_MS = 24 * 3600 * 1000
DEFAULT_FALLBACK = "try_next_agent"

RouteEffect = Literal["allow", "deny"]
PolicyEffect = Literal["allow", "deny", "require_approval"]
Fallback = Literal["try_next_agent", "return_error", "notify_scheduler"]
_ALGORITHMS = [kind + bits for kind in ("RS", "PS", "ES") for bits in ("256", "384", "512")]
Algorithm = Annotated[str, one_of(*_ALGORITHMS, "EdDSA")]


class Rule(Model):
    name: Name
    description: Text = ""
    source: Pattern = "*"
    target_skill: Pattern
    condition: ConditionText = ""
    effect: str

    @property
    def stem(self) -> str:
        """`notes/run` is the skill `notes`."""
        return self.target_skill.removesuffix(f"/{DEFAULT_OPERATION}")

    @property
    def targets(self) -> tuple[str, ...]:
        """The patterns of the skills that it is about.

        What restricts `notes` restricts `notes/erase` too, but what allows it allows no more.
        """
        target, stem = self.target_skill, self.stem
        if stem != target:
            return target, stem
        if self.effect == "allow" or target.endswith("*"):
            return (target,)
        return target, f"{target}/*"


class Route(Rule):
    effect: Annotated[RouteEffect, one_of(*get_args(RouteEffect))] = "allow"
    priority: Whole = 0
    timeout_ms: Milliseconds = 0
    fallback_action: Annotated[Fallback, one_of(*get_args(Fallback))] = "try_next_agent"
    # Calls a second for each caller.
    rate_limit: Amount = 0
    version: RangeText = ""
    # The share of traffic for each version range.
    versions: dict[RangeText, Amount] = Field(default_factory=dict)
    sticky: bool = False
    labels: dict[Text, Text] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if "versions" in self.model_fields_set and not any(self.versions.values()):
            raise FieldError(("versions",), "at least one weight must be above 0")
        if self.sticky and not self.versions:
            raise FieldError(("sticky",), "it needs `versions` to choose between")
        if self.versions and self.effect == "deny":
            raise FieldError(("versions",), "a denying route splits no traffic; use `version`")
        return self


class Policy(Rule):
    effect: Annotated[PolicyEffect, one_of(*get_args(PolicyEffect))]
    approval_timeout_ms: Annotated[Milliseconds, Field(gt=0)] = DEFAULT_APPROVAL_TIMEOUT_MS


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def roles_problem(roles: tuple[str, ...]) -> str | None:
    for role in roles:
        owned = role.removeprefix(identity.OWNER_PREFIX)
        if role not in identity.ROLES and (owned in (role, "") or "*" in owned[:-1]):
            return unknown("role", role, (*identity.ROLES, "owner:PREFIX*"))
    return None


class IdentityMapping(Model):
    """What the holders of some of an issuer's tokens are in the mesh."""

    match: Pattern
    # Each claim must equal the value or, if the claim is a list, hold it.
    claims: dict[Text, bool | int | str] = Field(default_factory=dict)
    subject: Name | None = None
    kind: Annotated[str, one_of(*identity.KINDS)] = "agent"
    roles: Annotated[tuple[Pattern, ...], BeforeValidator(_as_list)] = ()
    provides: Annotated[tuple[Pattern, ...], BeforeValidator(_as_list)] = ()

    @field_validator("roles")
    @classmethod
    def _check_roles(cls, roles: tuple[str, ...]) -> tuple[str, ...]:
        if problem := roles_problem(roles):
            raise ValueError(problem)
        return roles


class Issuer(Model):
    name: Name
    description: Text = ""
    issuer: Name
    audience: Name
    jwks_url: Text
    algorithms: Annotated[tuple[Algorithm, ...], Field(min_length=1), BeforeValidator(_as_list)]
    subject_claim: Name = "sub"
    identities: tuple[IdentityMapping, ...] = ()

    @field_validator("jwks_url")
    @classmethod
    def _check_url(cls, url: str) -> str:
        parts = urlsplit(url)
        local = parts.scheme == "http" and parts.hostname in ("localhost", "127.0.0.1", "::1")
        if not (local or (parts.scheme == "https" and parts.hostname)):
            raise ValueError("expected an https:// URL, or http:// on loopback")
        return url


class Settings(Model):
    name: Literal["mesh"] = "mesh"
    strict_dictionary: bool = False


Parsed = Route | Policy | SkillDocument | Chain | Issuer | Settings
_MODELS: dict[str, type[Parsed]] = {
    "route": Route,
    "policy": Policy,
    "skill": SkillDocument,
    "chain": Chain,
    "issuer": Issuer,
    "settings": Settings,
}
KINDS = tuple(_MODELS)


def build(kind: str, body: object) -> Parsed:
    """Raises FieldError."""
    if kind not in _MODELS:
        raise FieldError((), unknown("kind of document", kind, KINDS))
    try:
        return _MODELS[kind].model_validate(body)
    except ValidationError as error:
        first = error.errors()[0]
    location: Location = tuple(part for part in first["loc"] if part != "[key]")
    cause = first.get("ctx", {}).get("error")
    if isinstance(cause, FieldError):
        location += cause.location
    if first["type"] == "missing":
        raise FieldError(location[:-1], f"{kind}: the field {location[-1]!r} is missing")
    if cause is None:
        cause = first["msg"].replace("Input should be", "expected").replace("tuple", "list")
    where = ".".join(map(str, (kind, *location)))
    raise FieldError(location, f"{where}: {cause}")


def to_document(kind: str, model: Parsed) -> common_pb2.Document:
    """Holds only the stated fields, because a skill overrides only those."""
    body = model.model_dump(mode="json", exclude_unset=True) | {"name": model.name}
    text = json.dumps(body, ensure_ascii=False, sort_keys=True, separators=(",", ":"))
    check_size(f"{kind} {model.name!r}", text, MAX_MANIFEST_BYTES)
    return common_pb2.Document(kind=kind, name=model.name, body_json=text)


def parse(document: common_pb2.Document) -> Parsed:
    """The result is shared; do not change it."""
    return _parse(document.kind, document.name, document.body_json)


@lru_cache(maxsize=4096)
def _parse(kind: str, name: str, body_json: str) -> Parsed:
    try:
        check_size("body", body_json, MAX_MANIFEST_BYTES)
        jsontext.check(body_json, "body")
        body = loads_unambiguous(body_json, "body")
        if name and isinstance(body, dict):
            body.setdefault("name", name)
        model = build(kind, body)
        if name and model.name != name:
            raise FieldError((), f"its body is named {model.name!r}")
    except (FieldError, ReachError) as error:
        cause = error.message if isinstance(error, ReachError) else error
        raise ReachError("INVALID_DOCUMENT", f"document {name!r}: {cause}") from None
    return model


def parse_inline_chain(body_json: str, default_name: str) -> Chain:
    """Its name may be left out."""
    check_size("chain", body_json, MAX_FLOW_BYTES)
    jsontext.check(body_json, "chain")
    body = loads_unambiguous(body_json, "chain")
    try:
        chain = build("chain", {"name": default_name} | body if isinstance(body, dict) else body)
    except FieldError as error:
        raise ReachError("INVALID_DOCUMENT", str(error)) from None
    assert isinstance(chain, Chain)
    return chain


def canonical(document: common_pb2.Document) -> common_pb2.Document:
    return to_document(document.kind, parse(document))


def concerns(document: common_pb2.Document) -> list[str]:
    """The skill names and patterns that an owner must own to apply or see the document."""
    model = parse(document)
    if isinstance(model, Rule):
        return sorted({model.target_skill, model.stem})
    # A chain acts with its callers' rights and its owner sees the result, so its steps count.
    if isinstance(model, Chain):
        return [*filter(None, (model.name, model.offers, model.compensate)), *model.called_skills]
    if isinstance(model, SkillDocument):
        return [*filter(None, (model.name, model.compensate)), *model.aliases]
    return ["*"]
