"""The executor's REACH_* variables."""

from pathlib import Path

from pydantic import Field, SecretStr

from agentreach.wire.limits import MIB
from reach_server.settings import ServiceSettings


class ExecutorSettings(ServiceSettings):
    database: SecretStr
    endpoint_allow: str = ""
    # How long a task waits for a known skill that has no provider online.
    offline_grace_ms: int = Field(default=10_000, ge=0)
    # How long a peer may go without a commit before its tasks are adopted.
    owner_timeout_ms: int = Field(default=3_000, ge=1_000)
    # On a view of the registry older than this, new writes are refused.
    max_stale_ms: int = Field(default=300_000, ge=0)
    max_open_tasks: int = Field(default=100_000, ge=1)
    max_open_bytes: int = Field(default=2048 * MIB, ge=1)
    max_outbox_bytes: int = Field(default=2048 * MIB, ge=1)
    # At least a day, because an idempotency key lives in its task.
    task_retention_days: float = Field(default=7, ge=1)
    # A folder or s3://BUCKET/PREFIX, which all executors share.
    file_store: str = ""
    max_file_bytes: int = Field(default=2048 * MIB, ge=0)

    @property
    def file_location(self) -> str:
        """By default beside a SQLite file. With PostgreSQL no folder is sure to be shared."""
        url = self.database.get_secret_value()
        if self.file_store or not url.startswith("sqlite:///"):
            return self.file_store
        return str(Path(url.removeprefix("sqlite:///")).with_name("files"))
