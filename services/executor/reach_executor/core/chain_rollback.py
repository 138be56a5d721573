"""The task that undoes another: one compensation at a time, the last step to end first."""

from functools import partial
from typing import Any

from msgspec.structs import replace

from agentreach.v1 import common_pb2
from agentreach.wire import jsontext
from agentreach.wire.errors import ReachError
from agentreach.wire.limits import MAX_TEXT_CHARS, MAX_TIMEOUT_MS
from agentreach.wire.names import CHAIN_AGENT
from reach_executor.core import chain_steps, inputs
from reach_executor.core.admission import span_of
from reach_executor.core.chain_state import ROLLBACK_FLOW, Effect, Part
from reach_executor.core.chain_steps import Kind, Run, Wanted
from reach_executor.core.task import SUCCEEDED, Failure, Origin, Request, Task
from reach_model.chain import CHAIN_ENDPOINT, Call
from reach_model.chain_expressions import compile_expression, secret_inputs
from reach_model.chain_shapes import Shape
from reach_model.conditions import ConditionError
from reach_model.decision import Grant
from reach_model.plan import Provider, Terms

SKILL = "reach.rollback"  # what lists and audit records show


def rollback_task(ended: Task, effects: tuple[Effect, ...], task_id: str, now_us: int) -> Task:
    """The root of its own tree, so that it outlives whatever was above `ended`."""
    request = Request(
        requested=SKILL,
        caller=ended.request.caller,
        context_json=ended.request.context_json,
        version="",
        reason=f"undoes task {ended.id}",
        read_only=ended.request.read_only,
        key=None,
        trace_id=ended.request.trace_id,
        parent_span_id=span_of(ended.id, 0),
        created_at_us=now_us,
        origin=Origin(ended.id, task_id, 1, ended.origin_caller),
        sampled=ended.request.sampled,
    )
    payload = jsontext.dumps({"task_id": ended.id, "skill": ended.skill})
    task = Task(task_id, request, payload, now_us // 1000 + MAX_TIMEOUT_MS, SKILL)
    task.part, task.carried = Part(flow_json=ROLLBACK_FLOW), effects
    return task


def start(rollback: Task) -> inputs.Start:
    """No rule is asked: it does nothing but make calls, and each of those is authorized."""
    provider = Provider(CHAIN_AGENT, SKILL, CHAIN_ENDPOINT, 0, 0)
    terms = Terms(chain_json=ROLLBACK_FLOW)
    grant = Grant((provider,), terms, rollback.payload_json, "", "", "", 0, 0, "", 0, 0)
    return inputs.Start(grant, provider, "")


class RollbackRun(Run):
    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self._context = jsontext.loads(task.request.context_json or "{}")
        self._carried = sorted(task.carried, key=lambda effect: -effect.ended_at_us)
        self._undoable = [effect for effect in self._carried if effect.undo_json]
        self._position = 0
        self._asked: set[str] = set()
        self._not_made: dict[str, Failure] = {}

    def advance(self) -> list[Wanted]:
        while self._position < len(self._undoable):
            effect = self._undoable[self._position]
            if self._verdict(effect) is None:
                wanted = self._next_call(effect)
                is_new = wanted.key not in self.open and wanted.key not in self._asked
                self._asked.add(wanted.key)
                return [wanted] if is_new else []
            self._position += 1
            self.fraction = self._position / len(self._undoable)
        report = self._report()
        if failed := report["failed"]:
            causes = "; ".join(f"{each['step']} ({each['error']})" for each in failed)
            self.failure = Failure("ROLLBACK_FAILED", f"not undone: {causes}"[:MAX_TEXT_CHARS])
        else:
            self.output_json = jsontext.dumps(report)
        return []

    def not_made(self, wanted: Wanted, failure: Failure) -> None:
        self._not_made[wanted.key] = failure

    def partial_json(self) -> str:
        return jsontext.dumps(self._report())

    def effects(self) -> tuple[Effect, ...]:
        left = []
        for effect in self._carried:
            undo = self.ended.get(f"{effect.task_id}~undo")
            if undo is None or (undo.phase != SUCCEEDED and not undo.outcome_unknown):
                left.append(effect)
            elif (doubt := chain_steps.effect_of(undo)) and (
                undo.phase != SUCCEEDED or doubt.unsettled
            ):
                # The undoing may yet land: a resume runs the step again once it has stopped.
                left.append(replace(doubt, key=effect.key, undo_json="", output_json=""))
        return tuple(left)

    def _verdict(self, effect: Effect) -> Failure | bool | None:
        """True if it was undone, why not if that failed, and None while it is open."""
        stops = (f"{each.task_id}~stop" for each in effect.still_writing)
        for key in (*stops, f"{effect.task_id}~undo"):
            child = self.ended.get(key)
            if failure := (child.failure if child else self._not_made.get(key)):
                return failure
        return True if child else None

    def _next_call(self, effect: Effect) -> Wanted:
        for write in effect.still_writing:
            confirmation = chain_steps.confirmation(write, "compensated")
            if (confirmed := self.ended.get(confirmation.key)) is None:
                return confirmation
            if effect.in_doubt:
                effect = replace(effect, output_json=chain_steps.late_output(confirmed))
        call = Call.model_validate_json(effect.undo_json)
        return Wanted(
            Kind.COMPENSATION,
            key=f"{effect.task_id}~undo",
            label=f"undo {effect.label}",
            call=call,
            payload=partial(_compensation_payload, effect, call),
            reason=f"undoes task {effect.task_id}",
            about=call.skill,
            context_json=jsontext.dumps(self._context | {"compensates": effect.task_id}),
            secret_fields=secret_inputs(call.inputs, effect.secret_fields),
        )

    def _report(self) -> dict[str, list[dict[str, str]]]:
        report: dict[str, list[dict[str, str]]] = {"undone": [], "failed": [], "kept": []}
        for effect in self._carried:
            entry = {"step": effect.label, "skill": effect.skill, "task_id": effect.task_id}
            if not effect.undo_json:
                report["kept"] += [entry] if effect.writes else []
            elif isinstance(verdict := self._verdict(effect), Failure):
                report["failed"].append(entry | {"error": f"{verdict.reason}: {verdict.message}"})
            elif verdict:
                report["undone"].append(entry)
            else:
                report["failed"].append(entry | {"error": "CANCELLED: its turn did not come"})
        return report


def _compensation_payload(effect: Effect, call: Call, declared: common_pb2.Skill) -> str:
    scope = {"payload": jsontext.loads(effect.payload_json)}
    if effect.output_json:
        scope["output"] = jsontext.loads(effect.output_json)
    fields: dict[str, Any] = {}
    for source in scope.values():
        fields |= source if isinstance(source, dict) else {}
    wanted = Shape.of(declared.input_schema_json)
    if wanted.is_closed or call.inputs or call.values:
        names = wanted.fields
        fields = {name: value for name, value in fields.items() if name in names}
    for field, text in call.inputs.items():
        expression = compile_expression(text)
        try:
            fields[field] = expression.value(expression.reads(scope))
        except ConditionError as error:
            raise ReachError("MAPPING_FAILED", f"`{text[:200]}`: {str(error)[:200]}") from None
    return chain_steps.payload_text(fields | call.values)
