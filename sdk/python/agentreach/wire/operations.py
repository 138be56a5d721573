"""The names of a skill's operations and of an agent's local tools."""

DEFAULT_OPERATION = "run"
LOCAL_SEPARATOR = ":"

# What an operation takes from its skill unless it states its own. Never `scope` or `idempotent`:
# that `run` only reads says nothing about `delete`.
SHARED_BY_OPERATIONS = (
    *("version", "allowed_callers", "depends_on", "author", "category", "tags"),
    *("max_output_len", "normalize_output", "max_iterations", "timeout_ms", "read_timeout_ms"),
    *("allow_parallel", "require_permission", "rate_limit", "metadata", "policy"),
)


def operation_name(skill: str, operation: str) -> str:
    return skill if operation == DEFAULT_OPERATION else f"{skill}/{operation}"


def local_name(agent_id: str, tool: str) -> str:
    return f"{agent_id}{LOCAL_SEPARATOR}{tool}"


def tool_of(name: str) -> str:
    """What its own agent calls a local tool."""
    return name.rpartition(LOCAL_SEPARATOR)[2]
