"""Each error's status, and its body in OpenAI's shape."""

from typing import Any

from starlette.exceptions import HTTPException

from hotshoe.errors import DeadEndError, EngineError, RequestError

_FAULT_MESSAGE = "the server failed on this request: its log has the cause"

_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"}


class UnknownModelError(RequestError):
    """A request for a model that this server does not serve."""


def describe_error(error: Exception) -> tuple[int, dict[str, Any]]:
    """The status and body for `error`."""
    message, param, code = str(error), getattr(error, "param", None), None
    match error:
        case UnknownModelError():
            status, code = 404, "model_not_found"
        case RequestError() | DeadEndError():
            status = 400
        case HTTPException():
            status, message, code = error.status_code, error.detail, _CODES.get(error.status_code)
        case EngineError():
            status = 503
        case _:
            status, message = 500, _FAULT_MESSAGE
    kind = "invalid_request_error" if status < 500 else "server_error"
    return status, {"error": {"message": message, "type": kind, "param": param, "code": code}}
