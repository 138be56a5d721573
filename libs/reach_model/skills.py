"""What makes a name, a skill declaration or a registration acceptable."""

from agentreach.v1 import common_pb2
from agentreach.wire.errors import ReachError
from agentreach.wire.limits import MAX_MANIFEST_BYTES, MAX_TIMEOUT_MS
from agentreach.wire.operations import local_name, tool_of
from reach_model.outputs import MIN_OUTPUT_LEN
from reach_model.schemas import compile_schema
from reach_model.versions import UNVERSIONED, parse_version

MAX_NAME_CHARS = 256


def name_problem(name: str, *, pattern: bool = False) -> str | None:
    if not name:
        return "is empty"
    if len(name) > MAX_NAME_CHARS:
        return f"is longer than {MAX_NAME_CHARS} characters"
    if not name.isprintable():
        return f"{name!r} holds a control or invisible character"
    if name != name.strip():
        return f"{name!r} begins or ends with a space"
    if "*" in name and not pattern:
        return f"{name!r} holds `*`, which is only for patterns"
    return None


def check_name(what: str, name: str, *, pattern: bool = False) -> None:
    if problem := name_problem(name, pattern=pattern):
        raise ReachError("INVALID_ARGUMENT", f"the {what} {problem}")


def check_agent(agent: common_pb2.Agent) -> None:
    check_name("agent id", agent.agent_id)
    if agent.instance_id:
        check_name("instance id", agent.instance_id)
    _check_version(f"agent {agent.agent_id!r}", agent.version)
    described = common_pb2.Agent(
        agent_name=agent.agent_name, endpoint=agent.endpoint, metadata=agent.metadata
    )
    _check_bytes("the agent's name, endpoint and metadata", described.ByteSize())
    if any("\0" in key + value for key, value in agent.metadata.items()):
        raise ReachError("INVALID_ARGUMENT", "the agent's metadata holds a NUL character")
    seen: set[str] = set()
    for skill in agent.skills:
        _check_skill(skill)
        if skill.local_to and (
            skill.local_to != agent.agent_id
            or not tool_of(skill.name)
            or skill.name != local_name(agent.agent_id, tool_of(skill.name))
        ):
            wanted = local_name(agent.agent_id, "TOOL")
            message = f"skill {skill.name!r}: a local tool is its own agent's, and named {wanted}"
            raise ReachError("INVALID_ARGUMENT", message)
        # A dispatch names only the skill, so one process cannot tell two versions apart.
        if skill.name in seen:
            raise ReachError("INVALID_ARGUMENT", f"skill {skill.name!r} is declared twice")
        seen.add(skill.name)


def version_of(agent: common_pb2.Agent, skill: common_pb2.Skill) -> str:
    return str(parse_version(skill.version or agent.version or UNVERSIONED))


def scope_of(skill: common_pb2.Skill) -> str:
    return "read_only" if skill.scope == common_pb2.SCOPE_READ_ONLY else "write"


def whole_skill(name: str) -> str:
    """`notes` for `notes/erase`. The agent id in a local tool's name may hold a `/` of its own."""
    tool = tool_of(name)
    return name.removesuffix(tool) + tool.partition("/")[0]


def conflict(a: common_pb2.Skill, b: common_pb2.Skill) -> str | None:
    """Why two providers of one name and version cannot stand in for each other."""
    if scope_of(a) != scope_of(b):
        return f"one declares the scope {scope_of(a)} and the other {scope_of(b)}"
    for side, ours, theirs in (
        ("input", a.input_schema_json, b.input_schema_json),
        ("output", a.output_schema_json, b.output_schema_json),
    ):
        comparable = ours and theirs and ours != theirs
        if comparable and compile_schema(ours).contract() != compile_schema(theirs).contract():
            return f"their {side} schemas differ"
    return None


def _check_skill(skill: common_pb2.Skill) -> None:
    check_name("skill name", skill.name)
    what = f"skill {skill.name!r}"
    _check_bytes(f"the manifest of {what}", skill.ByteSize())
    _check_version(what, skill.version)
    for caller in skill.allowed_callers.callers:
        check_name(f"allowed caller of {what}", caller, pattern=True)
    for tag in skill.tags:
        check_name(f"tag of {what}", tag, pattern=True)
    if skill.chain_json:
        raise ReachError("INVALID_ARGUMENT", f"{what}: chain_json is set by the mesh alone")
    if skill.compensate:
        check_name(f"compensation of {what}", skill.compensate)
    for name in skill.depends_on:
        check_name(f"dependency of {what}", name)
    if 0 < skill.max_output_len < MIN_OUTPUT_LEN:
        raise ReachError("INVALID_ARGUMENT", f"{what}: max_output_len is at least {MIN_OUTPUT_LEN}")
    if not 0 <= skill.rate_limit < float("inf"):
        raise ReachError("INVALID_ARGUMENT", f"{what}: rate_limit must be 0 or more")
    if max(skill.timeout_ms, skill.read_timeout_ms) > MAX_TIMEOUT_MS:
        raise ReachError("INVALID_ARGUMENT", f"{what}: a timeout is at most {MAX_TIMEOUT_MS} ms")
    for side, text in (("input", skill.input_schema_json), ("output", skill.output_schema_json)):
        try:
            if text:
                compile_schema(text)
        except ValueError as error:
            raise ReachError("INVALID_ARGUMENT", f"{what}: {side} schema: {error}") from None


def _check_version(what: str, version: str) -> None:
    try:
        parse_version(version or UNVERSIONED)
    except ValueError as error:
        raise ReachError("INVALID_ARGUMENT", f"{what}: {error}") from None


def _check_bytes(what: str, size: int) -> None:
    if size > MAX_MANIFEST_BYTES:
        message = f"{what}: {size:,} bytes is over the limit of {MAX_MANIFEST_BYTES:,}"
        raise ReachError("TOO_LARGE", message)
