"""JSON bodies: reading a request's, within limits, and making a reply's."""

import asyncio
import codecs
import re
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from hotshoe.errors import RequestError
from hotshoe.text.escaping import MAX_NESTING

MAX_BODY_BYTES = 16 * 2**20
MAX_CONTAINERS = 2**18
MIN_BYTES_PER_SECOND = 2**14

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[{'))

Body = dict[str, Any]
T = TypeVar("T")


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise HTTPException(
            413, f"the request body is over the limit of {MAX_BODY_BYTES} bytes: send less at once"
        )


async def read_body(request: Request, timeout: float, reserve: Callable[[int], None]) -> bytearray:
    """`reserve` is told the size of each piece before it is kept, and may refuse it."""
    _check_size(int(request.headers.get("content-length", 0)))
    data, deadline = bytearray(), asyncio.get_running_loop().time() + timeout
    try:
        async with asyncio.timeout_at(deadline) as timer:
            async for chunk in request.stream():
                _check_size(len(data) + len(chunk))
                reserve(len(chunk))
                data += chunk
                timer.reschedule(deadline + len(data) / MIN_BYTES_PER_SECOND)
    except TimeoutError:
        raise HTTPException(
            408,
            f"the body came too slowly: the limit is {timeout} seconds, and one more for each "
            f"{MIN_BYTES_PER_SECOND} bytes",
            {"connection": "close"},
        ) from None
    return data


def _check_containers(data: bytearray) -> None:
    """Parsing holds the GIL, and millions of arrays would hold it for seconds."""
    if data.count(b"[") + data.count(b"{") <= MAX_CONTAINERS:
        return
    unescaped = bytes(data).replace(rb"\\", b"").replace(rb"\"", b"")
    marks = unescaped.translate(None, _NOT_STRUCTURE).replace(b'""', b"")
    outside_strings = marks.split(b'"')[::2]
    if sum(map(len, outside_strings)) > MAX_CONTAINERS:
        raise RequestError(
            f"the body has more arrays and objects than the limit of {MAX_CONTAINERS}: "
            "send less at once"
        )


def parse_body(data: bytearray) -> Body:
    """The body's fields. A null means the default, so nulls are left out."""
    _check_containers(data)
    try:
        fields = msgspec.json.decode(data.removeprefix(codecs.BOM_UTF8), type=Body)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise RequestError(
            f"the body must be a JSON object in UTF-8, whose numbers are finite: {error}"
        ) from None
    except RecursionError:
        raise RequestError(f"the body nests deeper than the limit of {MAX_NESTING}") from None
    return {name: value for name, value in fields.items() if value is not None}


def typed(body: Body, kind: type[T]) -> T:
    try:
        return msgspec.convert(body, kind)
    except msgspec.ValidationError as error:
        field = re.search(r"(?:`\$\.|required field `)([^`]+)`", str(error))
        raise RequestError(f"invalid request: {error}", field[1] if field else None) from None


def json_response(body: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(body), status, media_type="application/json")
