"""Real etcd and PostgreSQL; the benchmark runs the same ones."""

from tools.servers import Etcd, Postgres

__all__ = ["Etcd", "Postgres"]
