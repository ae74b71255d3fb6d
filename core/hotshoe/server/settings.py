"""The options of a server. They are checked before the model loads, and never reach the engine."""

import re
import ssl
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from hotshoe.config import EngineConfig
from hotshoe.errors import ConfigError
from hotshoe.server.links import Scaling

if TYPE_CHECKING:
    from hotshoe.messages import Adapter

API_KEY_VARIABLE = "HOTSHOE_API_KEY"


class Routing(StrEnum):
    PREFIX = "prefix"
    ROUND_ROBIN = "round-robin"


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    config: EngineConfig
    names: Sequence[str]
    chat_template: str | None
    adapters: "Sequence[Adapter]"
    allowed_lora_path: Path | None
    """Resolved."""
    scaling: Scaling


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    models: Sequence[ModelSettings]
    """The first answers the requests that name none."""
    routing: Routing
    api_keys: Sequence[str] = field(repr=False)
    allowed_hosts: Sequence[str]
    allowed_origins: Sequence[str]
    root_path: str
    """Empty, or a path with no slash at its end."""
    ssl_certfile: Path | None
    ssl_keyfile: Path | None
    max_num_queued_reqs: int
    max_queue_memory: int | None
    """Bytes. Default: a share of the machine's."""
    client_timeout: int
    shutdown_timeout: int
    step_timeout: int
    otlp_traces_endpoint: str | None
    enable_log_requests: bool

    def __post_init__(self) -> None:
        taken: set[str] = set()
        for model in self.models:
            names = {*model.names, *(adapter.name for adapter in model.adapters)}
            if shared := taken & names:
                raise ConfigError(
                    f"two models are named {min(shared)!r}: give one a --served-model-name"
                )
            taken |= names
        if not all(re.fullmatch(r"[!-~]+", key) for key in self.api_keys):
            raise ConfigError(
                "an API key is empty, or holds a space or a character outside ASCII: "
                f"check --api-key and {API_KEY_VARIABLE}"
            )
        for host in self.allowed_hosts:
            if not re.fullmatch(r"[\w.-]+|[\da-fA-F]*:[\da-fA-F]*:[\da-fA-F:]*", host):
                raise ConfigError(f"--allowed-host takes a name with no port, not {host!r}")
        for origin in self.allowed_origins:
            if not re.fullmatch(r"\*|[a-z][a-z\d+.-]*://[\w.:\[\]-]+", origin):
                raise ConfigError(
                    "--allowed-origins takes * or a scheme, host and port, as in "
                    f"http://localhost:3000, not {origin!r}"
                )
        if self.max_queue_memory == 0:
            raise ConfigError("--max-queue-memory 0 leaves room for no request: give a size")
        if not re.fullmatch(r"(/[\w.~-]+)*", self.root_path, re.ASCII):
            raise ConfigError(f"--root-path takes a path such as /llm, not {self.root_path!r}")
        if self.otlp_traces_endpoint is not None and not _is_http(self.otlp_traces_endpoint):
            raise ConfigError(
                "--otlp-traces-endpoint takes the URL of a collector's OTLP/HTTP port, "
                "such as http://localhost:4318"
            )
        if self.ssl_certfile or self.ssl_keyfile:
            _check_certificate(self.ssl_certfile, self.ssl_keyfile)


def _is_http(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


def _check_certificate(certfile: Path | None, keyfile: Path | None) -> None:
    if certfile is None:
        raise ConfigError("--ssl-keyfile needs --ssl-certfile")
    try:
        # With no password given, OpenSSL would stop and ask for one.
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certfile, keyfile, password="")
    except OSError as error:
        raise ConfigError(
            f"cannot use {certfile} with the key in {keyfile or certfile} ({error}): "
            "--ssl-certfile and --ssl-keyfile take a matching pair of PEM files, with no password"
        ) from None
