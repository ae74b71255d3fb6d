"""The path of every POST. A protocol supplies only the two ends of it: an `Exchange`."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import msgspec
from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from hotshoe.errors import EngineError
from hotshoe.generation import Generation
from hotshoe.server.admission import Admission, Ticket
from hotshoe.server.body import Body, parse_body, read_body
from hotshoe.server.exchange import Exchange, Reader
from hotshoe.server.lanes import in_lane, may_hold_images
from hotshoe.server.metrics import Metrics, TokenClock
from hotshoe.server.models import Model, Models
from hotshoe.server.record import Record
from hotshoe.server.settings import ServerSettings
from hotshoe.server.structured import CONSTRAINT_FIELDS
from hotshoe.text.stream import Delta, join

T = TypeVar("T")

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
# The fields that can hold a grammar, in any protocol.
_MAY_COMPILE = (*CONSTRAINT_FIELDS, "tools", "text", "output_config", "output_format")
_KEEP_ALIVE = b": keep-alive\n\n"
_KEEP_ALIVES_A_TIMEOUT = 8
_LOGGED_BYTES = 4096
_WRITE_BYTES = 2**16
_MAX_DELTAS_ON_LOOP = 256
# Lanes are sized for text, and objects take about this many times the room of theirs.
_BYTES_PER_TEXT_BYTE = 16

_encode = msgspec.json.encode


@dataclass(frozen=True)
class Service:
    """What all requests share."""

    settings: ServerSettings
    models: Models
    admission: Admission
    metrics: Metrics


class Endpoint:
    """An ASGI application, which answers each request by calling `answer`."""

    def __init__(self, service: Service, answer: "Callable[[Call], Awaitable[None]]") -> None:
        self._service = service
        self._answer = answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._service.admission.ticket() as ticket:
            await self._answer(Call(self._service, ticket, Request(scope, receive), send))


class Call:
    """One request that has been admitted."""

    def __init__(self, service: Service, ticket: Ticket, request: Request, send: Send) -> None:
        self._service = service
        self._ticket = ticket
        self._request = request
        self._send = send
        self._record = Record.of(request.scope)
        self._is_silent = self._owes_keep_alive = False

    async def query(self, protocol: Reader[object]) -> None:
        _, reply = await self._read(lambda *given: _encode(protocol(*given)))
        await self._send_json(reply)

    async def act(self, action: Callable[[Body], Awaitable[object]]) -> None:
        _, body = await self._read(lambda body, *_: body)
        await self._send_json(_encode(await action(body)))

    async def generate(self, protocol: Reader[Exchange]) -> None:
        self._service.models.check_any_running()
        model, exchange = await self._read(protocol)
        engines, generation, updated = model.engines, exchange.generation, asyncio.Event()
        clock = TokenClock(self._service.metrics, self._record)

        def on_update() -> None:
            if generation.error is None:
                clock.tick(generation.deltas[-1])
            if exchange.streamed or generation.done:
                updated.set()

        self._ticket.reserve_for(generation, engines.dispatcher)
        watcher = asyncio.create_task(self._stop_on_disconnect())
        try:
            generation.on_update, generation.streamed = on_update, exchange.streamed
            engines.start(generation)
            self._record.generation, self._record.model = generation, model.names[0]
            if exchange.streamed:
                with self._heartbeat(updated):
                    await self._stream(exchange, updated)
            else:
                await updated.wait()
                reply = await self._render(
                    generation, lambda deltas: _encode(exchange.whole(join(deltas)))
                )
                await self._send_json(reply)
        finally:
            watcher.cancel()
            engines.dispatcher.cancel(generation)
            generation.on_update = updated.set  # Ends the cycle through the closure above.

    async def _read(self, protocol: Reader[T]) -> tuple[Model, T]:
        settings = self._service.settings
        data = await read_body(self._request, settings.client_timeout, self._ticket.reserve)
        self._ticket.reserve_parsed(data)
        if settings.enable_log_requests:
            self._record.body_start = bytes(data[:_LOGGED_BYTES])
        body = await in_lane(len(data), lambda: parse_body(data))
        model = self._service.models.find(body.get("model"))
        catalog, frontend = model.adapters.catalog, model.engines.frontend
        return model, await in_lane(
            len(data),
            lambda: catalog.read(protocol, body, frontend),
            may_compile=any(map(body.get, _MAY_COMPILE)),
            images=frontend.info.images is not None and may_hold_images(data),
        )

    async def _stop_on_disconnect(self) -> None:
        while (await self._request.receive())["type"] != "http.disconnect":
            pass
        self._record.disconnected = True
        self._ticket.fail("the client disconnected")

    @contextmanager
    def _heartbeat(self, updated: asyncio.Event) -> Iterator[None]:
        """Proxies and clients drop a stream that is silent for long, as one in the queue is."""
        seconds = self._service.settings.client_timeout / _KEEP_ALIVES_A_TIMEOUT

        async def beat() -> None:
            while True:
                self._is_silent = True
                await asyncio.sleep(seconds)
                if self._is_silent:
                    self._owes_keep_alive = True
                    updated.set()

        beating = asyncio.create_task(beat())
        try:
            yield
        finally:
            beating.cancel()

    async def _stream(self, exchange: Exchange, updated: asyncio.Event) -> None:
        generation, more = exchange.generation, True
        events = partial(_events, exchange)
        await self._start(_STREAM_HEADERS)
        while more:
            await updated.wait()
            updated.clear()
            more = not generation.done
            try:
                # A slow reader gets all that it has missed at once, and delays no one.
                if _is_quick_to_render(generation.deltas):
                    body = events(generation.take())
                else:
                    body = await self._render(generation, events)
                if not more:
                    body += exchange.last_events(None)
            except EngineError as error:
                self._record.error = error
                body, more = exchange.last_events(error), False
            if not body and self._owes_keep_alive:
                body = _KEEP_ALIVE
            if body or not more:
                self._is_silent = self._owes_keep_alive = False
                await self._write(body, more)

    async def _render(self, generation: Generation, render: Callable[[list[Delta]], T]) -> T:
        """Take the deltas, and render them off the loop: logprobs can run to many megabytes."""
        ticket, num_bytes = self._ticket, self._ticket.num_unsent_bytes
        deltas = generation.take()
        ticket.hold(num_bytes)
        rendered = await in_lane(ticket.num_bytes // _BYTES_PER_TEXT_BYTE, lambda: render(deltas))
        ticket.hold(-num_bytes)
        return rendered

    async def _send_json(self, body: bytes) -> None:
        length = str(len(body)).encode()
        await self._start([(b"content-type", b"application/json"), (b"content-length", length)])
        await self._write(body, more=False)

    async def _start(self, headers: list[tuple[bytes, bytes]]) -> None:
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})

    async def _write(self, body: bytes, more: bool) -> None:
        """In pieces, so that what a client has not read stays on its ticket."""
        self._ticket.hold(len(body))
        for start in range(0, len(body) or 1, _WRITE_BYTES):
            end = start + _WRITE_BYTES
            piece = {"body": body[start:end], "more_body": more or end < len(body)}
            await self._send({"type": "http.response.body", **piece})
        self._ticket.hold(-len(body))


def _events(exchange: Exchange, deltas: list[Delta]) -> bytes:
    return b"".join(map(exchange.events, deltas))


def _is_quick_to_render(deltas: list[Delta]) -> bool:
    return len(deltas) <= _MAX_DELTAS_ON_LOOP and not any(d.prompt_logprobs for d in deltas)
