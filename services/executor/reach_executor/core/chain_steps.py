"""What chains and rollbacks share: the calls that they want, and the tasks that these become."""

import hashlib
from collections.abc import Callable, Iterable
from enum import Enum, auto

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from agentreach.v1 import common_pb2
from agentreach.wire import jsontext, limits
from reach_executor.core import inputs
from reach_executor.core.admission import canonical, origin_below, span_of
from reach_executor.core.chain_state import Effect, Part
from reach_executor.core.task import SUCCEEDED, Failure, Request, Task, Wait
from reach_model.chain import Call
from reach_model.documents import DEFAULT_APPROVAL_TIMEOUT_MS

CONFIRM_SKILL = "reach.confirm_stopped"  # what lists and audit records show


class Kind(Enum):
    STEP = auto()
    REPAIR = auto()  # made only if its skill is online and open to the caller
    COMPENSATION = auto()
    CONFIRMATION = auto()  # ended by a person, or by an agent's report that it stopped


class Wanted(Struct, frozen=True):
    """A child task to start. Its key is the same whenever the run is worked out again."""

    kind: Kind
    key: str
    label: str
    call: Call
    # The text, or a function of the declaration of the skill `about`, which may raise ReachError.
    payload: str | Callable[[common_pb2.Skill], str]
    reason: str = ""
    about: str = ""
    context_json: str = ""  # "": the parent's
    secret_fields: tuple[str, ...] = ()
    carried: tuple[Effect, ...] = ()


class Run:
    """Holds nothing that cannot be worked out again from the task and its children."""

    def __init__(self, task: Task) -> None:
        self.open: set[str] = set()
        self.ended: dict[str, Task] = {}
        self.secret_fields = set(task.secret_fields)
        # The outcome. After a failure, writes that are running are still waited for.
        self.output_json = ""
        self.failure: Failure | None = None
        self.fraction = 0.0
        self.held_bytes = 0  # of payloads and outputs, which stay until it ends

    def note(self, child: Task) -> None:
        assert child.part is not None
        if child.ended_at_us:
            self.open.discard(child.part.step)
            self.ended[child.part.step] = child
            self.secret_fields.update(child.secret_fields)
        else:
            self.open.add(child.part.step)

    def advance(self) -> list[Wanted]:
        """What to start now. Each call is returned once."""
        raise NotImplementedError

    def not_made(self, wanted: Wanted, failure: Failure) -> None:
        """Takes the place of `note` for a call that did not become a task."""
        raise NotImplementedError

    def effects(self) -> tuple[Effect, ...]:
        """What stands now, with all children ended."""
        raise NotImplementedError

    def partial_json(self) -> str:
        raise NotImplementedError


def key_prefix(parent_id: str) -> bytes:
    """The leading newline keeps callers from choosing such a key, and the key from lapsing."""
    return f"\n{parent_id}/step/".encode()


def child_task(parent: Task, wanted: Wanted, payload_json: str, task_id: str, now_us: int) -> Task:
    """Raises TOO_DEEP."""
    above, attempt, call = parent.request, parent.attempt, wanted.call
    assert attempt is not None
    undoing, now_ms = wanted.kind is Kind.COMPENSATION, now_us // 1000
    left_ms = parent.deadline_ms - (parent.paused_at_ms or now_ms)
    own_ms = call.timeout_ms or (limits.DEFAULT_TIMEOUT_MS if undoing else left_ms)
    request = Request(
        requested=call.skill,
        caller=above.caller,
        context_json=wanted.context_json or above.context_json,
        version=call.version,
        reason=(wanted.reason or above.reason)[: limits.MAX_TEXT_CHARS],
        read_only=above.read_only or attempt.read_only,
        key=key_prefix(parent.id) + wanted.key.encode(),
        trace_id=above.trace_id,
        parent_span_id=span_of(parent.id, attempt.number),
        created_at_us=now_us,
        origin=origin_below(parent),
        patient=undoing,
        sampled=above.sampled,
    )
    task = Task(task_id, request, payload_json, now_ms + min(own_ms, left_ms), call.skill)
    task.part, task.carried = Part(wanted.key, wanted.label), wanted.carried
    return task


def effect_of(task: Task, undo: Call | None = None, asked_json: str = "") -> Effect | None:
    """None for a task that surely did nothing."""
    if task.attempt is None or not (task.phase == SUCCEEDED or task.outcome_unknown):
        return None
    part = task.part
    assert part is not None
    if undo is None and part.compensate:
        undo = Call(skill=part.compensate)
    steps = task.ending.effects if part.flow_json and task.ending else ()
    return Effect(
        key=part.step.partition("~")[0],
        label=part.label or task.skill,
        task_id=task.id,
        skill=task.skill,
        asked=asked_json and digest(asked_json),
        payload_json=task.payload_json,
        output_json=task.output_json,
        ended_at_us=task.ended_at_us,
        writes=not task.attempt.read_only,
        undo_json=undo.model_dump_json(exclude_unset=True) if undo else "",
        # A chain's own attempts write nothing.
        unsettled=() if part.flow_json else tuple(number for number, _ in task.unsettled),
        secret_fields=task.secret_fields,
        unsettled_steps=tuple(
            replace(each, payload_json="", output_json="", unsettled_steps=())
            for step in steps
            for each in step.still_writing
        ),
    )


def digest(json_text: str) -> str:
    return hashlib.sha256(canonical(json_text)).hexdigest()[:32]


def payload_text(fields: object) -> str:
    """Raises ReachError."""
    text = jsontext.dumps(fields, "mapped value")
    limits.check_size("mapped value", text, limits.MAX_PAYLOAD_BYTES)
    jsontext.check(text, "mapped value")
    return text


def confirmation(effect: Effect, then: str) -> Wanted:
    """The child succeeds once the write has stopped, with its late `output` if there is one."""
    payload = {"task_id": effect.task_id, "skill": effect.skill, "attempts": effect.unsettled}
    reason = (
        f"{effect.skill!r} (task {effect.task_id}) may still be writing; "
        f"approve once it has stopped, and it will be {then}"
    )
    call, text = Call(skill=CONFIRM_SKILL), jsontext.dumps(payload)
    return Wanted(Kind.CONFIRMATION, f"{effect.task_id}~stop", effect.label, call, text, reason)


def asking_a_person(child: Task, now_ms: int) -> inputs.NeedsPerson:
    wait = Wait(
        task_id=child.id,
        skill=child.skill,
        caller=child.request.caller.subject,
        origin=child.origin_caller.subject,
        policy="",
        payload_sha256=hashlib.sha256(child.payload_json.encode()).hexdigest(),
        expires_at_ms=now_ms + DEFAULT_APPROVAL_TIMEOUT_MS,
        reason=child.request.reason,
        is_all=True,
    )
    return inputs.NeedsPerson(wait, child.payload_json)


def doubted_task(payload_json: str) -> str:
    """The task that a confirmation is about."""
    return str(jsontext.loads(payload_json)["task_id"])


def settlement(payload_json: str, stops: dict[int, str]) -> inputs.Settled | None:
    """For a confirmation, given the late output, or "", of each attempt that has stopped."""
    if not stops.keys() >= set(jsontext.loads(payload_json)["attempts"]):
        return None
    return inputs.Settled(f'{{"output":{late}}}' if (late := max(stops.values())) else "{}")


def late_output(confirmed: Task) -> str:
    said = msgspec.json.decode(confirmed.output_json, type=dict[str, msgspec.Raw])
    return bytes(said.get("output", b"")).decode()


def json_object(members: Iterable[tuple[str, str]]) -> str:
    """From names and JSON texts. Members that would make it too large are left out."""
    kept, room = [], limits.MAX_PAYLOAD_BYTES
    for name, text in members:
        if (size := len(text.encode())) < room:
            kept.append(f"{jsontext.dumps(name)}:{text}")
            room -= size
    return "{" + ",".join(kept) + "}"
