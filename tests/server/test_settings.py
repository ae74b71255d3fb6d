"""What `hotshoe serve` makes of its flags, its environment and a config file."""

import asyncio
from contextlib import suppress
from unittest.mock import AsyncMock

import pytest
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from typer.testing import CliRunner

from hotshoe.cli.app import app
from hotshoe.errors import ConfigError
from hotshoe.server.guard import Guard, Keys
from hotshoe.server.settings import Routing
from tests.server.rehearsal import rehearse

CONFIG = """\
# A comment.
model: from/file
port: 9
served-model-name: [one, "2"]

max_model_len: 64
revision: 0123
api-key: yes
seed: null
enable-prefix-caching: false
kv-cache-memory: 2G
force:
  - linear=reference
"""


@pytest.fixture
def serve(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)

    def serve(*flags, config=None, **env):
        if config is not None:
            (tmp_path / "config").write_bytes(
                config.encode() if isinstance(config, str) else config
            )
            flags += ("--config", "config")
        return rehearse(*flags, **env)

    return serve


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_config_file_is_read_as_its_flags_would_be(serve, encoding, newline):
    seen = serve(config=CONFIG.replace("\n", newline).encode(encoding))
    engine, settings = seen.engine, seen.settings
    assert (seen.port, settings.api_keys) == (9, ["yes"])
    assert settings.models[0].names == ["one", "2"]
    assert (engine.model, engine.max_model_len, engine.revision) == ("from/file", 64, "0123")
    assert (engine.enable_prefix_caching, engine.kv_cache_memory) == (False, 2**31)
    assert (engine.force, engine.seed) == ({"linear": "reference"}, None)


def test_flags_win_and_then_the_environment(serve):
    flags = "m", "--port", "8000", "--enable-prefix-caching", "--served-model-name", "three"
    seen = serve(*flags, config=CONFIG, HOTSHOE_API_KEY="variable")
    assert (seen.engine.model, seen.port, seen.engine.enable_prefix_caching) == ("m", 8000, True)
    assert (seen.settings.models[0].names, seen.settings.api_keys) == (["three"], ["variable"])
    settings = serve("m", "--api-key", "a-secret", HOTSHOE_API_KEY="variable").settings
    assert settings.api_keys == ["a-secret"] and "secret" not in repr(settings)


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ("port: 1\napi-keys: secret", "line 2: .* did you mean api-key"),
        ("api-key:secret: 1", "not the name of a flag"),
        ("config: other", "not the name of a flag"),
        ("port: 1\nport: 2", "given twice"),
        ("port: [1, 2]", "takes one value"),
        ("api-key:", "takes one value, or a list"),
        ("api-key: []", "takes one value, or a list"),
        ("api-key: {secret: 1}", "takes one value, or a list"),
        ('port: 1\napi-key: "secret', "not valid YAML from line 2"),
        ("api-key: *secret", "not valid YAML"),
        ("- secret", "must hold lines"),
        (b"api-key: secret\xe9", "UTF-8"),
    ],
)
def test_a_bad_config_file_is_named_without_its_secrets(serve, config, reason):
    with pytest.raises(ConfigError, match=reason) as error:
        serve("m", config=config)
    assert "secret" not in str(error.value)


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["--config", "missing"], "cannot read missing"),
        (["--api-key", ""], "API key is empty"),
        (["--api-key", "a secret"], "holds a space"),
        (["--api-key", "one", "secret"], "repeat the flag"),
        (["--ssl-keyfile", "key.pem"], "needs --ssl-certfile"),
        (["--ssl-certfile", __file__], "PEM files"),
        (["--allowed-origins", "app.test"], "scheme, host and port"),
        (["--allowed-origins", "[*]"], "JSON list"),
        (["--allowed-host", "proxy.test:443"], "no port"),
        (["--replicas", "3", "--max-replicas", "2"], "below --replicas 3"),
        (["--routing", "round-robin"], "give --replicas"),
        (["--max-queue-memory", "0"], "room for no request"),
        (["--extra-model", "m"], "two models are named 'm'"),
        (["--extra-model", "it's"], "No closing quotation"),
        (["--root-path", "llm"], "such as /llm"),
        (["--otlp-traces-endpoint", "grpc://localhost:4317"], "OTLP/HTTP"),
        (["--chat-template", "missing.jinja"], "No such file"),
        (["--chat-template", "{{ messages }}\n{% if %}"], "line 2"),
        (["--chat-template", '{"chat_template": "{{ messages }}"}'], "not JSON"),
    ],
)
def test_a_bad_flag_is_refused_before_the_model_loads(serve, flags, reason):
    with pytest.raises(ConfigError, match=reason) as error:
        serve("m", *flags)
    assert "secret" not in str(error.value)


def test_an_extra_model_has_only_its_own_flags(serve):
    config = (
        "model: m\nreplicas: 2\ndtype: half\nextra-model:\n  - \"'a b' -q int8 --max-replicas 3\""
    )
    first, extra = serve(config=config).settings.models
    assert (first.scaling.min_replicas, first.scaling.max_replicas) == (2, 2)
    assert (extra.scaling.min_replicas, extra.scaling.max_replicas) == (1, 3)
    assert (extra.names, extra.config.quantization, extra.config.dtype) == (["a b"], "int8", "auto")


def test_replicas_are_routed_by_prefix_unless_the_flag_says_otherwise(serve):
    assert serve("m", "--replicas", "2").settings.routing is Routing.PREFIX
    flags = "--extra-model", "n --replicas 2", "--routing", "round-robin"
    assert serve("m", *flags).settings.routing is Routing.ROUND_ROBIN


def test_an_extra_model_has_help_of_its_own():
    result = CliRunner().invoke(app, ["serve", "m", "--extra-model=--help"])
    assert result.exit_code == 0
    assert "--max-replicas" in result.output and "--port" not in result.output


def test_help_does_not_show_the_key(tmp_path):
    (tmp_path / "config").write_text("api-key: secret\nport: 1234")
    shown = (
        CliRunner().invoke(app, ["serve", "--config", str(tmp_path / "config"), "--help"]).output
    )
    assert "1234" in shown and "secret" not in shown


def test_an_empty_key_variable_does_not_open_the_server(serve):
    with pytest.raises(ConfigError, match="set but empty"):
        serve("m", HOTSHOE_API_KEY="")


def test_origins_are_taken_singly_or_as_a_json_list(serve):
    seen = serve("m", "--allowed-origins", '["*"]', "--allowed-origins", "https://App.test/")
    assert seen.settings.allowed_origins == ["*", "https://app.test"]


@pytest.mark.parametrize(
    ("flags", "is_loopback", "headers", "is_let_in"),
    [
        ("", False, {"host": "hotshoe:8000"}, True),
        ("", False, {"host": "hotshoe:8000", "origin": "https://app.test"}, False),
        ("--allowed-host proxy.test", False, {"host": "hotshoe:8000"}, False),
        ("--allowed-host proxy.test", False, {"host": "192.0.2.1:8000"}, True),
        ("--allowed-host proxy.test --api-key k", True, {"host": "other.test"}, False),
        ("--allowed-origins https://app.test", True, {"origin": "https://app.test"}, True),
        ("--allowed-origins https://app.test", True, {"origin": "http://app.test"}, False),
        ("--allowed-origins *", True, {"origin": "https://app.test"}, True),
        ("--allowed-origins *", True, {"host": "app.test"}, False),
    ],
)
def test_which_hosts_and_origins_the_flags_let_in(serve, flags, is_loopback, headers, is_let_in):
    settings, app = serve("m", *flags.split()).settings, AsyncMock()
    guard = Guard(app, Keys(settings.api_keys), settings, is_loopback)
    raw = Headers({"host": "localhost", **headers}).raw
    scope = {"path": "/health", "headers": raw, "server": ("192.0.2.1", 8000)}
    with suppress(HTTPException):
        asyncio.run(guard(scope, None, None))
    assert app.called == is_let_in
