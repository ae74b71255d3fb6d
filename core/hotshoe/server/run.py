"""Runs the web application on uvicorn, from the first request to the end of a drain."""

import asyncio
import gc
import logging
import resource
import signal
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from types import FrameType
from typing import cast

import uvicorn
import uvloop

from hotshoe.errors import ConfigError
from hotshoe.installing import install_advice
from hotshoe.server.admission import Admission
from hotshoe.server.app import create_app
from hotshoe.server.connection import Connection
from hotshoe.server.engine_client import EngineClient
from hotshoe.server.engine_process import EngineProcess
from hotshoe.server.engines import Engines
from hotshoe.server.generate import Service
from hotshoe.server.links import find_launcher
from hotshoe.server.listener import Listener
from hotshoe.server.metrics import Metrics
from hotshoe.server.models import Models
from hotshoe.server.pool import Pool
from hotshoe.server.record import Record
from hotshoe.server.request_log import log_request
from hotshoe.server.settings import ServerSettings
from hotshoe.spec.machine import host_memory

logger = logging.getLogger("hotshoe")

_QUEUE_SHARE_OF_MEMORY = 0.1
_TICKS_A_SWEEP = 5
_TICK_SECONDS = 0.1  # uvicorn's.
_LAST_WRITE_SECONDS = 2

_Sink = Callable[[Record], None]


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, service: Service) -> None:
        super().__init__(config)
        self._settings = service.settings
        self._engines = [model.engines for model in service.models]
        self._admission = service.admission

    @property
    def _connections(self) -> list[Connection]:
        return cast(list[Connection], list(self.server_state.connections))

    async def on_tick(self, counter: int) -> bool:
        if counter % _TICKS_A_SWEEP == 0:
            self._admission.shed()
            for engines in self._engines:
                engines.sweep(_TICKS_A_SWEEP * _TICK_SECONDS, self._settings.step_timeout)
            for connection in self._connections:
                connection.drop_if_stalled(self._settings.client_timeout)
        is_drained = self._admission.refusal is not None and not len(self._admission)
        return await super().on_tick(counter) or is_drained

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """SIGTERM lets running requests finish. Ctrl-C ends them."""
        if sig == signal.SIGTERM:
            asyncio.get_running_loop().call_soon_threadsafe(self._drain)
        else:
            super().handle_exit(sig, frame)

    def _drain(self) -> None:
        """The port stays open, so that /health and new requests are told why."""
        timeout = self._settings.shutdown_timeout
        logger.info("Shutting down: %d requests have %d s to end", len(self._admission), timeout)
        self._admission.close()
        asyncio.get_running_loop().call_later(timeout, setattr, self, "should_exit", True)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        for engines in self._engines:
            engines.close()
        asyncio.get_running_loop().call_later(_LAST_WRITE_SECONDS, self._drop_connections)
        await super().shutdown(sockets)
        for engines in self._engines:
            await engines.shut_down()

    def _drop_connections(self) -> None:
        for connection in self._connections:
            connection.transport.abort()


def run_server(process: EngineProcess, listener: Listener, settings: ServerSettings) -> None:
    """With one engine, which `process` has begun to load."""
    sinks = _sinks(settings)
    engine = EngineClient(process, settings.models[0].chat_template)
    uvloop.run(_serve([engine], listener, settings, sinks))


def run_replicated(address: str | None, listener: Listener, settings: ServerSettings) -> None:
    """With each model's replicas on the cluster at `address`."""
    sinks, models = _sinks(settings), settings.models
    with find_launcher()([(model.config, model.scaling) for model in models], address) as links:
        pools = [Pool(*each, settings.routing) for each in zip(models, links, strict=True)]
        uvloop.run(_serve(pools, listener, settings, sinks))


async def _serve(
    engines: Sequence[Engines], listener: Listener, settings: ServerSettings, sinks: list[_Sink]
) -> None:
    served = list(zip(settings.models, engines, strict=True))
    try:
        await asyncio.gather(*(each.open() for each in engines))
        for model, each in served:
            for adapter in model.adapters:
                await each.load_adapter(adapter)
        await _listen(Models(served), listener, settings, sinks)
    finally:
        for each in engines:
            each.close()


async def _listen(
    models: Models, listener: Listener, settings: ServerSettings, sinks: list[_Sink]
) -> None:
    max_bytes = settings.max_queue_memory or int(_QUEUE_SHARE_OF_MEMORY * host_memory().total)
    admission = Admission(settings.max_num_queued_reqs, max_bytes)
    service = Service(settings, models, admission, Metrics(models, admission))
    config = uvicorn.Config(
        create_app(service, listener.is_loopback, [service.metrics.count, *sinks]),
        http=Connection,
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=settings.client_timeout,
        ssl_certfile=settings.ssl_certfile,
        ssl_keyfile=settings.ssl_keyfile,
    )
    _allow_many_connections()
    sockets = [listener.open()]
    url = f"{'https' if config.is_ssl else 'http'}://{listener.address}{settings.root_path}"
    names = ", ".join(model.names[0] for model in models)
    logger.info("Serving %s at %s/v1, and a page at %s/", names, url, url)
    if not listener.is_loopback and not settings.api_keys:
        logger.warning("Anyone who can reach this port can use the model: set --api-key")
    gc.freeze()
    await _Server(config, service).serve(sockets)


def _sinks(settings: ServerSettings) -> list[_Sink]:
    log = partial(log_request, with_content=settings.enable_log_requests)
    if settings.otlp_traces_endpoint is None:
        return [log]
    try:
        from hotshoe.server.tracing import Tracer
    except ModuleNotFoundError:
        advice = install_advice("'.[otel]'")
        raise ConfigError(f"--otlp-traces-endpoint needs the otel extra: {advice}") from None
    return [log, Tracer(settings.otlp_traces_endpoint).trace]


def _allow_many_connections() -> None:
    """The usual 1,024 open files are fewer than the queue has places."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # macOS reports a limit that it does not grant.
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
