"""One JSON object a line on stderr: a fixed event name plus fields."""

import json
import logging
import time
from dataclasses import dataclass
from datetime import UTC, datetime

MAX_FREQUENT_PER_SECOND = 20


class _JsonFormatter(logging.Formatter):
    def __init__(self, service: str) -> None:
        super().__init__()
        self._service = service

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "service": self._service,
            "event": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)


def _is_news(record: logging.LogRecord) -> bool:
    """gRPC reports a reply to a client that has gone away as an error, with a traceback."""
    error = record.exc_info[0] if record.exc_info else None
    return not (record.name.startswith("grpc") and error and error.__name__ == "ExecuteBatchError")


def configure(service: str, level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter(service))
    handler.addFilter(_is_news)
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    _logger.setLevel(level.upper())


_logger = logging.getLogger("reach")


def debug(event: str, **fields: object) -> None:
    _logger.debug(event, extra={"fields": fields})


def info(event: str, **fields: object) -> None:
    _logger.info(event, extra={"fields": fields})


def warning(event: str, **fields: object) -> None:
    _logger.warning(event, extra={"fields": fields})


@dataclass(slots=True)
class _Allowance:
    second: int = 0
    logged: int = 0
    skipped: int = 0


_allowances: dict[str, _Allowance] = {}


def frequent_warning(event: str, **fields: object) -> None:
    """For what traffic can cause at any rate. The next line counts those left out as `skipped`."""
    allowance = _allowances.setdefault(event, _Allowance())
    if (second := int(time.monotonic())) != allowance.second:
        allowance.second, allowance.logged = second, 0
    if allowance.logged >= MAX_FREQUENT_PER_SECOND:
        allowance.skipped += 1
        return
    warning(event, **fields, **({"skipped": allowance.skipped} if allowance.skipped else {}))
    allowance.logged, allowance.skipped = allowance.logged + 1, 0


def exception(event: str, **fields: object) -> None:
    _logger.exception(event, extra={"fields": fields})
