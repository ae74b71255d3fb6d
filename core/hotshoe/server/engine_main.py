"""The engine's process: `python -m hotshoe.server.engine_main SOCKET_FD LOG_LEVEL CONFIG_JSON`."""

from __future__ import annotations

import gc
import os
import select
import socket
import sys
import threading
from concurrent.futures import Future
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Any

import msgspec

from hotshoe.config import EngineConfig, dtype_name
from hotshoe.errors import EngineError, HotshoeError
from hotshoe.logs import log_to_stderr
from hotshoe.memory import lack_of_memory_explained
from hotshoe.processes import live_as_long_as_parent
from hotshoe.server.wire import (
    AdapterLoaded,
    Add,
    Broken,
    Command,
    ForgetAdapter,
    FrameReader,
    LoadAdapter,
    LoadFailed,
    Ready,
    Report,
    Setup,
    frame,
)

if TYPE_CHECKING:
    from hotshoe.engine import Engine


def _load(config: EngineConfig) -> Engine:
    # Torch's objects live as long as the process. Collections that walk them would slow its
    # import now, and later stall a token.
    gc.disable()
    from hotshoe.engine import Engine

    gc.freeze()
    gc.enable()
    engine = Engine(config)
    gc.collect()
    gc.freeze()
    return engine


def _setup(engine: Engine) -> Setup:
    plugins: dict[str, list[str]] = {}
    for choice in engine.host.choices:
        if choice.plugin and choice.need not in plugins.setdefault(choice.plugin, []):
            plugins[choice.plugin].append(choice.need)
    dtype = dtype_name(engine.model.target.dtype)
    return Setup(engine.device.kind, dict(engine.device.describe()), dtype, plugins)


def _ready(engine: Engine, config: EngineConfig) -> Ready:
    capacity, formats = engine.model.capacity, engine.host.output_parsers()
    cache_tokens = capacity.num_blocks * capacity.block_size * config.enable_prefix_caching
    return Ready(engine.info, _setup(engine), engine.stats(), formats, cache_tokens)


def _run(engine: Engine, channel: socket.socket) -> None:
    commands = FrameReader(Command)
    sending = threading.Lock()

    def send(message: Report | AdapterLoaded | Broken) -> None:
        with sending:
            channel.sendall(frame(message))

    def tell_of(load: Future[Any]) -> None:
        """On the thread that read the adapter."""
        error = load.exception()
        send(AdapterLoaded(None if error is None else str(error) or repr(error)))

    def give_up(reason: str) -> None:
        with suppress(OSError):
            send(Broken(reason))

    # A worker may die while this thread sleeps.
    engine.team.on_death(give_up)
    readable = select.poll()
    readable.register(channel, select.POLLIN)
    while True:
        for _ in engine.idle_work():
            if readable.poll(0):
                break
        # Sleeps while there is no work. Otherwise it takes only what has already come.
        while readable.poll(0 if engine.has_work else None):
            data = channel.recv(1 << 16)
            if not data:
                return
            for command in commands.feed(data):
                if isinstance(command, Add):
                    engine.add_request(command.request)
                elif isinstance(command, LoadAdapter):
                    engine.load_adapter(command.adapter).add_done_callback(tell_of)
                elif isinstance(command, ForgetAdapter):
                    engine.forget_adapter(command.digest)
                else:
                    engine.abort(command.request_id, command.choice)
                    if not engine.has_work:
                        send(Report([], engine.stats()))
        try:
            send(Report(engine.step(), engine.stats()))
        except EngineError as error:
            give_up(str(error))
            return


def main(socket_fd: str, log_level: str, config_json: str) -> None:
    live_as_long_as_parent()
    log_to_stderr(int(log_level))
    channel = socket.socket(fileno=int(socket_fd))
    channel.set_inheritable(False)  # Or a process that a plugin starts would hide this one's death.
    try:
        config = msgspec.json.decode(config_json, type=EngineConfig)
        with lack_of_memory_explained():
            engine = _load(config)
    except HotshoeError as error:
        channel.sendall(frame(LoadFailed(type(error).__name__, str(error))))
        return
    with closing(engine), suppress(ConnectionError):
        channel.sendall(frame(_ready(engine, config)))
        _run(engine, channel)


if __name__ == "__main__":
    main(*sys.argv[1:])
    os._exit(0)  # Tearing torch down would keep the server waiting, to no purpose.
