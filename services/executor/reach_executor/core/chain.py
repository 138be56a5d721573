"""Says what a chain starts next, from its definition, its input and its children."""

import heapq
from collections import Counter, deque
from functools import lru_cache, partial
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from agentreach.v1 import common_pb2
from agentreach.wire import jsontext
from agentreach.wire.errors import FROM_NESTED_CALL, ReachError
from agentreach.wire.limits import KIB, MAX_TEXT_CHARS, MIB
from reach_executor.core import chain_steps
from reach_executor.core.chain_state import Effect
from reach_executor.core.chain_steps import Kind, Run, Wanted, digest, payload_text
from reach_executor.core.task import SUCCEEDED, Failure, Task
from reach_model.chain import Call, Step, read_flow
from reach_model.chain_expressions import Absent, compile_expression, secret_inputs
from reach_model.conditions import ConditionError

REPAIR = Call(skill="planner.repair", timeout_ms=120_000)
# Payloads, outputs and what CEL reads, all together. It bounds one task's memory and time.
MAX_MAPPED_BYTES = 64 * MIB
_FORMULA_BYTES = KIB  # the least that an evaluation counts as

_Scope = dict[str, Any]


class _Active(Struct):
    """A step whose calls are known."""

    step: Step
    outputs: list[str]
    queued: deque[tuple[int, Wanted]]
    missing: int


class _Made(Struct):
    active: _Active
    position: int
    wanted: Wanted  # the step's own call, also while it is being repaired


class ChainRun(Run):
    def __init__(self, task: Task) -> None:
        super().__init__(task)
        assert task.part is not None
        self._flow = read_flow(task.part.flow_json)
        self._waiting = list(_with_needs(task.part.flow_json))
        try:
            given = jsontext.loads(task.payload_json, "chain's input")
            if task.part.defaults_json:
                given |= jsontext.loads(task.part.defaults_json)
        except ReachError as error:  # Well-formed JSON can still hold a number such as 1e999.
            given, self.failure = None, Failure.of(error)
        # Its caller chose or confirmed exactly these writes, so no model may alter them.
        self._may_repair = task.request.read_only or not task.part.inline
        self._values: _Scope = {}
        self._scope: _Scope = {"input": given, "steps": self._values}
        self._texts: dict[str, str] = {}
        self._room = MAX_MAPPED_BYTES
        self._made: dict[str, _Made] = {}
        # Children are taken in the order that they ended, so a replay meets the same failure first.
        self._arrived: list[tuple[int, str]] = []
        self._wanted: list[Wanted] = []
        self._carried = {effect.key: effect for effect in task.carried}
        self._in_doubt: dict[str, Effect] = {}
        for effect in task.carried:
            if effect.in_doubt:
                wanted = chain_steps.confirmation(effect, "run again")
                self._in_doubt[wanted.key] = effect
                self._wanted.append(wanted)

    def note(self, child: Task) -> None:
        super().note(child)
        assert child.part is not None
        if child.ended_at_us and (
            child.part.step in self._made or child.part.step in self._in_doubt
        ):
            heapq.heappush(self._arrived, (child.ended_at_us, child.part.step))

    def advance(self) -> list[Wanted]:
        while True:
            try:
                self._open_steps()
                if not self._arrived:
                    break
                key = heapq.heappop(self._arrived)[1]
                self._settle(key, self.ended[key])
            except ReachError as error:
                self.failure = self.failure or Failure.of(error)
        wanted, self._wanted = self._wanted, []
        if self.failure:
            return []
        return [each for each in wanted if each.key not in self.ended and each.key not in self.open]

    def not_made(self, wanted: Wanted, failure: Failure) -> None:
        if wanted.kind is Kind.REPAIR:
            self._fail(self.ended[self._made[wanted.key].wanted.key])
        else:
            self.failure = self.failure or failure

    def partial_json(self) -> str:
        return chain_steps.json_object(self._texts.items())

    def effects(self) -> tuple[Effect, ...]:
        effects, steps = dict(self._carried), {step.name: step for step in self._flow.steps}
        for key, child in self.ended.items():
            base, _, suffix = key.partition("~")
            if suffix not in ("", "retry"):
                continue
            assert child.part is not None
            undo = steps[base.partition("[")[0]].compensate
            undone_as_one = child.phase == SUCCEEDED and (undo or child.part.compensate)
            if child.part.flow_json:
                for inner in [inner for inner in effects if inner.startswith(f"{base}/")]:
                    del effects[inner]
            if child.part.flow_json and not undone_as_one:
                for each in child.ending.effects if child.ending else ():
                    label = f"{child.part.label}/{each.label}"
                    effects[f"{base}/{each.key}"] = replace(
                        each, key=f"{base}/{each.key}", label=label
                    )
            elif effect := chain_steps.effect_of(child, undo, self.ended[base].payload_json):
                effects[base] = effect
        return tuple(effects.values())

    def _open_steps(self) -> None:
        while not (self.failure or self._in_doubt or self.output_json):
            done = self._texts.keys()
            ready = next((at for at, each in enumerate(self._waiting) if done >= each[1]), None)
            if ready is None:
                if len(done) == len(self._flow.steps):
                    self.output_json = self._result()
                return
            self._open(self._waiting.pop(ready)[0])

    def _open(self, step: Step) -> None:
        scope, place = self._scope, f"step {step.name!r}"
        if step.when:
            holds = self._value(step.when, scope, place)
            if not isinstance(holds, bool):
                raise _unmapped(place, step.when, "its value is not true or false")
            if not holds:
                return self._finish(step, "null")
        calls = self._fan_out(step) if step.for_each else [self._call(step, scope, step.name)]
        if not calls:
            return self._finish(step, "[]")
        active = _Active(step, [""] * len(calls), deque(enumerate(calls)), len(calls))
        for _ in range(min(step.max_parallel, len(calls))):
            self._start_next(active)
        return None

    def _fan_out(self, step: Step) -> list[Wanted]:
        place = f"step {step.name!r}"
        items = self._value(step.for_each, self._scope, place)
        if not isinstance(items, list):
            raise _unmapped(place, step.for_each, "its value is not a list")
        if len(items) > step.max_items:
            cause = f"it has {len(items):,} items, and max_items is {step.max_items:,}"
            raise _unmapped(place, step.for_each, cause)
        if compile_expression(step.for_each).path is None:
            items = jsontext.loads(payload_text(items))  # CEL has values that JSON has not.
        calls, seen = [], Counter[str]()
        for index, item in enumerate(items):
            scope = self._scope | {"item": item, "index": index}
            call = self._call(step, scope, f"{step.name}[{index}]")
            # Known by its payload, not its place: CEL may order a map's keys differently each time.
            seen[content := digest(str(call.payload))] += 1
            calls.append(replace(call, key=f"{step.name}[{content}.{seen[content]}]"))
        return calls

    def _call(self, step: Step, scope: _Scope, label: str) -> Wanted:
        payload = self._mapped(step.inputs, scope, f"step {label!r}", step.optional, step.values)
        secrets = secret_inputs(step.inputs, self.secret_fields) if self.secret_fields else ()
        return Wanted(Kind.STEP, step.name, label, step, payload, step.reason, "", "", secrets)

    def _start_next(self, active: _Active) -> None:
        while active.queued and not self.failure:
            position, wanted = active.queued.popleft()
            if self._carried:
                earlier = self._carried.get(wanted.key)
                if earlier and earlier.output_json and earlier.asked == digest(str(wanted.payload)):
                    self._store(active, position, earlier.output_json)
                    continue
                wanted = replace(wanted, carried=self._carried_below(wanted))
            self._make(_Made(active, position, wanted), wanted)
            return

    def _carried_below(self, wanted: Wanted) -> tuple[Effect, ...]:
        prefix = f"{wanted.key}/"
        return tuple(
            replace(effect, key=key.removeprefix(prefix), label=effect.label.partition("/")[2])
            for key, effect in self._carried.items()
            if key.startswith(prefix)
        )

    def _make(self, made: _Made, wanted: Wanted) -> None:
        self._made[wanted.key] = made
        self._wanted.append(wanted)
        if known := self.ended.get(wanted.key):
            heapq.heappush(self._arrived, (known.ended_at_us, wanted.key))

    def _settle(self, key: str, child: Task) -> None:
        if effect := self._in_doubt.pop(key, None):
            if child.phase != SUCCEEDED:
                return self._fail(child)
            late = chain_steps.late_output(child)
            self._carried[effect.key] = replace(effect, output_json=late, unsettled=())
            return None
        made = self._made.pop(key)
        if key.endswith("~repair"):
            self._retry(made, child)
        elif child.phase == SUCCEEDED:
            self._store(made.active, made.position, child.output_json)
            self._start_next(made.active)
        elif (
            self._may_repair
            and key == made.wanted.key
            and not self.failure
            and _is_repairable(child)
        ):
            label, payload = f"{made.wanted.label} (repair)", partial(_repair_payload, child)
            reason = f"repairs the arguments of task {child.id}"
            wanted = Wanted(Kind.REPAIR, f"{key}~repair", label, REPAIR, payload, reason)
            self._make(made, replace(wanted, about=child.request.requested))
        else:
            self._fail(child)
        return None

    def _retry(self, made: _Made, repair: Task) -> None:
        wanted, answer = made.wanted, jsontext.loads(repair.output_json or "null")
        if isinstance(answer, dict) and isinstance(answer.get("payload"), dict):
            payload = payload_text(answer["payload"])
            self._make(made, replace(wanted, key=f"{wanted.key}~retry", payload=payload))
        else:
            self._fail(self.ended[wanted.key])

    def _store(self, active: _Active, position: int, output_json: str) -> None:
        self._hold(output_json)
        active.outputs[position] = output_json
        active.missing -= 1
        if not active.missing:
            text = f"[{','.join(active.outputs)}]" if active.step.for_each else output_json
            self._finish(active.step, text)

    def _finish(self, step: Step, output_json: str) -> None:
        self._texts[step.name], self._values[step.name] = output_json, jsontext.loads(output_json)
        self.fraction = len(self._texts) / len(self._flow.steps)

    def _fail(self, child: Task) -> None:
        cause, part = child.failure, child.part
        assert cause is not None
        assert part is not None
        message = f"step {part.label!r} failed: {cause.message}"[:MAX_TEXT_CHARS]
        details = (cause.details or {}) | {"step": part.label, "task_id": child.id}
        self.failure = self.failure or Failure(cause.reason, message, details)

    def _result(self) -> str:
        if (result := self._flow.result) is None:
            return self._texts[self._flow.steps[-1].name]
        self.secret_fields.update(secret_inputs(result, self.secret_fields))
        return self._mapped(result, self._scope, "result", self._flow.optional, {})

    def _mapped(
        self,
        inputs: dict[str, str],
        scope: _Scope,
        place: str,
        optional: tuple[str, ...],
        constants: dict[str, Any],
    ) -> str:
        fields = dict(constants)
        for field, text in inputs.items():
            value = self._value(text, scope, place, may_be_absent=field in optional)
            if value is not Absent:
                fields[field] = value
        try:
            payload = payload_text(fields)
        except ReachError as error:
            raise ReachError("MAPPING_FAILED", f"{place}: {error.message}") from None
        self._hold(payload)
        return payload

    def _value(self, text: str, scope: _Scope, place: str, *, may_be_absent: bool = False) -> Any:
        expression = compile_expression(text)
        if expression.path is None:
            scope = expression.reads(scope)
            self._spend(_FORMULA_BYTES + len(msgspec.json.encode(scope)) * expression.weight)
        try:
            return expression.value(scope)
        except ConditionError as error:
            if may_be_absent and isinstance(error, Absent):
                return Absent
            raise _unmapped(place, text, str(error)) from None

    def _hold(self, text: str) -> None:
        self.held_bytes += len(text)
        self._spend(len(text))

    def _spend(self, size: int) -> None:
        self._room -= size
        if self._room < 0:
            raise ReachError("TOO_LARGE", f"a chain may map {MAX_MAPPED_BYTES:,} bytes in all")


@lru_cache(maxsize=1024)
def _with_needs(flow_json: str) -> tuple[tuple[Step, frozenset[str]], ...]:
    return tuple((step, step.needs) for step in read_flow(flow_json).steps)


def _unmapped(place: str, text: str, cause: str) -> ReachError:
    return ReachError("MAPPING_FAILED", f"{place}: `{text[:200]}`: {cause[:200]}")


def _is_repairable(child: Task) -> bool:
    """Only what surely did nothing runs again, and no secret goes to a model."""
    failure, attempt = child.failure, child.attempt
    assert failure is not None
    assert child.part is not None
    # Halfway through a write, either reason can come from something that its handler called.
    is_own_word = failure.reason == "INVALID_INPUT" and FROM_NESTED_CALL not in (
        failure.details or ()
    )
    if attempt and not (attempt.repeatable or is_own_word):
        return False
    return failure.reason in ("INVALID_INPUT", "INVALID_ARGUMENT") and not (
        child.outcome_unknown or child.part.flow_json or child.secret_fields
    )


def _repair_payload(child: Task, declared: common_pb2.Skill) -> str:
    assert child.failure is not None
    return payload_text(
        {
            "skill": child.skill,
            "description": declared.description,
            "input_schema": jsontext.loads(declared.input_schema_json or "{}"),
            "payload": jsontext.loads(child.payload_json),
            "error": child.failure.message,
        }
    )
