"""Log records with fields, one a line on stderr, as text or JSON. A record's fields are its `extra`."""

import json
import logging
import os
import traceback
from datetime import UTC, datetime
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # a relay and a helper have no other use for pydantic
    from tercet_common.settings import Settings

_INHERITED = "_TERCET_LOGS"
_PACKAGES = ("common", "core", "encoder", "prefill", "decode", "router", "gateway")
_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime", "color_message"}


class _Formatter(logging.Formatter):
    def __init__(self, form: str, service: str) -> None:
        super().__init__()
        self._as_json = form == "json"
        self._service = service

    def format(self, record: logging.LogRecord) -> str:
        fields = {name: value for name, value in vars(record).items() if name not in _STANDARD and value is not None}
        if record.exc_info:
            fields["stack"] = self.formatException(record.exc_info)
        if self._as_json:
            time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
            head = {"time": time, "level": record.levelname.lower(), "service": self._service, "logger": record.name}
            return json.dumps(head | {"message": record.getMessage()} | fields, default=str)
        stack = f"\n{fields.pop('stack')}" if "stack" in fields else ""
        pairs = "".join(f" {name}={json.dumps(value, default=str)}" for name, value in fields.items())
        return (
            f"{self.formatTime(record, '%X')} {record.levelname} {self._service}: {record.getMessage()}{pairs}{stack}"
        )


def configure(settings: "Settings", service: str) -> None:
    """For this process, and for those of its children that call `inherit`."""
    os.environ[_INHERITED] = f"{settings.log_format} {settings.log_level} {service}"
    _install(settings.log_format, settings.log_level, service)


def inherit(part: str) -> None:
    form, level, service = os.environ.get(_INHERITED, "text info tercet").split(" ", 2)
    _install(form, level, f"{service}/{part}")


def fault(log: logging.Logger, message: str, error: BaseException, **fields: object) -> None:
    """Log a fault in work on a request. An exception's text may quote the prompt, so only its type and place go in."""
    stack = "".join(traceback.format_tb(error.__traceback__)).rstrip()
    log.error("%s: %s", message, type(error).__name__, extra=fields | {"stack": stack})


def _install(form: str, level: str, service: str) -> None:
    """Libraries stay at `warning`: below that they may log what they are given."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(form, service))
    logging.basicConfig(handlers=[handler], level="ERROR" if level == "error" else "WARNING", force=True)
    logging.captureWarnings(True)
    for package in ("tercet", "__main__", *(f"tercet_{name}" for name in _PACKAGES)):
        logging.getLogger(package).setLevel(level.upper())
