"""The stated limits. docs/limits.md explains each to users."""

import re
from collections.abc import Sequence

from agentreach.wire.errors import ReachError

KIB = 1024
MIB = 1024 * KIB

MAX_PAYLOAD_BYTES = 16 * MIB  # a payload or an output
MAX_CONTEXT_BYTES = 64 * KIB
MAX_CHECKPOINT_BYTES = 1 * MIB
MAX_CHUNK_BYTES = 1 * MIB
MAX_MANIFEST_BYTES = 256 * KIB  # one skill or document
MAX_TEXT_CHARS = 2000  # a reason, progress message or error message; longer ones are cut
MAX_KEY_CHARS = 256
MAX_QUESTION_BYTES = 16 * KIB  # its text, and its schema
MAX_HISTORY_TURNS = 50
MAX_HISTORY_BYTES = 256 * KIB
MAX_FILES_PER_TASK = 100  # passed to it, and again attached by it
MAX_FILE_NAME_CHARS = 255
FILE_CHUNK_BYTES = 1 * MIB  # in one message
FILE_PART_BYTES = 4 * MIB  # in one stored object; changing it makes stored files unreadable
MAX_JSON_DEPTH = 100
MAX_EVENTS_PER_TASK = 1_000_000
MAX_CALL_DEPTH = 20
MAX_TIMEOUT_MS = 30 * 24 * 3600 * 1000
MAX_SYNC_WAIT_MS = 10_000
MAX_POLL_WAIT_MS = 60_000
MAX_QUERY_CHARS = 4000
MAX_TOP_K = 100
SLOWEST_LINK_BYTES_PER_S = 1_000_000 // 8
# For a unary call that may carry a payload or an output. Pings find a frozen peer much sooner.
PAYLOAD_TIMEOUT_S = 45 + MAX_PAYLOAD_BYTES // SLOWEST_LINK_BYTES_PER_S

DEFAULT_TIMEOUT_MS = 15 * 60 * 1000
DEFAULT_TOP_K = 5
DEFAULT_HEARTBEAT_MS = 15_000
HEARTBEATS_PER_LEASE = 3

# Few enough that a burst splits, and caller, executor and agent work on its parts at once.
BATCH_ITEMS = 128
BATCH_BYTES = 1 * MIB  # a larger item travels alone
# An audit record holds a payload and an output; the rest is headroom.
MAX_MESSAGE_BYTES = 2 * MAX_PAYLOAD_BYTES + 16 * MIB


_FILE_NAME = re.compile(rf"[^\x00-\x1f\x7f-\x9f\ud800-\udfff]{{1,{MAX_FILE_NAME_CHARS}}}")


def check_file_names(names: Sequence[str]) -> None:
    """Of files that travel together."""
    if len(names) > MAX_FILES_PER_TASK:
        raise ReachError("TOO_LARGE", f"{len(names):,} files; the limit is {MAX_FILES_PER_TASK}")
    for name in names:
        if not (isinstance(name, str) and _FILE_NAME.fullmatch(name)):
            rule = f"1 to {MAX_FILE_NAME_CHARS} characters, without control characters"
            raise ReachError("INVALID_ARGUMENT", f"a file's name is {rule}, not {name!r:.80}")
        if names.count(name) > 1:
            raise ReachError("INVALID_ARGUMENT", f"two files are named {name!r}; rename one")


def check_size(what: str, text: str, limit: int) -> None:
    """Refuses text whose UTF-8 form is over the limit."""
    if len(text) * 4 > limit and (size := len(text.encode())) > limit:
        raise ReachError("TOO_LARGE", f"the {what} is {size:,} bytes; the limit is {limit:,}")
