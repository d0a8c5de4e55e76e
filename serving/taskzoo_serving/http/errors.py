"""Errors as HTTP statuses, and as the bodies that each API's clients read."""

import logging
import traceback
from typing import Any, Literal

from taskzoo.errors import InputError, TaskzooError

Api = Literal["native", "openai", "tei"]

log = logging.getLogger("taskzoo")


class Refusal(TaskzooError):
    """An error that knows its status. `code` is for programs."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status, self.code = status, code


class HungUp(Exception):
    """Ends the work of a client that has left."""


def explain(error: BaseException, api: Api) -> tuple[int, dict[str, Any]]:
    """The status and the body."""
    if isinstance(error, Refusal):
        status, code, message = error.status, error.code, str(error)
    elif isinstance(error, InputError):
        status, code, message = 400 if api == "openai" else 422, "validation", str(error)
    else:
        log_fault(error)
        status, code = 500, "backend"
        message = str(error) if isinstance(error, TaskzooError) else "The model failed. The server's log says where."
    if api == "openai":
        kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
        return status, {"error": {"message": message, "type": kind, "param": None, "code": code}}
    if api == "tei" and code in ("backend", "wrong_model"):
        return 424, {"error": message, "error_type": "Backend"}
    return status, {"error": message, "error_type": code.capitalize() if api == "tei" else code}


def log_fault(error: BaseException) -> None:
    """Where it happened, but not its message, which may quote a user's text."""
    frames = "".join(traceback.format_tb(error.__traceback__))
    log.error("%s (its message is left out of the log), raised at:\n%s", type(error).__name__, frames.rstrip())
