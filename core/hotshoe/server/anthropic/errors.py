"""Errors in Anthropic's shape."""

from typing import Any

from hotshoe.server import errors

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


def describe_error(error: Exception) -> tuple[int, dict[str, Any]]:
    """The status and body for `error`."""
    status, body = errors.describe_error(error)
    kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    cause = {"type": kind, "message": body["error"]["message"]}
    if body["error"]["param"] == "thread":
        # On this code, the SDK's tool runner goes on by sending the whole conversation.
        cause["details"] = {"error_code": "thread_unsupported_request"}
    return status, {"type": "error", "error": cause}
