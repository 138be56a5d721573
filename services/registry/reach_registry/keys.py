"""Where everything is stored, under `REACH_ETCD_PREFIX` + `v1/`.

Later releases read these keys, and this one ignores keys that it does not know. Values are the
protobuf messages named below, or a pointer into a blob (see `blobs`).
"""

import hashlib
from collections.abc import Iterable, Mapping
from urllib.parse import quote

LAYOUT = "v1/"

AGENTS = "agents/"  # Agent
REPLICAS = "replicas/"  # Replica
ALIVE = "alive/"  # + an agent's or replica's key; empty, and the only keys under leases
DRAINS = "drains/"  # + agent id; empty
DEPARTED = "departed/"  # Agent: skills that a process had, and in registered_at_ms until when
FORGOTTEN = "forgotten/"  # + skill name; hides it from earlier departures. Agent, for its time
DOCUMENTS = "documents/"  # + shard; ListDocumentsResponse
SIGNING_KEYS = "keys/"  # + key id; PublicKey
RETIRED_KEYS = "retired-keys/"  # + key id; empty
REVOKED = "revoked/"  # Revocation
SUBJECTS = "subjects/"  # + subject; Identity: all that its unexpired tokens were given
OUTBOX = "outbox/"  # + batch id; Batch
BLOBS = "blobs/"
ANCHOR = "anchor"  # Anchor
# Writers that must not overlap each guard and rewrite one of these.
DOCUMENTS_FENCE = "fences/documents"
SKILL_FENCES = "fences/skills/"

# Few enough for one transaction to change them all. Changing it needs a new LAYOUT.
SHARDS = 32
ALL_SKILL_FENCES = [f"{SKILL_FENCES}{shard:02}" for shard in range(SHARDS)]


def agent(agent_id: str, instance_id: str) -> str:
    return f"{AGENTS}{quote(agent_id, safe='')}/{instance_id}"


def departed(skills: Iterable[str], agent_id: str, labels: Mapping[str, str]) -> str:
    """Holds all that a rule can tell two providers apart by."""
    return f"{DEPARTED}{digest(*sorted(skills))}/{digest(agent_id, sorted(labels.items()))}"


def offering_of(departed_key: str) -> str:
    """The same for agents that left with the same skills."""
    return departed_key.split("/")[1]


def document_shard(kind: str, name: str) -> str:
    return DOCUMENTS + _shard(kind, name)


def skill_fence(name: str) -> str:
    return SKILL_FENCES + _shard(name)


def digest(*parts: object) -> str:
    return hashlib.sha256("\0".join(map(str, parts)).encode()).hexdigest()[:32]


def _shard(*parts: str) -> str:
    return f"{int(digest(*parts), 16) % SHARDS:02}"
