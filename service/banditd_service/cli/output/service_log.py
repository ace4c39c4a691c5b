"""The service's log on standard error, as text or JSON, one record a line."""

import json
import logging
from datetime import UTC, datetime
from enum import StrEnum

from banditd_service.cli.output import printable


class LogFormat(StrEnum):
    TEXT = "text"
    JSON = "json"


class _Formatter(logging.Formatter):
    def __init__(self, kind: LogFormat, worker: int | None) -> None:
        super().__init__()
        self._worker = worker
        self._kind = kind

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        level, message = record.levelname.lower(), record.getMessage()
        if self._worker:
            message = f"worker {self._worker}: {message}"
        trace = self.formatException(record.exc_info) if record.exc_info else ""
        if self._kind is LogFormat.JSON:
            entry = {"time": time, "level": level, "message": message}
            return json.dumps(entry | ({"traceback": trace} if trace else {}))
        return f"{time} {level}: {printable(message)}\n{trace}".rstrip()


def configure_logs(kind: LogFormat, worker: int | None = None) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(kind, worker))
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.getLogger("banditd_service").setLevel(logging.INFO)
    # It would quote malformed requests, authorization headers included.
    logging.getLogger("aiohttp.server").addFilter(_without_request_text)
    logging.getLogger("grpc._cython.cygrpc").addFilter(_without_late_answers)
    logging.captureWarnings(True)


def _without_request_text(record: logging.LogRecord) -> bool:
    return not _error_type(record).__module__.startswith("aiohttp.http_exceptions")


def _without_late_answers(record: logging.LogRecord) -> bool:
    """gRPC takes it for a fault when a caller leaves just as its answer is sent."""
    return _error_type(record).__name__ != "ExecuteBatchError"


def _error_type(record: logging.LogRecord) -> type:
    return type(record.exc_info[1] if record.exc_info else None)
