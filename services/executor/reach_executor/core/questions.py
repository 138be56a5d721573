"""A handler's question to its callers. It is a child task, whose output is the answer."""

from hashlib import blake2b

from agentreach.v1 import executor_pb2
from agentreach.wire import jsontext
from agentreach.wire.errors import ReachError
from agentreach.wire.limits import MAX_KEY_CHARS, MAX_PAYLOAD_BYTES, MAX_QUESTION_BYTES, check_size
from reach_executor.core import inputs
from reach_executor.core.task import Question, Task, Wait
from reach_model.schemas import compile_schema

SKILL = "reach.question"  # what lists and audit records show
DEFAULT_PATIENCE_MS = 24 * 3600 * 1000


def as_call(request: executor_pb2.SubmitRequest) -> executor_pb2.SubmitRequest:
    """Fills in a skill and a payload, so that a repeat is recognised as any nested call's is."""
    text, schema = request.question.text, request.question.schema_json
    if not (request.parent_token and text) or request.skill or request.session_id:
        message = "a question needs its text and a parent_token, and no skill or session_id"
        raise ReachError("INVALID_ARGUMENT", message)
    check_size("question", text, MAX_QUESTION_BYTES)
    check_size("question's schema", schema, MAX_QUESTION_BYTES)
    try:
        compile_schema(schema or "true")
    except ValueError as error:
        raise ReachError("INVALID_ARGUMENT", f"the question's schema is wrong: {error}") from None
    call = executor_pb2.SubmitRequest()
    call.CopyFrom(request)
    call.skill = SKILL
    call.payload_json = jsontext.dumps({"text": text, "schema": jsontext.loads(schema or "true")})
    return call


def secret_fields(question: executor_pb2.Question) -> tuple[str, ...]:
    return tuple(compile_schema(question.schema_json or "true").secret_fields)


def asking(task: Task, request: executor_pb2.SubmitRequest, now_ms: int) -> inputs.NeedsPerson:
    wait = Wait(
        task_id=task.id,
        skill=task.skill,
        caller=task.request.caller.subject,
        origin=task.origin_caller.subject,
        policy="",
        payload_sha256="",
        expires_at_ms=now_ms + (request.timeout_ms or DEFAULT_PATIENCE_MS),
        reason="",
        question=Question(request.question.text, request.question.schema_json),
    )
    return inputs.NeedsPerson(wait, task.payload_json)


def find_open(task: Task, question_id: str) -> Wait:
    waits = [wait for wait in task.waits if wait.question and question_id in ("", wait.task_id)]
    if not waits:
        which = "that question" if question_id else "a question"
        raise ReachError("NOT_WAITING", f"task {task.id} is not waiting for an answer to {which}")
    if len(waits) > 1:
        ids = ", ".join(wait.task_id for wait in waits[:10])
        raise ReachError("INVALID_ARGUMENT", f"several questions are open; name one of {ids}")
    return waits[0]


def answer_key(subject: str, key: str) -> bytes:
    """Empty without a key. One caller's keys mean nothing for another."""
    if len(key) > MAX_KEY_CHARS:
        raise ReachError("TOO_LARGE", f"idempotency_key is over {MAX_KEY_CHARS} characters")
    return blake2b(f"{subject}\0{key}".encode(), digest_size=16).digest() if key else b""


def check_answer(wait: Wait, answer_json: str) -> None:
    assert wait.question is not None
    check_size("answer", answer_json, MAX_PAYLOAD_BYTES)
    jsontext.check(answer_json, "answer")
    schema = compile_schema(wait.question.schema_json or "true")
    if problem := schema.problem(jsontext.loads(answer_json, "answer")):
        raise ReachError("INVALID_INPUT", f"the answer does not fit the question: {problem}")
