"""The web application: its routes, middleware and error handling."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NoReturn

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from hotshoe.server.body import json_response
from hotshoe.server.generate import Call, Endpoint, Service
from hotshoe.server.guard import Guard, Keys
from hotshoe.server.observer import Observer
from hotshoe.server.page import page_response
from hotshoe.server.protocols import EXCHANGES, QUERIES, describe_error_at
from hotshoe.server.record import Record
from hotshoe.server.status import status_routes

_RETRY_AFTER_SECONDS = {429: "1", 503: "2"}


def create_app(
    service: Service, is_loopback: bool, sinks: Sequence[Callable[[Record], None]]
) -> Starlette:
    """Each of `sinks` is given the record of every request that ends."""
    settings, keys = service.settings, Keys(service.settings.api_keys)
    answers = {path: partial(Call.generate, protocol=p) for path, p in EXCHANGES.items()}
    answers |= {path: partial(Call.query, protocol=p) for path, p in QUERIES.items()}
    answers["/v1/load_lora_adapter"] = partial(Call.act, action=service.models.load_adapter)
    answers["/v1/unload_lora_adapter"] = partial(Call.act, action=service.models.unload_adapter)
    routes = [Route(path, Endpoint(service, a), methods=["POST"]) for path, a in answers.items()]
    routes += status_routes(service, keys)
    # Outside the guard: a browser's preflight brings no key, and its page should see a refusal.
    cors = Middleware(
        CORSMiddleware,
        allow_origins=settings.allowed_origins,
        allow_methods=["GET", "POST"],
        allow_headers=["*"],
        expose_headers=["request-id", "retry-after", "x-request-id"],
    )
    app = Starlette(
        routes=routes,
        middleware=[
            Middleware(_RootPath, settings.root_path),
            Middleware(Observer, routes, sinks),
            *([cors] if settings.allowed_origins else []),
            Middleware(_ErrorReplies),
            Middleware(Guard, keys, settings, is_loopback),
        ],
        exception_handlers={404: _on_unknown_path, HTTPException: _pass_on},
    )
    app.router.redirect_slashes = False  # It would lose the root path.
    return app


class _RootPath:
    """Takes the prefix off, if the proxy has not. The guard and the router then see one path."""

    def __init__(self, app: ASGIApp, prefix: str) -> None:
        self._app = app
        self._prefix = prefix

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["path"] == self._prefix:
            app = RedirectResponse(f"{self._prefix}/")  # The page's links are relative.
        elif scope["path"].startswith(f"{self._prefix}/"):
            scope["path"] = scope["path"].removeprefix(self._prefix)
        await app(scope, receive, send)


class _ErrorReplies:
    """No error gets past this, so none is logged but through its record."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        record = Record.of(scope)
        try:
            await self._app(scope, receive, send)
        except ClientDisconnect:
            record.disconnected = True
        except Exception as error:
            if not record.disconnected:
                record.error = error
                if record.status is None:
                    await _error_response(scope["path"], error)(scope, receive, send)


def _error_response(path: str, error: Exception) -> Response:
    status, body = describe_error_at(path, error)
    # A browser shows the body of a 401, and the page then asks for the key.
    is_login = (path, status) == ("/", 401)
    response = page_response(status) if is_login else json_response(body, status)
    if isinstance(error, HTTPException):
        response.headers.update(error.headers or {})
    if status in _RETRY_AFTER_SECONDS:
        response.headers["retry-after"] = _RETRY_AFTER_SECONDS[status]
    return response


async def _pass_on(_: Request, error: Exception) -> NoReturn:
    raise error


async def _on_unknown_path(request: Request, _: Exception) -> NoReturn:
    paths = ", ".join(route.path_format for route in request.app.routes)
    raise HTTPException(404, f"no such path: this server has {paths}")
