"""The audit trail's hash chain, its signed anchor and its export format.

Stored chains and exports depend on every encoding here; docs/audit.md specifies them.
"""

from collections.abc import Iterable
from hashlib import sha256
from operator import attrgetter
from typing import Any, NamedTuple

import msgspec
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from google.protobuf import json_format
from google.protobuf.message import Message

from agentreach.v1.audit_pb2 import ExportResponse, Record, VerifyResponse
from agentreach.v1.registry_pb2 import Anchor, PublicKey
from agentreach.wire import jsontext
from agentreach.wire.errors import ReachError

EXPORT_FORMAT = "agent-reach-audit"
EXPORT_VERSION = 1

_FIELDS = Record.DESCRIPTOR.fields_by_number
_hashed_values = attrgetter(
    *(_FIELDS[n].name for n in sorted(_FIELDS) if _FIELDS[n].name != "hash")
)
pack = msgspec.msgpack.Encoder(enc_hook=lambda repeated: repeated[:]).encode


class Link(NamedTuple):
    """A place in the chain. `Link()` is the one before the first record."""

    sequence: int = 0
    hash: str = ""


class BrokenChain(Exception):
    def __init__(self, sequence: int, problem: str) -> None:
        super().__init__(problem)
        self.sequence = sequence
        self.problem = problem


def record_hash(previous_hash: str, record: Record) -> str:
    values = _hashed_values(record)
    # So a field that is added later leaves the hashes of older records as they were.
    while values and not values[-1]:
        values = values[:-1]
    return sha256(pack((previous_hash, values))).hexdigest()


def signed_part(anchor: Anchor) -> bytes:
    return pack(
        (
            "agent-reach audit anchor",
            anchor.sequence,
            anchor.hash,
            anchor.anchored_at_ms,
            anchor.pruned_sequence,
            anchor.pruned_hash,
        )
    )


def key_id(ed25519: bytes) -> str:
    return sha256(ed25519).hexdigest()[:16]


def check_signature(anchor: Anchor, key: PublicKey) -> None:
    if anchor.key_id != (trusted := key_id(key.ed25519)):
        raise BrokenChain(0, f"the anchor was signed by key {anchor.key_id!r}, not by {trusted}")
    try:
        Ed25519PublicKey.from_public_bytes(key.ed25519).verify(
            anchor.signature, signed_part(anchor)
        )
    except InvalidSignature, ValueError:
        raise BrokenChain(0, "the anchor's signature is not valid") from None


class ChainCheck:
    """Takes the records in order, and raises BrokenChain at the first that is wrong."""

    def __init__(self, anchor: Anchor) -> None:
        self.anchor = anchor
        self.last = Link(anchor.pruned_sequence, anchor.pruned_hash)

    def add(self, record: Record) -> None:
        due = self.last.sequence + 1
        if record.sequence != due:
            found = f"record {record.sequence} stands where it should be"
            raise BrokenChain(due, f"record {due} is missing or out of place: {found}")
        if record.hash != record_hash(self.last.hash, record):
            raise BrokenChain(due, f"record {due} was edited: it does not match its hash")
        self.last = Link(due, record.hash)

    def match_anchor(self) -> None:
        """Call it after each record, and after any check that can name a rewrite more closely."""
        last = self.last.sequence
        if last == self.anchor.sequence and self.last.hash != self.anchor.hash:
            problem = f"record {last} or an earlier one was rewritten: it does not match the anchor"
            raise BrokenChain(last, problem)

    def require_end(self, sequence: int) -> None:
        if (due := self.last.sequence + 1) <= sequence:
            problem = f"record {due} is missing: the chain was truncated, and ran to {sequence}"
            raise BrokenChain(due, problem)

    def verdict(self, broken: BrokenChain | None = None) -> VerifyResponse:
        return VerifyResponse(
            intact=broken is None,
            records_checked=self.last.sequence - self.anchor.pruned_sequence,
            anchored_sequence=self.anchor.sequence,
            broken_sequence=broken.sequence if broken else 0,
            problem=broken.problem if broken else "",
            key_id=self.anchor.key_id,
        )


def export_header(anchor: Anchor, key: PublicKey) -> str:
    header = {"format": EXPORT_FORMAT, "version": EXPORT_VERSION}
    return jsontext.dumps(header | {"anchor": _to_dict(anchor), "key": _to_dict(key)})


def export_line(record: Record) -> str:
    return jsontext.dumps(_to_dict(record))


def export_lines(part: ExportResponse) -> list[str]:
    header = [export_header(part.anchor, part.key)] if part.HasField("anchor") else []
    return [*header, *map(export_line, part.records)]


def verify_export(lines: Iterable[str], trusted_key_id: str | None) -> VerifyResponse:
    """Without `trusted_key_id`, the key that the export names is taken on trust."""
    numbered = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
    anchor, key = _read_header(next(numbered, (1, ""))[1])
    check = ChainCheck(anchor)
    try:
        check_signature(anchor, key)
        if trusted_key_id not in (None, anchor.key_id):
            problem = f"the export was signed by key {anchor.key_id}, not by {trusted_key_id}"
            raise BrokenChain(0, problem)
        for number, line in numbered:
            due = check.last.sequence + 1
            if (record := _read_record(line)) is None:
                raise BrokenChain(due, f"record {due} cannot be read from line {number}")
            if due > anchor.sequence:
                raise BrokenChain(due, f"record {due} is not covered by the anchor")
            check.add(record)
            check.match_anchor()
        check.require_end(anchor.sequence)
    except BrokenChain as broken:
        return check.verdict(broken)
    return check.verdict()


def _to_dict(message: Message) -> dict[str, Any]:
    return json_format.MessageToDict(message, preserving_proto_field_name=True)


def _read_header(line: str) -> tuple[Anchor, PublicKey]:
    try:
        header = jsontext.loads(line)
        name, version = header["format"], header["version"]
        if (name, version) == (EXPORT_FORMAT, EXPORT_VERSION):
            anchor = json_format.ParseDict(header["anchor"], Anchor())
            return anchor, json_format.ParseDict(header["key"], PublicKey())
        problem = f"it is {name!r} version {version!r}; this release reads version {EXPORT_VERSION}"
    except ReachError, TypeError, KeyError, json_format.ParseError:
        problem = "its first line is not the header that `reach audit export` writes"
    raise ReachError("INVALID_ARGUMENT", f"cannot read the export: {problem}")


def _read_record(line: str) -> Record | None:
    try:
        names = set(jsontext.loads(line))
        record = json_format.Parse(line, Record())
    except ReachError, TypeError, json_format.ParseError:
        return None
    # Protobuf also takes camelCase, so a line could show readers one value and the check another.
    return record if names <= set(Record.DESCRIPTOR.fields_by_name) else None
