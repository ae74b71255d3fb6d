"""`hotshoe serve`"""

import os
import signal
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from hotshoe.cli.config_file import ConfigFile
from hotshoe.cli.options import parse_size
from hotshoe.cli.served import (
    ModelOptions,
    model_settings,
    option,
    parse_extra_model,
    with_model_options,
)
from hotshoe.errors import ConfigError
from hotshoe.logs import log_to_stderr
from hotshoe.server.engine_process import EngineProcess
from hotshoe.server.listener import Listener
from hotshoe.server.settings import API_KEY_VARIABLE, Routing, ServerSettings


class LogLevel(StrEnum):
    DEBUG = "debug"
    INFO = "info"
    WARNING = "warning"


@with_model_options
def serve(
    context: typer.Context,
    config: ConfigFile = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free port.")] = 8000,
    routing: Annotated[
        Routing | None, typer.Option(help="How a replica is chosen. Default: prefix.")
    ] = None,
    extra_model: Annotated[
        list[str] | None,
        option("'MODEL [FLAGS]'", "Also serve this model, with flags of its own. Repeatable."),
    ] = None,
    ray_address: Annotated[
        str | None, option("HOST:PORT", "Run replicas on this cluster. Default: start one here.")
    ] = None,
    api_key: Annotated[
        list[str] | None,
        # --help would show a config file's key as the default.
        option("KEY", "Require this key. Repeatable.", envvar=API_KEY_VARIABLE, show_default=False),
    ] = None,
    ssl_certfile: Annotated[
        Path | None, option("FILE", "Serve HTTPS with this PEM certificate chain.")
    ] = None,
    ssl_keyfile: Annotated[
        Path | None, option("FILE", "The certificate's key, if it is in another file.")
    ] = None,
    allowed_host: Annotated[
        list[str] | None, option("NAME", "Also accept this Host, as a proxy sends. Repeatable.")
    ] = None,
    allowed_origins: Annotated[
        list[str] | None, option("ORIGIN", "Let pages of this origin call the API. Repeatable.")
    ] = None,
    root_path: Annotated[str, option("PATH", "The prefix that a proxy serves this under.")] = "",
    max_num_queued_reqs: Annotated[
        int, option("N", "Requests in the server at once. More get a 429.", min=1)
    ] = 2048,
    max_queue_memory: Annotated[
        str | None, option("SIZE", "What those requests may hold. Default: a tenth of memory.")
    ] = None,
    client_timeout: Annotated[
        int, option("SECONDS", "Drop a client that is idle or stalled for this long.", min=1)
    ] = 120,
    shutdown_timeout: Annotated[
        int, option("SECONDS", "How long requests may go on after SIGTERM.", min=0)
    ] = 25,
    step_timeout: Annotated[
        int, option("SECONDS", "Replace an engine whose step takes longer. 0 never does.", min=0)
    ] = 600,
    otlp_traces_endpoint: Annotated[
        str | None, option("URL", "Send a span for each request here, over OTLP/HTTP.")
    ] = None,
    log_level: Annotated[
        LogLevel, typer.Option(case_sensitive=False, help="warning leaves out requests.")
    ] = LogLevel.INFO,
    enable_log_requests: Annotated[
        bool, typer.Option(help="Log request bodies and error messages, which hold prompts.")
    ] = False,
    *,
    model_options: ModelOptions,
) -> None:
    """Serve a model over OpenAI's and Anthropic's HTTP APIs."""
    log_to_stderr(log_level.name)
    if context.args:  # The parser's own error would quote them, and they may be keys.
        raise ConfigError("serve takes one model: to give a flag several values, repeat the flag")
    # Popped, so that the engine and its compilers do not inherit it.
    variable = os.environ.pop(API_KEY_VARIABLE, None)
    if variable is not None and not api_key:
        raise ConfigError(f"{API_KEY_VARIABLE} is set but empty: give it a key, or unset it")
    has_replicas = model_options["replicas"] or model_options["max_replicas"]
    is_on_ray = has_replicas or extra_model or ray_address
    if routing and not is_on_ray:
        raise ConfigError("--routing chooses among replicas: give --replicas, or leave it out")
    first = model_settings(**model_options)
    settings = ServerSettings(
        models=[first, *map(parse_extra_model, extra_model or [])],
        routing=routing or Routing.PREFIX,
        api_keys=api_key or [],
        allowed_hosts=allowed_host or [],
        allowed_origins=[origin for given in allowed_origins or [] for origin in _origins(given)],
        root_path=root_path.rstrip("/"),
        ssl_certfile=ssl_certfile,
        ssl_keyfile=ssl_keyfile,
        max_num_queued_reqs=max_num_queued_reqs,
        max_queue_memory=None if max_queue_memory is None else parse_size(max_queue_memory),
        client_timeout=client_timeout,
        shutdown_timeout=shutdown_timeout,
        step_timeout=step_timeout,
        otlp_traces_endpoint=otlp_traces_endpoint,
        enable_log_requests=enable_log_requests,
    )
    listener = Listener(host, port)
    # For while the model loads: a container's first process ignores a signal with no handler.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    if is_on_ray:
        from hotshoe.server.run import run_replicated

        run_replicated(ray_address, listener, settings)
        return
    process = EngineProcess(first.config)
    try:
        # The web stack is imported while the engine loads.
        from hotshoe.server.run import run_server

        run_server(process, listener, settings)
    finally:
        process.kill()


def _origins(given: str) -> list[str]:
    """One origin or, as vLLM takes them, a JSON list. They are spelled as browsers send them."""
    try:
        origins = msgspec.json.decode(given, type=list[str]) if given[:1] == "[" else [given]
    except msgspec.DecodeError as error:
        raise ConfigError(f"--allowed-origins is not a JSON list of strings: {error}") from None
    return [origin.lower().rstrip("/") for origin in origins]
